package node

import (
	"context"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// workers is a WaitGroup for a node's goroutines. A panic in one stops the node of ctx.
type workers struct {
	ctx     context.Context
	running sync.WaitGroup
}

func (w *workers) Go(work func()) { w.running.Go(contain.Worker(w.ctx, work)) }
func (w *workers) Wait()          { w.running.Wait() }

// woken waits for wake, and reports whether that came before the end of ctx.
func woken(ctx context.Context, wake <-chan struct{}) bool {
	select {
	case <-wake:
		return true
	case <-ctx.Done():
		return false
	}
}

// untilTick returns the time to the next multiple of interval on the clock. Nodes that sleep
// so wake together, which costs the process far less than one waking for each.
func untilTick(interval time.Duration) time.Duration {
	return interval - time.Duration(time.Now().UnixNano())%interval
}
