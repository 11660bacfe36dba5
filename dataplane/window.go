package dataplane

import (
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
)

// These are shared among the connections that are busy.
const (
	// deepQueue keeps a busy client in work through its scheduler's pauses. It costs
	// any other connection some 10 ms, so beside a light one there is shallowQueue.
	deepQueue, shallowQueue = 3 << 20, 1 << 20
	// mostInFlight bounds what long paths may have on top.
	mostInFlight = 32 << 20
	// mostHeld bounds what all grown buffers hold, those of readers that have paused too.
	mostHeld = 2 * mostInFlight
)

const (
	// longPath is a round trip that our own queues do not explain.
	longPath = 60 * time.Millisecond
	// shortPath is one that a single buffer of the initial size does not explain.
	shortPath = 10 * time.Millisecond
	// busyPeriod is how long a connection counts as busy after it was sized.
	busyPeriod = 250 * time.Millisecond
	// A write is light if it is small, and its connection has not been busy for a while.
	lightSize, lightAfter = 16 << 10, 100 * time.Millisecond
	// lightMemory is how long one light write keeps the queue shallow.
	lightMemory = 250 * time.Millisecond
)

var epoch = time.Now()

// traffic is what the connections of one engine know of each other.
type traffic struct {
	// held is how far the buffers of those that are inside a write have grown.
	held      atomic.Int64
	lastLight atomic.Int64 // since epoch

	mu sync.Mutex
	// current and before count the connections that were sized in period and in the one before.
	period          int64
	current, before int
}

// busy counts w among the busy connections, and says how many there are.
func (t *traffic) busy(w *window, now time.Duration) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch period := int64(now/busyPeriod) + 1; {
	case period == t.period+1:
		t.period, t.before, t.current = period, t.current, 0
	case period > t.period:
		t.period, t.before, t.current = period, 0, 0
	}
	if w.period != t.period {
		w.period = t.period
		t.current++
	}
	return max(t.current, t.before)
}

// window sizes one connection's send buffer, and so what it has in flight. The stack
// would follow the congestion window, which on a path without loss only grows: every
// busy connection would queue megabytes, and make all the others wait behind them.
type window struct {
	ep  tcpip.Endpoint
	all *traffic
	// rtt was taken when the connection had little or no queue of its own.
	rtt time.Duration
	// written counts from the last sizing, at since, which added grown to the initial size.
	since          time.Duration
	written, grown int
	period         int64
	info           tcpip.TCPInfoOption // kept here so that asking does not allocate
}

func (w *window) begin() { w.all.held.Add(int64(w.grown)) }

// end follows each write of n bytes.
func (w *window) end(n int) {
	w.all.held.Add(-int64(w.grown))
	now := time.Since(epoch)
	took := now - w.since
	if n < lightSize && took > lightAfter {
		w.all.lastLight.Store(int64(now))
	}
	if w.written += n; w.written >= initialSendBuffer/2 && took >= max(w.rtt, 5*time.Millisecond) && w.ep.GetSockOpt(&w.info) == nil {
		w.ep.SocketOptions().SetSendBufferSize(int64(w.resize(now, w.info.RTT)), true)
	}
}

// resize takes the stack's smoothed round trip, which includes every queue on the way.
func (w *window) resize(now, smoothed time.Duration) int {
	busy, queue := w.all.busy(w, now), deepQueue
	// A path that has grown longer shrinks the buffer to its least, and then shows.
	if busy == 1 && w.grown == 0 && smoothed > shortPath {
		w.rtt = smoothed
	}
	rtt := w.rtt
	if smoothed < rtt || smoothed > max(longPath, 4*rtt) {
		rtt = smoothed
	}
	if now-time.Duration(w.all.lastLight.Load()) < lightMemory {
		queue = shallowQueue
	}
	// Three times the path's content lets the rate go on growing. A reader that has
	// all but stopped gets no queue to hoard.
	rate := float64(w.written) / (now - w.since).Seconds()
	path := min(3*rate*rtt.Seconds(), maxSendBuffer, float64(mostInFlight/busy))
	want := int(max(path, min(float64(queue/busy), rate*longPath.Seconds())))
	w.since, w.written, w.grown = now, 0, max(0, min(want-initialSendBuffer, mostHeld-int(w.all.held.Load())))
	return initialSendBuffer + w.grown
}
