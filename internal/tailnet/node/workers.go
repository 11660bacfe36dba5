package node

import (
	"context"
	"sync"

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
