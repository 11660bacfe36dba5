package dnat

import (
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
)

// mostLost bounds how much of what a side has sent may have been lost before it got here.
const mostLost = 8 << 20

// sawSegment follows a TCP connection. Its segments may come late, twice or not at all,
// so each fact is taken from a segment that states it, and never from their order.
func (f *flow) sawSegment(from side, t header.TCP, now time.Duration) {
	s, other := &f.sides[from], &f.sides[1-from]
	flags, seq := t.Flags(), seqnum.Value(t.SequenceNumber())
	if flags.Contains(header.TCPFlagRst) {
		// The other side ignores one that is left from an earlier connection.
		if !f.established || seq.InRange(other.ack-1, s.next+mostLost) {
			f.release(nil, now)
		}
		return
	}
	if flags.Contains(header.TCPFlagSyn) {
		seq++
		f.sawSYN(from, seq)
	}
	if !s.synced {
		return // it is left from an earlier connection
	}
	if flags.Contains(header.TCPFlagAck) && other.synced {
		f.established = f.established || from == client
		if ack := seqnum.Value(t.AckNumber()); !ack.LessThan(s.ack) {
			s.ack, s.window = ack, t.WindowSize()
		}
	}
	s.advance(seq, len(t)-int(t.DataOffset()), flags.Contains(header.TCPFlagFin))
	if s.ended && other.ended && s.ack == other.next && other.ack == s.next {
		f.release(nil, now)
	}
}

// sawSYN takes the number of the first byte after the SYN.
func (f *flow) sawSYN(from side, first seqnum.Value) {
	if from == server && f.dialling() {
		f.syn = nil
		f.ticket.Open()
	}
	// With SYN cookies, a repeated answer has another number.
	s := &f.sides[from]
	if !s.synced || !f.established && s.first != first {
		s.synced, s.first, s.next, s.counted = true, first, first, first
		f.sides[1-from].ack = first
	}
}

// advance notes a segment's place in the stream.
func (p *progress) advance(seq seqnum.Value, size int, isFIN bool) {
	if p.ended {
		return
	}
	end := seq.Add(seqnum.Size(size))
	if p.next.LessThan(end) {
		p.next = end
	}
	// What is sent again is not counted again. A bare ACK does not show where the data
	// ends, since it may follow a FIN that was lost, which takes a number too.
	if size == 0 && !isFIN || end.LessThan(p.counted) {
		return
	}
	p.bytes += int(p.counted.Size(end))
	p.counted = end
	if isFIN {
		p.ended, p.next = true, end+1
	}
}
