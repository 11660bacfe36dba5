package dataplane

import (
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
)

// These are shared among the connections that are writing at one moment.
const (
	// deepQueue keeps a busy client in work through its scheduler's pauses. It costs
	// any other connection some 10 ms, so beside a light one there is shallowQueue.
	deepQueue, shallowQueue = 3 << 20, 1 << 20
	// mostInFlight bounds what long paths may have on top.
	mostInFlight = 32 << 20
)

const (
	// longPath is a round trip that our own queues do not explain.
	longPath = 60 * time.Millisecond
	// A write is light if it is small, and its connection has not been busy for a while.
	lightSize, lightAfter = 16 << 10, 100 * time.Millisecond
	// lightMemory is how long one light write keeps the queue shallow.
	lightMemory = 250 * time.Millisecond
)

var epoch = time.Now()

// traffic is what the connections of one engine know of each other.
type traffic struct {
	writers   atomic.Int32
	lastLight atomic.Int64 // since epoch
}

// window sizes one connection's send buffer, and so what it has in flight. The stack
// would follow the congestion window, which on a path without loss only grows: every
// busy connection would queue megabytes, and make all the others wait behind them.
type window struct {
	ep  tcpip.Endpoint
	all *traffic
	// rtt is that of the handshake, before the connection had a queue of its own.
	rtt time.Duration
	// written counts from the last sizing, at since.
	since   time.Duration
	written int
	info    tcpip.TCPInfoOption // kept here so that asking does not allocate
}

func (w *window) begin() { w.all.writers.Add(1) }

// end follows each write of n bytes.
func (w *window) end(n int) {
	writers, now := int(w.all.writers.Add(-1))+1, time.Since(epoch)
	took := now - w.since
	if n < lightSize && took > lightAfter {
		w.all.lastLight.Store(int64(now))
	}
	if w.written += n; w.written < initialSendBuffer/2 || took < max(w.rtt, 5*time.Millisecond) {
		return
	}
	rtt, queue := w.rtt, deepQueue
	if w.ep.GetSockOpt(&w.info) == nil && (w.info.RTT < rtt || w.info.RTT > max(longPath, 4*rtt)) { // the path has changed
		rtt = w.info.RTT
	}
	if now-time.Duration(w.all.lastLight.Load()) < lightMemory {
		queue = shallowQueue
	}
	// Three times the path's content lets the rate go on growing. A reader that has
	// all but stopped gets no queue to hoard.
	rate := float64(w.written) / took.Seconds()
	path := min(3*rate*rtt.Seconds(), maxSendBuffer, float64(mostInFlight/writers))
	w.ep.SocketOptions().SetSendBufferSize(int64(max(path, min(float64(queue/writers), rate*longPath.Seconds()), initialSendBuffer)), true)
	w.since, w.written = now, 0
}
