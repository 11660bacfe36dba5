package kube

import (
	"context"

	"k8s.io/client-go/util/flowcontrol"
)

const (
	// turnsAtOnce is how many requests of one namespace are under way, or wait in the client's queue.
	turnsAtOnce = 4
	// repeatsPerSecond bounds one namespace's requests for what has had an answer before.
	repeatsPerSecond = 10
)

// Turns is one namespace's share of the requests. The client serves its queue in order, so with
// few of each namespace in it, one that names many objects delays another by only those few.
type Turns struct {
	running chan struct{}
	repeats flowcontrol.RateLimiter
}

// NewTurns returns the share of one namespace.
func NewTurns() *Turns {
	return &Turns{make(chan struct{}, turnsAtOnce), flowcontrol.NewTokenBucketRateLimiter(repeatsPerSecond, 2*repeatsPerSecond)}
}

// take waits for a turn, unless t is nil. It fails only if ctx ends. Otherwise the caller calls done after its request.
func (t *Turns) take(ctx context.Context, isRepeat bool) (done func(), err error) {
	if t == nil {
		return func() {}, nil
	}
	if isRepeat {
		if err := t.repeats.Wait(ctx); err != nil {
			return nil, err
		}
	}
	select {
	case t.running <- struct{}{}:
		return func() { <-t.running }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
