package packets

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// HeaderLen returns the length of an IP header with no options.
func HeaderLen(is4 bool) int {
	if is4 {
		return header.IPv4MinimumSize
	}
	return header.IPv6MinimumSize
}

// WriteHeader begins a packet in out, and returns the header's length. SetLength completes it.
func WriteHeader(out []byte, proto tcpip.TransportProtocolNumber, src, dst netip.Addr) int {
	const hopLimit = 64
	if dst.Is4() {
		header.IPv4(out).Encode(&header.IPv4Fields{
			Flags: header.IPv4FlagDontFragment, TTL: hopLimit, Protocol: uint8(proto),
			SrcAddr: tcpip.AddrFrom4(src.As4()), DstAddr: tcpip.AddrFrom4(dst.As4()),
		})
		return header.IPv4MinimumSize
	}
	header.IPv6(out).Encode(&header.IPv6Fields{
		HopLimit: hopLimit, TransportProtocol: proto,
		SrcAddr: tcpip.AddrFrom16(src.As16()), DstAddr: tcpip.AddrFrom16(dst.As16()),
	})
	return header.IPv6MinimumSize
}

// SetLength makes the length and the checksum in a packet's IP header fit the packet.
func SetLength(packet []byte) {
	if !is4(packet) {
		header.IPv6(packet).SetPayloadLength(uint16(len(packet) - header.IPv6MinimumSize))
		return
	}
	h := header.IPv4(packet)
	h.SetTotalLength(uint16(len(packet)))
	h.SetChecksum(0)
	h.SetChecksum(^tun.Checksum(packet[:h.HeaderLength()], 0))
}

// SetTCPChecksum completes a segment that follows the IP header ip.
func SetTCPChecksum(ip []byte, t header.TCP) {
	t.SetChecksum(0)
	t.SetChecksum(^TransportSum(ip, header.TCPProtocolNumber, t))
}

// Segment returns a TCP packet with no data, after some bytes of headroom.
func Segment(headroom int, src, dst netip.AddrPort, fields header.TCPFields) []byte {
	buf := make([]byte, headroom+HeaderLen(dst.Addr().Is4())+header.TCPMinimumSize)
	packet := buf[headroom:]
	ipLen := WriteHeader(packet, header.TCPProtocolNumber, src.Addr(), dst.Addr())
	SetLength(packet)
	fields.SrcPort, fields.DstPort, fields.DataOffset = src.Port(), dst.Port(), header.TCPMinimumSize
	header.TCP(packet[ipLen:]).Encode(&fields)
	SetTCPChecksum(packet, packet[ipLen:])
	return buf
}

// Place returns the ID that a fragment shares with the rest of its packet, where in that packet it lies,
// and whether more follow.
func (p *IP) Place() (id uint32, offset int, more bool) {
	if h := header.IPv4(p.Data); p.Is4() {
		return uint32(h.ID()), int(h.FragmentOffset()), h.More()
	}
	f := header.IPv6Fragment(p.Data[header.IPv6MinimumSize:])
	return f.ID(), 8 * int(f.FragmentOffset()), f.More()
}

// Split cuts a packet, which may be a fragment itself, into fragments of at most MTU bytes. It
// does so whatever the packet asks, as a proxy would.
func (p *IP) Split() (pieces [][]byte) {
	head, body := slices.Clone(p.Data[:p.HeaderLen]), p.Transport()
	var offset int
	var more bool
	switch {
	case p.Fragment:
		_, offset, more = p.Place()
	case p.Is4(): // an unfragmentable packet need not have a useful ID
		header.IPv4(head).SetID(uint16(rand.Uint32()))
	default:
		head = binary.BigEndian.AppendUint32(append(head, byte(p.Proto), 0, 0, 0), rand.Uint32())
		header.IPv6(head).SetNextHeader(header.IPv6FragmentHeader)
	}
	for step := (MTU - len(head)) &^ 7; len(body) > 0; offset += step {
		n := min(step, len(body))
		piece := slices.Concat(head, body[:n])
		body = body[n:]
		var moreFlag uint8 // the same bit in both versions
		if more || len(body) > 0 {
			moreFlag = header.IPv4FlagMoreFragments
		}
		if p.Is4() {
			header.IPv4(piece).SetFlagsFragmentOffset(moreFlag, uint16(offset))
		} else {
			binary.BigEndian.PutUint16(piece[header.IPv6MinimumSize+2:], uint16(offset)|uint16(moreFlag))
		}
		SetLength(piece)
		pieces = append(pieces, piece)
	}
	return pieces
}
