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
	lossMemory     = time.Minute
	mostLossyPaths = 1024
	// mostKept bounds the bytes that are kept for sending again.
	mostKept = 32 << 20
)

// resender sends a connection's oldest segment again when its acknowledgements stop.
// gVisor waits 200 ms whenever the last segments of a flight, a retransmission or the only
// acknowledgement is lost. On a path that loses 1%, that is nearly all of the time.
//
// It follows only the clients that have reported a gap, and copies nothing: the packets
// that it keeps share their bytes with the stack's send queue. The stack does not hear of
// a loss that is repaired here alone, so that is a few segments at most.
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
	keep := p.end != seq && r.kept+p.cost() <= mostKept
	f := path.flights[key]
	switch {
	case f == nil && !keep:
		return
	case f == nil:
		f = &flight{path: path, acked: seq, upTo: seq, timer: time.AfterFunc(lossMemory, func() { r.onTimer(path, key) })}
		path.flights[key] = f
	case p.end != seq && seq.LessThan(f.end()):
		// The stack is repairing by itself. If that gets lost, it is our turn again.
		if f.repeated, keep = p.at, false; seq.LessThanEq(f.acked) {
			f.wait()
		}
	}
	f.headers = append(append(f.headers[:0], ip...), t...)
	if keep {
		pkt.IncRef()
		r.kept += p.cost()
		if f.packets = append(f.packets, p); len(f.packets) <= 2 {
			f.wait()
		}
	}
}

// received sees each TCP segment before the stack does.
func (r *resender) received(p ipPacket, gap bool) {
	if !gap && !r.busy.Load() {
		return
	}
	key, t := p.tuple(), header.TCP(p.transport())
	r.mu.Lock()
	defer r.mu.Unlock()
	if gap {
		r.noteGap(key.src.Addr())
	}
	path := r.paths[key.src.Addr()]
	if path == nil || path.flights[key] == nil {
		return
	}
	switch f, ack := path.flights[key], seqnum.Value(t.AckNumber()); {
	case t.Flags()&(header.TCPFlagSyn|header.TCPFlagRst|header.TCPFlagAck) != header.TCPFlagAck:
		r.forget(path, key)
	case f.acked.LessThan(ack):
		if r.release(f.advance(ack)); len(f.packets) == 0 {
			r.forget(path, key)
			return
		}
		// One segment was repaired, and the client has none after it. These are either all
		// that it lacks, or leave a gap that makes the stack repair the rest.
		if f.resends == 1 && !gap {
			r.resend(f, f.upTo-seqnum.Value(tailSegments*f.packets[0].mss()), f.upTo)
		}
		f.wait()
	}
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
	if f.resends == 0 {
		f.upTo = f.end()
	}
	if path.backoff < mostBackoff {
		path.backoff++
		r.resend(f, f.acked, f.acked+1)
	} else {
		f.resends++
	}
	f.wait()
}

// resend sends the segments that are kept from one sequence number up to another.
func (r *resender) resend(f *flight, from, to seqnum.Value) {
	f.resends++
	f.repeated = time.Now()
	for sent := 0; sent < mostAtOnce && from.LessThan(to); sent++ {
		var segment []byte
		if segment, from = f.segmentFrom(from); segment == nil {
			return
		}
		r.link.offer(newPacket(segment, 0))
	}
}

func (r *resender) release(packets []sentPacket) {
	for _, p := range packets {
		r.kept -= p.cost()
		p.pkt.DecRef()
	}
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
