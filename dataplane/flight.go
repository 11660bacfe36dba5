package dataplane

import (
	"slices"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

const (
	// resendSlack is added to two round trips before a flight counts as stuck.
	resendSlack = time.Millisecond
	// lateAck is how much longer a lone small segment gets. Linux may sit on it for 40 ms.
	lateAck = 50 * time.Millisecond
	// mostResends is how often one flight is helped before it is left to the stack.
	mostResends = 4
	// mostBackoff is how often a path is, until something crosses it unaided.
	mostBackoff = 8
	// tailSegments, received beyond a gap, make the stack start its own repair. If they
	// were written in small pieces, mostAtOnce of those are sent.
	tailSegments, mostAtOnce = 3, 8
)

// lossyPath is the way to one client address.
type lossyPath struct {
	lastGap time.Time
	expiry  *time.Timer
	rtt     time.Duration // smoothed; 0 until it is known
	// backoff doubles every wait until rtt is measured again, or a longer one never would be.
	backoff int
	flights map[tuple]*flight
}

// measure takes a packet that was sent once and has just been acknowledged.
func (p *lossyPath) measure(acked sentPacket) {
	took := time.Since(acked.at)
	if acked.small() && p.rtt > 0 {
		took = min(took, max(p.rtt, took-lateAck))
	}
	if p.backoff = 0; p.rtt == 0 || took > 2*p.rtt+resendSlack {
		p.rtt = took
	} else {
		p.rtt += (took - p.rtt) / 8
	}
}

type sentPacket struct {
	pkt      *stack.PacketBuffer
	seq, end seqnum.Value
	at       time.Time
}

func (p sentPacket) mss() int    { return int(p.pkt.GSOOptions.MSS) }
func (p sentPacket) small() bool { return int(p.seq.Size(p.end)) < p.mss() }

// cost is the memory that keeping it takes, with the stack's own bookkeeping.
func (p sentPacket) cost() int { return int(p.seq.Size(p.end)) + 2<<10 }

// flight is what one connection has sent and not had acknowledged, as far as it was kept.
type flight struct {
	path    *lossyPath
	packets []sentPacket
	acked   seqnum.Value
	// headers are the connection's latest. A client discards an old timestamp.
	headers []byte
	// repeated is when anything was last sent twice. Older packets say nothing of the round trip.
	repeated time.Time
	// resends counts those made since all before upTo was outstanding.
	resends int
	upTo    seqnum.Value
	due     time.Time
	timer   *time.Timer
}

func (f *flight) end() seqnum.Value { return f.packets[len(f.packets)-1].end }

// after returns the index of the first packet that goes beyond seq.
func (f *flight) after(seq seqnum.Value) int {
	if i := slices.IndexFunc(f.packets, func(p sentPacket) bool { return seq.LessThan(p.end) }); i >= 0 {
		return i
	}
	return len(f.packets)
}

// advance removes and returns the packets that ack covers.
func (f *flight) advance(ack seqnum.Value) []sentPacket {
	done := f.packets[:f.after(ack)]
	f.packets, f.acked = f.packets[len(done):], ack
	if len(done) > 0 && done[len(done)-1].at.After(f.repeated) {
		f.path.measure(done[len(done)-1])
	}
	if f.upTo.LessThanEq(ack) {
		f.resends, f.upTo = 0, ack
	}
	return done
}

// wait starts the timer afresh.
func (f *flight) wait() {
	d := 2*f.path.rtt + resendSlack
	if f.path.rtt == 0 || len(f.packets) == 1 && f.packets[0].small() {
		d += lateAck
	}
	d <<= f.path.backoff
	f.due = time.Now().Add(d)
	f.timer.Reset(d)
}

// segmentFrom returns the first bytes at or after seq that are kept and not acknowledged,
// as a packet for the wire, and where they end.
func (f *flight) segmentFrom(seq seqnum.Value) ([]byte, seqnum.Value) {
	i := f.after(seq)
	if i == len(f.packets) {
		return nil, seq
	}
	p := f.packets[i]
	for _, least := range []seqnum.Value{p.seq, f.acked} {
		if seq.LessThan(least) {
			seq = least
		}
	}
	size := min(int(seq.Size(p.end)), p.mss())
	out := make([]byte, len(f.headers)+size)
	payload := payloadOf(p.pkt)
	payload.at += int(p.seq.Size(seq))
	payload.copyTo(out[copy(out, f.headers):])
	setLength(out)
	t := header.TCP(out[len(p.pkt.NetworkHeader().Slice()):])
	t.SetSequenceNumber(uint32(seq))
	t.SetFlags(uint8(header.TCPFlagAck | header.TCPFlagPsh))
	setChecksum(out, t)
	return out, seq.Add(seqnum.Size(size))
}
