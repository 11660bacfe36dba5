package dnat

import (
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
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
	next, ack seqnum.Value
	// first is the number of its first byte, and counted the one after the last that was counted.
	first, counted seqnum.Value
	window         uint16
	probes         uint8 // that it has not answered
	synced, ended  bool  // it has sent its SYN, and its FIN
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
	// prolonged is set once conntrack has been told to keep a UDP session through its present silence.
	prolonged bool
	sides     [2]progress
	sleep
}

func (f *flow) dialling() bool { return !f.udp && f.ticket != nil && !f.sides[server].synced }

func (f *flow) idleFor(now time.Duration) time.Duration {
	return now - max(f.sides[client].heard, f.sides[server].heard)
}

// report may be called on nil.
func (f *flow) report() {
	if f != nil && f.ticket != nil && f.sides[client].bytes+f.sides[server].bytes > 0 {
		f.ticket.Count(f.sides[client].bytes, f.sides[server].bytes)
		f.sides[client].bytes, f.sides[server].bytes = 0, 0
	}
}

func (f *flow) release(failure error, now time.Duration) {
	ticket := f.ticket
	if ticket == nil {
		return
	}
	contain.Run(f.report, nil)
	f.ticket, f.syn, f.since = nil, nil, now
	ticket.Close(failure)
}

func (f *flow) saw(from side, p *packet, now time.Duration) {
	s := &f.sides[from]
	s.heard = now
	s.packets++
	if f.udp {
		s.bytes += max(0, int(header.UDP(p.Transport()).Length())-header.UDPMinimumSize)
		f.prolonged = false
		return
	}
	if f.asleep && from == client {
		f.wake()
	}
	f.sawSegment(from, p.TCP(), now)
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
	fields := header.TCPFields{SeqNum: uint32(seq), AckNum: uint32(other.ack), Flags: flags | header.TCPFlagAck, WindowSize: other.window}
	return segment{to, packets.Segment(netdev.Headroom, from, dst, fields)}
}

// probe is a keep-alive. A side that lives answers it with an ACK, which the other ignores.
func (f *flow) probe(to side) segment { return f.forge(to, f.sides[to].ack-1, 0) }

// resets end both sides. Each obeys only the very number that it expects next, which
// is most likely the last that was sent to it or the last that it acknowledged.
func (f *flow) resets() (out []segment) {
	for _, to := range []side{client, server} {
		sent, acked := f.sides[1-to].next, f.sides[to].ack
		out = append(out, f.forge(to, sent, header.TCPFlagRst))
		if acked != sent && f.sides[server].synced {
			out = append(out, f.forge(to, acked, header.TCPFlagRst))
		}
	}
	return out
}
