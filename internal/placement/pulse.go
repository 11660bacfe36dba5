package placement

import (
	"context"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// wakingTakes is the time that a pod is given to learn what it still has, after it has stood still.
const wakingTakes = requestLimit

// pulse notices that the whole process has stood still, which a pod that only lacks the API server has not.
type pulse struct {
	mu            sync.Mutex
	last, resumed time.Time
}

func (p *pulse) run(ctx context.Context) {
	p.beat()
	for retry.Sleep(ctx, lookEvery, nil) {
		p.beat()
	}
}

// beat returns when the last standstill ended.
func (p *pulse) beat() (resumed time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if !p.last.IsZero() && now.Sub(p.last) >= freshFor {
		p.resumed = now
	}
	p.last = now
	return p.resumed
}

// hasJustResumed beats too, since its caller may be the first goroutine to wake.
func (p *pulse) hasJustResumed() bool { return time.Since(p.beat()) < wakingTakes }
