// Package retry paces the workers that try again after a failure.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff is a delay that doubles from Min to Max.
type Backoff struct {
	Min, Max time.Duration
	last     time.Duration
}

// Next returns the next delay, less up to a fifth so that replicas drift apart.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, b.Min), b.Max)
	return b.last - rand.N(b.last/5+1)
}

// Wait sleeps for the next delay and reports whether ctx is still live.
func (b *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, b.Next(), nil) }

// Reset makes the next delay Min again.
func (b *Backoff) Reset() { b.last = 0 }

// Sleep waits for d, or for wake if that comes first, and reports whether ctx
// is still live. wake may be nil.
func Sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Wake wakes the one who sleeps on ch, now or at its next sleep. ch must have a
// buffer of one.
func Wake(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
