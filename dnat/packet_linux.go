package dnat

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// packet is as much of an IP packet as says whose it is. The kernel checks the rest.
type packet struct {
	src, dst netip.AddrPort
	proto    tcpip.TransportProtocolNumber
	body     []byte
	// A later fragment has no ports. id joins it to the first.
	id              uint32
	fragment, later bool
}

func (p *packet) parse(b []byte) bool {
	var src, dst netip.Addr
	switch h4, h6 := header.IPv4(b), header.IPv6(b); {
	case h4.IsValid(len(b)):
		src, dst = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		p.proto, p.body, p.id, p.later = h4.TransportProtocol(), b[h4.HeaderLength():h4.TotalLength()], uint32(h4.ID()), h4.FragmentOffset() != 0
		p.fragment = p.later || h4.More()
	case h6.IsValid(len(b)):
		src, dst = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
		p.proto, p.body, p.fragment, p.later = h6.TransportProtocol(), h6.Payload(), h6.NextHeader() == header.IPv6FragmentHeader, false
		if f := header.IPv6Fragment(p.body); p.fragment && !f.IsValid() {
			return false
		} else if p.fragment {
			p.proto, p.body, p.id, p.later = f.TransportProtocol(), f.Payload(), f.ID(), f.FragmentOffset() != 0
		}
		switch header.IPv6ExtensionHeaderIdentifier(p.proto) { // these would hide the real protocol
		case header.IPv6HopByHopOptionsExtHdrIdentifier, header.IPv6RoutingExtHdrIdentifier,
			header.IPv6FragmentExtHdrIdentifier, header.IPv6DestinationOptionsExtHdrIdentifier:
			return false
		}
	default:
		return false
	}
	var srcPort, dstPort uint16
	switch t := header.TCP(p.body); {
	case p.later:
	case p.isTCP() && (len(t) < header.TCPMinimumSize || t.DataOffset() < header.TCPMinimumSize || int(t.DataOffset()) > len(t)), p.isUDP() && len(t) < header.UDPMinimumSize:
		return false
	case p.isTCP(), p.isUDP():
		srcPort, dstPort = t.SourcePort(), t.DestinationPort()
	}
	p.src, p.dst = netip.AddrPortFrom(src, srcPort), netip.AddrPortFrom(dst, dstPort)
	return true
}

func (p *packet) isTCP() bool { return p.proto == header.TCPProtocolNumber }
func (p *packet) isUDP() bool { return p.proto == header.UDPProtocolNumber }

func (p *packet) isICMP() bool {
	return p.proto == header.ICMPv4ProtocolNumber || p.proto == header.ICMPv6ProtocolNumber
}

func (p *packet) isEchoRequest() bool {
	return len(p.body) > 0 && (p.proto == header.ICMPv4ProtocolNumber && p.body[0] == byte(header.ICMPv4Echo) ||
		p.proto == header.ICMPv6ProtocolNumber && p.body[0] == byte(header.ICMPv6EchoRequest))
}

// isUnreachable leaves out the news that a packet was too big.
func (p *packet) isUnreachable() bool {
	return len(p.body) > 1 && (p.proto == header.ICMPv6ProtocolNumber && p.body[0] == byte(header.ICMPv6DstUnreachable) ||
		p.proto == header.ICMPv4ProtocolNumber && p.body[0] == byte(header.ICMPv4DstUnreachable) && p.body[1] != byte(header.ICMPv4FragmentationNeeded))
}

// headroom is what the TUN needs before a packet that is written to it.
const headroom = 16

// forge returns a TCP segment with no data, after headroom.
func forge(from, to netip.AddrPort, fields header.TCPFields) []byte {
	src, dst := tcpip.AddrFromSlice(from.Addr().AsSlice()), tcpip.AddrFromSlice(to.Addr().AsSlice())
	ipLen := header.IPv6MinimumSize
	if to.Addr().Is4() {
		ipLen = header.IPv4MinimumSize
	}
	buf := make([]byte, headroom+ipLen+header.TCPMinimumSize)
	ip, segment := buf[headroom:], header.TCP(buf[headroom+ipLen:])
	if h := header.IPv4(ip); to.Addr().Is4() {
		h.Encode(&header.IPv4Fields{TotalLength: uint16(len(ip)), TTL: 64, Protocol: uint8(header.TCPProtocolNumber), SrcAddr: src, DstAddr: dst})
		h.SetChecksum(^h.CalculateChecksum())
	} else {
		header.IPv6(ip).Encode(&header.IPv6Fields{
			PayloadLength: header.TCPMinimumSize, HopLimit: 64, TransportProtocol: header.TCPProtocolNumber, SrcAddr: src, DstAddr: dst,
		})
	}
	fields.SrcPort, fields.DstPort, fields.DataOffset = from.Port(), to.Port(), header.TCPMinimumSize
	segment.Encode(&fields)
	segment.SetChecksum(^tun.Checksum(segment, header.PseudoHeaderChecksum(header.TCPProtocolNumber, src, dst, header.TCPMinimumSize)))
	return buf
}

// fragment cuts a valid packet, which may be a fragment itself, to fit the tunnel. It
// does so whatever the packet asks, as a proxy would.
func fragment(b []byte) (pieces [][]byte) {
	var head, body []byte
	var offset int
	var more bool
	h4, h6 := header.IPv4(b), header.IPv6(b)
	is4 := header.IPVersion(b) == header.IPv4Version
	switch f := header.IPv6Fragment(b[header.IPv6MinimumSize:]); {
	case is4:
		head, body, offset, more = b[:h4.HeaderLength()], h4.Payload(), int(h4.FragmentOffset()), h4.More()
		if offset == 0 && !more { // an unfragmentable packet need not have a useful ID
			h4.SetID(uint16(rand.Uint32()))
		}
	case h6.NextHeader() == header.IPv6FragmentHeader:
		head, body, offset, more = b[:header.IPv6MinimumSize+header.IPv6FragmentHeaderSize], h6.Payload()[header.IPv6FragmentHeaderSize:], 8*int(f.FragmentOffset()), f.More()
	default:
		head, body = append(b[:header.IPv6MinimumSize:header.IPv6MinimumSize], h6.NextHeader(), 0, 0, 0), h6.Payload()
		head = binary.BigEndian.AppendUint32(head, rand.Uint32())
		header.IPv6(head).SetNextHeader(header.IPv6FragmentHeader)
	}
	for step := (tunnelMTU - len(head)) &^ 7; len(body) > 0; offset += step {
		n := min(step, len(body))
		piece := append(append(make([]byte, 0, len(head)+n), head...), body[:n]...)
		var moreFlag uint8 // the same bit in both versions
		body = body[n:]
		if more || len(body) > 0 {
			moreFlag = header.IPv4FlagMoreFragments
		}
		if h := header.IPv4(piece); is4 {
			h.SetTotalLength(uint16(len(piece)))
			h.SetFlagsFragmentOffset(moreFlag, uint16(offset))
			h.SetChecksum(0)
			h.SetChecksum(^h.CalculateChecksum())
		} else {
			header.IPv6(piece).SetPayloadLength(uint16(len(piece) - header.IPv6MinimumSize))
			binary.BigEndian.PutUint16(piece[header.IPv6MinimumSize+2:], uint16(offset)|uint16(moreFlag))
		}
		pieces = append(pieces, piece)
	}
	return pieces
}
