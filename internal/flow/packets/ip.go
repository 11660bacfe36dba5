// Package packets reads and writes the headers of IP packets for the engines and the sidecar's TUN,
// and recognises TFTP. It keeps no state. What becomes of a packet is for its users to decide.
package packets

import (
	"encoding/binary"
	"net/netip"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// MTU is what every Tailscale peer uses.
const MTU = 1280

// IP is a parsed packet, which shares the bytes that it was parsed from. The zero value is a malformed one.
type IP struct {
	Data      []byte // cut to the length that the header gives
	HeaderLen int    // with IPv4 options, or an IPv6 fragment header
	Proto     tcpip.TransportProtocolNumber
	Fragment  bool
	// Later is set for a fragment other than the first, which has no transport header.
	Later bool
}

// Parse reads an IP header. It verifies no checksum.
func Parse(b []byte) IP {
	if h := header.IPv4(b); h.IsValid(len(b)) {
		later := h.FragmentOffset() != 0
		return IP{b[:h.TotalLength()], int(h.HeaderLength()), h.TransportProtocol(), later || h.More(), later}
	}
	h := header.IPv6(b)
	if !h.IsValid(len(b)) {
		return IP{}
	}
	data := b[:header.IPv6MinimumSize+int(h.PayloadLength())]
	if h.NextHeader() != header.IPv6FragmentHeader {
		return IP{Data: data, HeaderLen: header.IPv6MinimumSize, Proto: h.TransportProtocol()}
	}
	f := header.IPv6Fragment(h.Payload())
	if !f.IsValid() {
		return IP{}
	}
	return IP{data, header.IPv6MinimumSize + header.IPv6FragmentHeaderSize, f.TransportProtocol(), true, f.FragmentOffset() != 0}
}

// Intact reports whether the packet is valid, its IPv4 header has the right checksum, and so has a whole TCP segment.
func (p *IP) Intact() bool {
	if !p.Valid() || p.Is4() && tun.Checksum(p.Data[:p.HeaderLen], 0) != 0xffff {
		return false
	}
	return !p.IsSegment() || p.HasTCPHeader() && TransportSum(p.Data, header.TCPProtocolNumber, p.Transport()) == 0xffff
}

func (p *IP) Valid() bool       { return p.Data != nil }
func (p *IP) Is4() bool         { return is4(p.Data) }
func (p *IP) IsTCP() bool       { return p.Proto == header.TCPProtocolNumber }
func (p *IP) IsUDP() bool       { return p.Proto == header.UDPProtocolNumber }
func (p *IP) Transport() []byte { return p.Data[p.HeaderLen:] }
func (p *IP) TCP() header.TCP   { return p.Transport() }

// IsSegment reports whether the packet is a whole TCP segment.
func (p *IP) IsSegment() bool { return p.IsTCP() && !p.Fragment }

// HasPorts reports whether the packet has the fixed part of a TCP or UDP header.
func (p *IP) HasPorts() bool {
	size := len(p.Data) - p.HeaderLen
	return !p.Later && (p.IsTCP() && size >= header.TCPMinimumSize || p.IsUDP() && size >= header.UDPMinimumSize)
}

// HasTCPHeader reports whether the packet has a TCP header with all its options.
func (p *IP) HasTCPHeader() bool {
	t := p.TCP()
	return p.IsTCP() && p.HasPorts() && t.DataOffset() >= header.TCPMinimumSize && int(t.DataOffset()) <= len(t)
}

// HidesProtocol reports whether an IPv6 extension header lies where the transport header should.
func (p *IP) HidesProtocol() bool {
	switch header.IPv6ExtensionHeaderIdentifier(p.Proto) {
	case header.IPv6HopByHopOptionsExtHdrIdentifier, header.IPv6RoutingExtHdrIdentifier,
		header.IPv6FragmentExtHdrIdentifier, header.IPv6DestinationOptionsExtHdrIdentifier:
		return !p.Is4()
	}
	return false
}

// Network returns gVisor's number for the packet's IP version.
func (p *IP) Network() tcpip.NetworkProtocolNumber {
	if p.Is4() {
		return header.IPv4ProtocolNumber
	}
	return header.IPv6ProtocolNumber
}

// Ends returns the source and the destination. Their ports are 0 unless the packet begins a TCP or UDP message.
func (p *IP) Ends() (src, dst netip.AddrPort) {
	const portsLen = 4
	if !p.Valid() {
		return src, dst
	}
	var srcPort, dstPort uint16
	if t := p.Transport(); (p.IsTCP() || p.IsUDP()) && !p.Later && len(t) >= portsLen {
		srcPort, dstPort = binary.BigEndian.Uint16(t), binary.BigEndian.Uint16(t[2:])
	}
	srcAddr, dstAddr := Addrs(p.Data)
	return netip.AddrPortFrom(srcAddr, srcPort), netip.AddrPortFrom(dstAddr, dstPort)
}

// Addrs returns the source and the destination in an IP header.
func Addrs(ip []byte) (src, dst netip.Addr) {
	if is4(ip) {
		return netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
	}
	return netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
}

func is4(ip []byte) bool { return ip[0]>>4 == header.IPv4Version }

// TransportSum sums a transport message, and the pseudo-header that the IP header ip gives it.
func TransportSum(ip []byte, proto tcpip.TransportProtocolNumber, message []byte) uint16 {
	src, dst := ip[12:16], ip[16:20]
	if !is4(ip) {
		src, dst = ip[8:24], ip[24:40]
	}
	return tun.Checksum(message, tun.PseudoHeaderChecksum(uint8(proto), src, dst, uint16(len(message))))
}
