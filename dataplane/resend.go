package dataplane

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

const (
	// lossMemory is how long a client's path counts as lossy after it reported a gap.
	lossMemory = time.Minute
	// resendSlack is added to two round trips before a flight counts as stuck.
	resendSlack = time.Millisecond
	// lateAck is how much longer a lone small segment gets. Linux may sit on it for 40 ms.
	lateAck = 50 * time.Millisecond
	// mostResends is what one flight gets. A larger loss is congestion, and the stack's to handle.
	mostResends = 4
	// mostLossyPaths and mostKept bound the clients and the packets that are followed.
	mostLossyPaths, mostKept = 1024, 8192
)

// resender sends a connection's oldest segment again when its acknowledgements stop.
// gVisor waits 200 ms whenever the last segments of a flight, a retransmission or the only
// acknowledgement is lost. On a path that loses 1%, that is nearly all of the time.
//
// It follows only the clients that have reported a gap, and copies nothing: the packets
// that it keeps share their bytes with the stack's send queue.
type resender struct {
	link *link
	// busy spares every packet the lock while paths is empty.
	busy atomic.Bool

	mu    sync.Mutex
	paths map[netip.Addr]*lossyPath
	kept  int
}

func newResender(l *link) *resender {
	return &resender{link: l, paths: map[netip.Addr]*lossyPath{}}
}

type lossyPath struct {
	lastGap time.Time
	expiry  *time.Timer
	rtt     time.Duration // smoothed; 0 until it is known
	flights map[tuple]*flight
}

// flight is what one connection has sent and not had acknowledged. It is never empty.
type flight struct {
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

type sentPacket struct {
	pkt      *stack.PacketBuffer
	seq, end seqnum.Value
	at       time.Time
}

func (p sentPacket) small() bool { return p.seq.Size(p.end) < seqnum.Size(p.pkt.GSOOptions.MSS) }

func (f *flight) end() seqnum.Value { return f.packets[len(f.packets)-1].end }

// sent sees each of the stack's TCP packets on its way out.
func (r *resender) sent(pkt *stack.PacketBuffer) {
	if !r.busy.Load() {
		return
	}
	ip, t := pkt.NetworkHeader().Slice(), header.TCP(pkt.TransportHeader().Slice())
	back := tupleIn(ip, t.SourcePort(), t.DestinationPort())
	key := tuple{src: back.dst, dst: back.src}
	r.mu.Lock()
	defer r.mu.Unlock()
	path := r.paths[key.src.Addr()]
	if path == nil {
		return
	} else if t.Flags().Intersects(header.TCPFlagSyn | header.TCPFlagRst) {
		r.forget(path, key)
		return
	}
	seq := seqnum.Value(t.SequenceNumber())
	p := sentPacket{pkt, seq, seq.Add(seqnum.Size(pkt.Data().Size())), time.Now()}
	keep := p.end != seq && r.kept < mostKept
	f := path.flights[key]
	switch {
	case f == nil && !keep:
		return
	case f == nil:
		f = &flight{acked: seq, upTo: seq, timer: time.AfterFunc(lossMemory, func() { r.onTimer(path, key) })}
		path.flights[key] = f
	case p.end != seq && seq.LessThan(f.end()):
		// The stack is repairing by itself. If that gets lost, it is our turn again.
		if f.repeated, keep = p.at, false; seq.LessThanEq(f.acked) {
			f.wait(path.rtt)
		}
	}
	f.headers = append(append(f.headers[:0], ip...), t...)
	if keep {
		pkt.IncRef()
		r.kept++
		if f.packets = append(f.packets, p); len(f.packets) <= 2 {
			f.wait(path.rtt)
		}
	}
}

// received sees each admitted TCP segment before the stack does. It reports whether the
// segment may acknowledge more than the one before.
func (r *resender) received(p ipPacket, gap bool) (advances bool) {
	if !gap && !r.busy.Load() {
		return true
	}
	key, t := p.tuple(), header.TCP(p.transport())
	r.mu.Lock()
	defer r.mu.Unlock()
	if gap {
		r.noteGap(key.src.Addr())
	}
	path := r.paths[key.src.Addr()]
	if path == nil || path.flights[key] == nil {
		return true
	}
	switch f, ack := path.flights[key], seqnum.Value(t.AckNumber()); {
	case t.Flags()&(header.TCPFlagSyn|header.TCPFlagRst|header.TCPFlagAck) != header.TCPFlagAck:
		r.forget(path, key)
	case f.acked.LessThan(ack):
		r.advance(path, key, f, ack)
	default:
		return false
	}
	return true
}

func (r *resender) noteGap(client netip.Addr) {
	path := r.paths[client]
	if path == nil {
		if r.paths == nil || len(r.paths) == mostLossyPaths {
			return
		}
		path = &lossyPath{flights: map[tuple]*flight{}, expiry: time.AfterFunc(lossMemory, func() { r.expire(client) })}
		r.paths[client] = path
		r.busy.Store(true)
	}
	path.lastGap = time.Now()
}

func (r *resender) advance(path *lossyPath, key tuple, f *flight, ack seqnum.Value) {
	done := 0
	for done < len(f.packets) && f.packets[done].end.LessThanEq(ack) {
		done++
	}
	if done > 0 && f.packets[done-1].at.After(f.repeated) {
		path.measure(f.packets[done-1])
	}
	if done == len(f.packets) {
		r.forget(path, key)
		return
	}
	r.release(f.packets[:done])
	f.packets, f.acked = f.packets[done:], ack
	if f.upTo.LessThanEq(ack) {
		f.resends, f.upTo = 0, ack
	}
	f.wait(path.rtt)
}

// measure takes a packet that has just been acknowledged. The client may have waited
// with a small one, so that can only show the path to be shorter.
func (p *lossyPath) measure(acked sentPacket) {
	if took := time.Since(acked.at); p.rtt == 0 {
		p.rtt = took
	} else if took < p.rtt || !acked.small() {
		p.rtt += (took - p.rtt) / 8
	}
}

// wait starts the flight's timer afresh.
func (f *flight) wait(rtt time.Duration) {
	d := (2*rtt + resendSlack) << f.resends
	if rtt == 0 || len(f.packets) == 1 && f.packets[0].small() {
		d += lateAck
	}
	f.due = time.Now().Add(d)
	f.timer.Reset(d)
}

func (r *resender) onTimer(path *lossyPath, key tuple) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f := path.flights[key]
	if f == nil || time.Now().Before(f.due) { // the timer was reset as it fired
		return
	} else if f.resends == mostResends {
		r.forget(path, key)
		return
	}
	if f.resends++; f.resends == 1 {
		f.upTo = f.end()
	}
	f.repeated = time.Now()
	r.link.offer(newPacket(f.oldestSegment(), 0))
	f.wait(path.rtt)
}

// oldestSegment returns the first bytes that are not acknowledged, as a packet for the wire.
func (f *flight) oldestSegment() []byte {
	p := f.packets[0]
	seq := p.seq
	if seq.LessThan(f.acked) {
		seq = f.acked
	}
	out := make([]byte, len(f.headers)+min(int(seq.Size(p.end)), int(p.pkt.GSOOptions.MSS)))
	payload := payloadOf(p.pkt)
	payload.at += int(p.seq.Size(seq))
	payload.copyTo(out[copy(out, f.headers):])
	setLength(out)
	t := header.TCP(out[len(p.pkt.NetworkHeader().Slice()):])
	t.SetSequenceNumber(uint32(seq))
	t.SetFlags(uint8(header.TCPFlagAck | header.TCPFlagPsh))
	setChecksum(out, t)
	return out
}

func (r *resender) release(packets []sentPacket) {
	for _, p := range packets {
		p.pkt.DecRef()
	}
	r.kept -= len(packets)
}

func (r *resender) forget(path *lossyPath, key tuple) {
	if f := path.flights[key]; f != nil {
		f.timer.Stop()
		r.release(f.packets)
		delete(path.flights, key)
	}
}

func (r *resender) expire(client netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	path := r.paths[client]
	if path == nil {
		return
	}
	if left := lossMemory - time.Since(path.lastGap); left > 0 {
		path.expiry.Reset(left)
	} else {
		r.drop(client)
	}
}

func (r *resender) drop(client netip.Addr) {
	path := r.paths[client]
	path.expiry.Stop()
	for key := range path.flights {
		r.forget(path, key)
	}
	delete(r.paths, client)
	r.busy.Store(len(r.paths) > 0)
}

// close lets go of everything, for good.
func (r *resender) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for client := range r.paths {
		r.drop(client)
	}
	r.paths = nil
}
