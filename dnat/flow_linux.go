package dnat

import (
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
)

type side uint8

const (
	client side = iota
	server
)

// progress is what one side has sent.
type progress struct {
	heard   time.Duration
	packets uint32
	bytes   int // not yet reported
	// next and ack are the highest sequence numbers that it has used and acknowledged.
	next, ack     seqnum.Value
	window        uint16
	probes        uint8 // that it has not answered
	synced, ended bool  // it has sent its SYN, and its FIN
}

// flow is one TCP connection or UDP session. The table's lock guards it.
type flow struct {
	flowKey
	// ticket is nil once it is over. A TCP flow then lingers for its last packets.
	ticket Ticket
	target netip.AddrPort // the first backend
	// since is when it began, or when it was over.
	since       time.Duration
	firstSeq    uint32
	syn         []byte // kept while the relay could try another backend
	established bool
	sides       [2]progress
}

func (f *flow) dialling() bool { return !f.udp && f.ticket != nil && !f.sides[server].synced }

// report may be called on nil.
func (f *flow) report() {
	if f != nil && f.ticket != nil && f.sides[client].bytes+f.sides[server].bytes > 0 {
		f.ticket.Count(f.sides[client].bytes, f.sides[server].bytes)
		f.sides[client].bytes, f.sides[server].bytes = 0, 0
	}
}

func (f *flow) release(failure error, now time.Duration) {
	if f.report(); f.ticket != nil {
		f.ticket.Close(failure)
		f.ticket, f.syn, f.since = nil, nil, now
	}
}

func (f *flow) saw(from side, p *packet, now time.Duration) {
	s, other := &f.sides[from], &f.sides[1-from]
	s.heard = now
	if s.packets++; f.udp {
		s.bytes += max(0, int(header.UDP(p.body).Length())-header.UDPMinimumSize)
		return
	}
	t := header.TCP(p.body)
	flags, seq := t.Flags(), seqnum.Value(t.SequenceNumber())
	if flags.Contains(header.TCPFlagRst) {
		// The other side ignores one that is left from an earlier connection.
		const mostLost = 8 << 20
		if !f.established || seq.InRange(other.ack-1, s.next+mostLost) {
			f.release(nil, now)
		}
		return
	}
	f.established = f.established || from == client && other.synced && flags.Contains(header.TCPFlagAck)
	if ack := seqnum.Value(t.AckNumber()); flags.Contains(header.TCPFlagAck) && (!other.synced || !ack.LessThan(s.ack)) {
		s.ack, s.window = ack, t.WindowSize()
	}
	if flags.Contains(header.TCPFlagSyn) {
		if seq++; from == server && f.dialling() {
			f.syn = nil
			f.ticket.Open()
		}
		if !f.established { // with SYN cookies, a repeated answer has another number
			s.synced, s.next, other.ack = true, seq, seq
		}
	}
	// What is sent again is not counted again.
	if end := seq.Add(seqnum.Size(len(t) - int(t.DataOffset()))); s.synced && !s.ended && !end.LessThan(s.next) {
		s.bytes += int(s.next.Size(end))
		if s.next, s.ended = end, flags.Contains(header.TCPFlagFin); s.ended {
			s.next++
		}
	}
	if s.ended && other.ended && s.ack == other.next && other.ack == s.next {
		f.release(nil, now)
	}
}

// segment is forged for one side, in the name of the other.
type segment struct {
	to   side
	data []byte
}

func (f *flow) forge(to side, seq seqnum.Value, flags header.TCPFlags) segment {
	from, dst, other := f.Src, f.Dst, f.sides[1-to]
	if to == client {
		from, dst = dst, from
	}
	return segment{to, forge(from, dst, header.TCPFields{SeqNum: uint32(seq), AckNum: uint32(other.ack), Flags: flags | header.TCPFlagAck, WindowSize: other.window})}
}

// probe is a keep-alive. A side that lives answers it with an ACK, which the other ignores.
func (f *flow) probe(to side) segment { return f.forge(to, f.sides[to].ack-1, 0) }

// resets end both sides. Each obeys only the very number that it expects next, which
// is most likely the last that was sent to it or the last that it acknowledged.
func (f *flow) resets() (out []segment) {
	for _, to := range []side{client, server} {
		sent, acked := f.sides[1-to].next, f.sides[to].ack
		if out = append(out, f.forge(to, sent, header.TCPFlagRst)); acked != sent && f.sides[server].synced {
			out = append(out, f.forge(to, acked, header.TCPFlagRst))
		}
	}
	return out
}

// spent reports whether f was one question and its answer. Resolvers ask two on one port.
func (f *flow) spent(now time.Duration) bool {
	c, s := &f.sides[client], &f.sides[server]
	return f.udp && s.packets > 0 && c.packets <= 2 && now-max(c.heard, s.heard) >= spentAfter
}
