package node

import (
	"context"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

const (
	// An update that is merely on its way arrives within updateTakes.
	updateTakes = 2 * time.Second
	// WireGuard and TCP both try again well within repeatsWithin.
	repeatsWithin = 10 * time.Second
	maxSources    = 256
)

// recoverLostUpdates asks control for the whole network map at each sign that the node's is out of date.
// It grants nothing and admits nobody: only control's answer does. headscale 0.28 gives these reasons:
//
//   - When a router withdraws a route, it tells the peers who has the route now, but not the new holder.
//     Packets then come for an address that the node has not been granted.
//   - It loses updates while many nodes change at once. A new peer then keeps trying in vain.
//   - It may send a node's new tags without their access rules.
//   - It keeps the poll of a deleted node open, and refuses only its updates.
//   - It marks a node as offline, and takes its routes away, if it returns 9 to 10 s after its last poll ended.
//     That lasts until the next poll.
func (n *Node) recoverLostUpdates(ctx context.Context) {
	rulesBackoff := retry.Backoff{Min: 2 * time.Second, Max: time.Minute}
	rulesOverdue := time.AfterFunc(time.Hour, func() { retry.Wake(n.retagged) })
	defer rulesOverdue.Stop()
	// A poll could overtake the withdrawal of a draining node's VIPs.
	draining := func() bool { return n.hooks.Draining != nil && n.hooks.Draining() }
	for {
		select {
		case <-n.ungranted.raised:
			n.pollAfresh()
		case <-n.shownOffline.raised:
			if !n.hasHostedControl() && !draining() {
				n.pollAfresh()
			}
		case <-n.updateRefused:
			n.pollAfresh()
		case <-n.attempts.repeated.raised:
			if !n.hasHostedControl() && !draining() {
				n.log.Debug("a peer keeps calling in vain; asking control for the whole network map")
				n.pollAfresh()
			}
		case <-n.retagged:
			if counts := n.latest().retaggings; counts.awaitRules() && !draining() {
				if n.pollAfresh() {
					n.changeSeen(func(s *observed) { s.retaggings.polled = counts.seen })
				}
				rulesOverdue.Reset(rulesBackoff.Next())
			} else {
				rulesBackoff.Reset()
			}
		case <-ctx.Done():
			return
		}
	}
}

// NoteUngranted says that a packet came for an address which the node has not been granted.
// It does not block.
func (n *Node) NoteUngranted() { n.ungranted.raise(time.Now()) }

// sign is a hint of a lost update. Any peer can give one, so each that is raised mutes the
// next for longer, until none has come for calmAfter.
type sign struct {
	raised    chan struct{}
	calmAfter time.Duration

	mu         sync.Mutex
	backoff    retry.Backoff
	mutedUntil time.Time
}

func newSign(backoff retry.Backoff, calmAfter time.Duration) *sign {
	return &sign{raised: make(chan struct{}, 1), backoff: backoff, calmAfter: calmAfter}
}

func (s *sign) raise(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Before(s.mutedUntil) {
		return
	}
	if now.Sub(s.mutedUntil) > s.calmAfter {
		s.backoff.Reset()
	}
	s.mutedUntil = now.Add(s.backoff.Next())
	retry.Wake(s.raised)
}

// attempts notices a source that gets nowhere, and so tries again.
type attempts struct {
	repeated *sign

	mu      sync.Mutex
	first   map[upstream.Source]time.Time
	cleared time.Time
}

func newAttempts() *attempts {
	return &attempts{
		repeated: newSign(retry.Backoff{Min: repeatsWithin, Max: 5 * time.Minute}, 5*time.Minute),
		first:    map[upstream.Source]time.Time{},
	}
}

func (a *attempts) note(from upstream.Source, now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if now.Sub(a.cleared) > time.Minute {
		clear(a.first)
		a.cleared = now
	}
	first, known := a.first[from]
	switch age := now.Sub(first); {
	case !known && len(a.first) >= maxSources:
	case age > repeatsWithin:
		a.first[from] = now
	case age > updateTakes:
		a.repeated.raise(now)
	}
}
