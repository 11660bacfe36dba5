package memory

import (
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

const (
	// oneNodesBuffers is what the collector's settings leave room for anyway.
	oneNodesBuffers = 64 << 20
	// leastGarbage is what may always pile up between two collections.
	leastGarbage = 32 << 20
	// leastGarbageAlone is the same for one node, and about its idle heap. Past that, only half of
	// the heap counts, since a large one is mostly Specs that are about to be replaced, or bytes in transit.
	leastGarbageAlone = 40 << 20
)

// collector keeps the garbage collector's settings true to the memory that is resident. Each
// node has 40 MB of packet buffers that the collector counts and hardly a page of which is used.
// Left alone, it would let as much garbage pile up, or run without pause under a limit.
type collector struct {
	// limit is the process's, unless GOMEMLIMIT is set. asked is that, or 0.
	limit, asked int64
	manyNodes    bool

	// gogc is the user's percentage. It is negative for off.
	gogc           int
	limitInForce   int64
	percentInForce int
	// buffers is how much there was at the last call, and settled when memory was last given back.
	buffers, settled int64
	idleness         idleness
}

func (c *collector) start() {
	if c.manyNodes {
		refuseHugePages()
	}
	c.gogc = debug.SetGCPercent(100)
	debug.SetGCPercent(c.gogc)
	c.percentInForce = c.gogc
	c.adjust()
}

// adjust leaves out small changes, since each stops the world.
func (c *collector) adjust() {
	var unused int64
	if c.manyNodes {
		unused = withHeadroom(max(upstream.BufferMemory()-oneNodesBuffers, 0))
		c.adjustPercent(percentFor(c.gogc, liveHeap(), upstream.BufferMemory(), upstream.BufferMemory()-c.buffers))
		c.giveBackAfterStarts()
		c.giveBackWhenIdle()
	} else {
		c.adjustPercent(percentAlone(c.gogc, liveHeap(), upstream.BufferMemory()))
	}
	limit := c.asked
	if c.limit > 0 {
		limit = collectorLimit(c.limit, backend.KernelMemory())
	}
	if next := limit + unused; limit > 0 && max(next-c.limitInForce, c.limitInForce-next) > limit/56 {
		c.limitInForce = next
		debug.SetMemoryLimit(next)
	}
}

// withHeadroom adds the 3% of its limit that the runtime keeps free. For the buffers of 40 nodes that is
// 50 MB, without which it would collect without pause, and then give up holding the heap to the limit.
func withHeadroom(bytes int64) int64 { return bytes * 100 / 97 }

func readMetric(name string) int64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

func liveHeap() int64 { return readMetric("/gc/heap/live:bytes") }

func (c *collector) adjustPercent(percent int) {
	if c.gogc > 0 && max(percent-c.percentInForce, c.percentInForce-percent) > percent/16 {
		c.percentInForce = percent
		debug.SetGCPercent(percent)
	}
}

// percentFor lets as much garbage pile up as gogc would without the buffers. Of a large heap only half counts,
// since that is mostly the nodes' lists of peers, which seldom change. While nodes start, which grown
// shows, it also leaves room for the buffers of the next ones. Each would otherwise cost a collection.
func percentFor(gogc int, live, buffers, grown int64) int {
	const large, mostToCome = 48 << 20, 400 << 20
	resident, toCome := live-buffers, min(max(2*grown, 0), mostToCome)
	return percentAllowing(max(min(resident, large), resident/2, leastGarbage)+toCome, gogc, live)
}

func percentAlone(gogc int, live, buffers int64) int {
	return percentAllowing(max((live-buffers)/2, leastGarbageAlone), gogc, live)
}

// percentAllowing scales garbage by gogc, and never goes above that.
func percentAllowing(garbage int64, gogc int, live int64) int {
	return int(max(1, min(garbage*int64(gogc)/max(live, 1), int64(gogc))))
}

// giveBackAfterStarts returns the garbage of starting nodes to the kernel. The runtime would
// keep it, as it is small beside the heap that it counts.
func (c *collector) giveBackAfterStarts() {
	buffers := upstream.BufferMemory()
	quiet := buffers == c.buffers
	c.buffers = buffers
	if quiet && max(buffers-c.settled, c.settled-buffers) > 2*oneNodesBuffers {
		c.settled = buffers
		time.AfterFunc(2*time.Second, debug.FreeOSMemory) // by then they have logged in
	}
}

// giveBackWhenIdle keeps a process that has little to do from sitting on leastGarbage, which is meant for a busy one.
func (c *collector) giveBackWhenIdle() {
	if c.idleness.isTimeToGiveBack(time.Now(), readMetric("/gc/heap/allocs:bytes"), liveHeap()-c.buffers) {
		debug.FreeOSMemory()
	}
}

// idleness follows how many bytes have been allocated in all.
type idleness struct {
	looked             time.Time
	atLook, atGiveBack int64
}

// isTimeToGiveBack lets garbage grow with the resident heap, as the cost of a collection does.
func (i *idleness) isTimeToGiveBack(now time.Time, allocated, resident int64) bool {
	const interval, idleAllocates, idleGarbage = 5 * time.Second, 4 << 20, 4 << 20
	if now.Sub(i.looked) < interval {
		return false
	}
	isIdle := allocated-i.atLook < idleAllocates
	i.looked, i.atLook = now, allocated
	if !isIdle || allocated-i.atGiveBack <= max(idleGarbage, resident/5) {
		return false
	}
	i.atGiveBack = allocated
	return true
}
