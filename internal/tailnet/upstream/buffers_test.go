package upstream

import (
	"sync"
	"testing"
)

func TestBudgetMakesAFastReaderWait(t *testing.T) {
	const limit, packets = 16, 20_000
	pool := new(sync.Pool)
	governBuffers(pool, new(bufferStock), 0, limit)
	queue := make(chan *packetBuffer, packets)
	var sender sync.WaitGroup
	sender.Go(func() {
		for buf := range queue {
			clear(buf[:])
			pool.Put(buf)
		}
	})
	deepest := 0
	for range packets {
		queue <- pool.Get().(*packetBuffer)
		deepest = max(deepest, len(queue))
	}
	close(queue)
	sender.Wait()
	// Each pause of the sender's that outlasts the patience adds one batch.
	if deepest > packets/10 {
		t.Errorf("%d packets were queued at once", deepest)
	}
}

func TestBudgetGivesWayWhenNothingComesBack(t *testing.T) {
	pool := new(sync.Pool)
	governBuffers(pool, new(bufferStock), 0, 4)
	held := map[*packetBuffer]bool{}
	for range 3 * bufferBatch {
		held[pool.Get().(*packetBuffer)] = true
	}
	if len(held) != 3*bufferBatch {
		t.Errorf("only %d of the buffers are distinct", len(held))
	}
}

func TestPinnedBuffersLeaveTheSparesAlone(t *testing.T) {
	const limit = 4
	budget := governBuffers(new(sync.Pool), new(bufferStock), 0, limit)
	budget.made, budget.granted = 100, 100
	for range 2 * limit {
		budget.dropped(new(packetBuffer))
	}
	if kept, allowed := len(budget.stock.free), budget.granted-budget.made; kept != limit || allowed != limit {
		t.Errorf("%d are kept, and the node may take %d", kept, allowed)
	}
}

func TestSparesFitTheMemoryLimit(t *testing.T) {
	const limit = 224 << 20
	if got := spareBuffers(64, limit) * len(packetBuffer{}); got > limit/4 {
		t.Errorf("64 CPUs get %d bytes of buffers", got)
	}
	if few, many := spareBuffers(1, 1<<40), spareBuffers(8, 1<<40); few >= many {
		t.Errorf("one CPU gets %d buffers and eight get %d", few, many)
	}
}
