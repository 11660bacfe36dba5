package dataplane

import (
	"encoding/binary"
	"net/netip"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// ipPacket is a parsed packet from a peer. The zero value is a malformed one.
type ipPacket struct {
	data      []byte // cut to the length that the header gives
	headerLen int    // with IPv4 options, or an IPv6 fragment header
	proto     tcpip.TransportProtocolNumber
	fragment  bool
	// later is set for a fragment other than the first, which has no transport header.
	later bool
}

// parseIP checks the IP header and, for a whole TCP segment, its header and checksum.
func parseIP(b []byte) ipPacket {
	var p ipPacket
	switch header.IPVersion(b) {
	case header.IPv4Version:
		p = parseIPv4(b)
	case header.IPv6Version:
		p = parseIPv6(b)
	}
	if p.isSegment() && !p.validSegment() {
		return ipPacket{}
	}
	return p
}

func parseIPv4(b []byte) ipPacket {
	h := header.IPv4(b)
	if !h.IsValid(len(b)) || tun.Checksum(b[:h.HeaderLength()], 0) != 0xffff {
		return ipPacket{}
	}
	later := h.FragmentOffset() != 0
	return ipPacket{b[:h.TotalLength()], int(h.HeaderLength()), h.TransportProtocol(), later || h.More(), later}
}

func parseIPv6(b []byte) ipPacket {
	h := header.IPv6(b)
	if !h.IsValid(len(b)) {
		return ipPacket{}
	}
	p := ipPacket{data: b[:header.IPv6MinimumSize+int(h.PayloadLength())], headerLen: header.IPv6MinimumSize, proto: h.TransportProtocol()}
	if h.NextHeader() == header.IPv6FragmentHeader {
		frag := header.IPv6Fragment(p.transport())
		if !frag.IsValid() {
			return ipPacket{}
		}
		p.headerLen += header.IPv6FragmentHeaderSize
		p.proto, p.fragment, p.later = frag.TransportProtocol(), true, frag.FragmentOffset() != 0
	}
	return p
}

func (p ipPacket) valid() bool       { return p.data != nil }
func (p ipPacket) is4() bool         { return p.data[0]>>4 == header.IPv4Version }
func (p ipPacket) transport() []byte { return p.data[p.headerLen:] }
func (p ipPacket) isSegment() bool   { return p.proto == header.TCPProtocolNumber && !p.fragment }

func (p ipPacket) network() tcpip.NetworkProtocolNumber {
	if p.is4() {
		return header.IPv4ProtocolNumber
	}
	return header.IPv6ProtocolNumber
}

func (p ipPacket) validSegment() bool {
	t := header.TCP(p.transport())
	if len(t) < header.TCPMinimumSize || t.DataOffset() < header.TCPMinimumSize || int(t.DataOffset()) > len(t) {
		return false
	}
	return transportSum(p.data, header.TCPProtocolNumber, t) == 0xffff
}

// addresses returns the source and destination in an IP header.
func addresses(ip []byte) (src, dst []byte) {
	if ip[0]>>4 == header.IPv4Version {
		return ip[12:16], ip[16:20]
	}
	return ip[8:24], ip[24:40]
}

// transportSum sums a transport message and its pseudo-header.
func transportSum(ip []byte, proto tcpip.TransportProtocolNumber, message []byte) uint16 {
	src, dst := addresses(ip)
	return tun.Checksum(message, tun.PseudoHeaderChecksum(uint8(proto), src, dst, uint16(len(message))))
}

// setChecksum completes the TCP segment t, which lies in pkt.
func setChecksum(pkt []byte, t header.TCP) {
	t.SetChecksum(0)
	t.SetChecksum(^transportSum(pkt, header.TCPProtocolNumber, t))
}

// tuple has no ports unless the packet is a whole TCP segment.
func (p ipPacket) tuple() tuple {
	if !p.valid() {
		return tuple{}
	}
	var srcPort, dstPort uint16
	if t := header.TCP(p.transport()); p.isSegment() {
		srcPort, dstPort = t.SourcePort(), t.DestinationPort()
	}
	return tupleIn(p.data, srcPort, dstPort)
}

// tupleIn joins ports to the addresses of an IP header.
func tupleIn(ip []byte, srcPort, dstPort uint16) tuple {
	rawSrc, rawDst := addresses(ip)
	src, _ := netip.AddrFromSlice(rawSrc)
	dst, _ := netip.AddrFromSlice(rawDst)
	return tuple{netip.AddrPortFrom(src, srcPort), netip.AddrPortFrom(dst, dstPort)}
}

// setLength makes the IP header at the start of pkt, which has no options, fit pkt.
func setLength(pkt []byte) {
	if pkt[0]>>4 != header.IPv4Version {
		header.IPv6(pkt).SetPayloadLength(uint16(len(pkt) - header.IPv6MinimumSize))
		return
	}
	h := header.IPv4(pkt)
	h.SetTotalLength(uint16(len(pkt)))
	h.SetChecksum(0)
	binary.BigEndian.PutUint16(pkt[10:], ^tun.Checksum(pkt[:header.IPv4MinimumSize], 0))
}
