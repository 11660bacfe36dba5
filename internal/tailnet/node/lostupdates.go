package node

import (
	"context"
	"sync"
	"time"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// headscale 0.28 loses updates while many nodes change at once, and never repeats them. A node
// that has missed a new peer, or the access rule that admits it, would shut that peer out for good.

const (
	// An update that is merely on its way arrives within updateTakes.
	updateTakes = 2 * time.Second
	// WireGuard and TCP both try again well within repeatsWithin.
	repeatsWithin = 10 * time.Second
	maxCallers    = 256
)

// repeatedCalls notices a caller that gets nowhere, and so calls again.
type repeatedCalls struct {
	noticed chan struct{}

	mu      sync.Mutex
	first   map[upstream.Source]time.Time
	cleared time.Time
}

func newRepeatedCalls() *repeatedCalls {
	return &repeatedCalls{noticed: make(chan struct{}, 1), first: map[upstream.Source]time.Time{}}
}

func (r *repeatedCalls) note(from upstream.Source, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.Sub(r.cleared) > time.Minute {
		clear(r.first)
		r.cleared = now
	}
	first, known := r.first[from]
	switch age := now.Sub(first); {
	case !known && len(r.first) >= maxCallers:
	case age > repeatsWithin:
		r.first[from] = now
	case age > updateTakes:
		retry.Wake(r.noticed)
	}
}

// followRepeatedCalls takes each as a sign of a lost update. It admits nobody: only control's
// answer does. Anyone may call, and may be refused with good reason, so each poll puts off the next.
func (n *Node) followRepeatedCalls(ctx context.Context, controlURL string) {
	if controlURL == "" || ipn.IsLoginServerSynonym(controlURL) {
		return
	}
	backoff := retry.Backoff{Min: repeatsWithin, Max: 5 * time.Minute}
	for {
		since := time.Now()
		select {
		case <-n.calls.noticed:
		case <-ctx.Done():
			return
		}
		if n.hooks.Draining != nil && n.hooks.Draining() {
			return // a poll could overtake the withdrawal of its VIPs
		}
		if time.Since(since) > backoff.Max {
			backoff.Reset()
		}
		n.log.Debug("a peer keeps calling in vain; asking control for the whole network map")
		n.internals.Load().PollAfresh()
		if !backoff.Wait(ctx) {
			return
		}
		select {
		case <-n.calls.noticed: // it may be older than the answer
		default:
		}
	}
}
