package dataplane

import (
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// splitter cuts the stack's large TCP packets into segments, copying each byte
// once, from the stack's buffers to WireGuard's. tun.GSOSplit would need the
// packet flattened first, and cannot stop half way when a batch fills.
type splitter struct {
	pkt     *stack.PacketBuffer
	payload viewCursor
	left    int // payload bytes still to copy
	copied  int
	count   uint16
}

func (s *splitter) loaded() bool { return s.pkt != nil }

// load takes over the caller's reference to pkt.
func (s *splitter) load(pkt *stack.PacketBuffer) {
	*s = splitter{pkt: pkt, payload: payloadOf(pkt), left: pkt.Data().Size()}
}

// wouldOverflow reports whether a packet that is still whole has more segments than room.
func (s *splitter) wouldOverflow(room int) bool {
	mss := int(s.pkt.GSOOptions.MSS)
	return s.count == 0 && mss > 0 && s.left > room*mss
}

// segmentAt returns where the TCP header lies, or 0 if the packet is not a connection's.
func (s *splitter) segmentAt() int {
	if s.pkt.TransportProtocolNumber != header.TCPProtocolNumber || len(s.pkt.TransportHeader().Slice()) < header.TCPMinimumSize {
		return 0
	}
	return len(s.pkt.NetworkHeader().Slice())
}

// next writes the next wire packet to out and returns its length.
func (s *splitter) next(out []byte) int {
	gso := s.pkt.GSOOptions
	ipLen := copy(out, s.pkt.NetworkHeader().Slice())
	headerLen := ipLen + copy(out[ipLen:], s.pkt.TransportHeader().Slice())
	size := s.left
	if gso.Type != stack.GSONone && gso.MSS > 0 {
		size = min(size, int(gso.MSS))
	}
	out = out[:headerLen+size]
	s.payload.copyTo(out[headerLen:])
	s.left -= size
	if gso.Type != stack.GSONone {
		s.finishSegment(out, ipLen)
	}
	s.copied += size
	s.count++
	if s.left == 0 {
		s.pkt.DecRef()
		*s = splitter{}
	}
	return len(out)
}

func (s *splitter) finishSegment(out []byte, ipLen int) {
	if ip := header.IPv4(out); header.IPVersion(out) == header.IPv4Version {
		ip.SetID(ip.ID() + s.count)
	}
	setLength(out)
	t := header.TCP(out[ipLen:])
	t.SetSequenceNumber(t.SequenceNumber() + uint32(s.copied))
	if s.left > 0 {
		t.SetFlags(uint8(t.Flags() &^ (header.TCPFlagFin | header.TCPFlagPsh)))
	}
	setChecksum(out, t)
}

// viewCursor walks the chain of buffers behind a packet without allocating.
type viewCursor struct {
	view *buffer.View
	at   int // may lie beyond view
}

func payloadOf(pkt *stack.PacketBuffer) viewCursor {
	views, start := pkt.AsViewList()
	return viewCursor{views.Front(), start + pkt.Size() - pkt.Data().Size()}
}

// copyTo fills out, which must not be longer than what is left.
func (c *viewCursor) copyTo(out []byte) {
	for len(out) > 0 {
		if c.at >= c.view.Size() {
			c.at -= c.view.Size()
			c.view = c.view.Next()
			continue
		}
		n := copy(out, c.view.AsSlice()[c.at:])
		c.at += n
		out = out[n:]
	}
}
