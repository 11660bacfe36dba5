package node

import (
	"context"
	"sync"
	"time"

	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// rivalry follows the disco key with which control describes this node. Each process makes
// its own, so another key means that another process has the node's key.
type rivalry struct {
	changed chan struct{}

	mu sync.Mutex
	// inherited is that of the last process, for as long as control has shown no other.
	inherited key.DiscoPublic
	described bool
	// present is set while control shows a rival's key. glimpsed stays set until the next look, since
	// an update that tsnet sends by itself may put our key back at once.
	present, glimpsed bool
}

// note takes the key from a network map. It does not block.
//
// However long control shows the inherited key, that is no rival's: control need not repeat ours
// to us, and a process that takes the node brings a new one.
func (r *rivalry) note(shown, own key.DiscoPublic) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.described {
		r.described, r.inherited = true, shown
	}
	if shown != r.inherited {
		r.inherited = key.DiscoPublic{}
	}
	r.present = shown != own && shown != r.inherited && !shown.IsZero()
	if r.present {
		r.glimpsed = true
		retry.Wake(r.changed)
	}
}

// look reports whether control shows a rival, and whether it has since the last look.
func (r *rivalry) look() (present, seen bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	seen = r.present || r.glimpsed
	r.glimpsed = false
	return r.present, seen
}

func (n *Node) isUnsure() bool { return n.hooks.Unsure != nil && n.hooks.Unsure() }

// watchRivals reports a rival if the node may be the rival's by right, and otherwise tells control of this process again.
func (n *Node) watchRivals(ctx context.Context) {
	const calmAfter = 2 * time.Minute
	backoff := retry.Backoff{Min: time.Second, Max: time.Minute}
	var nextUpdate time.Time
	for woken(ctx, n.rivalry.changed) {
		n.log.Warn("control describes this node as another process does; two that share an identity take turns at being reachable")
		if time.Since(nextUpdate) > calmAfter {
			backoff.Reset()
		}
		for present, seen := n.rivalry.look(); seen; present, seen = n.rivalry.look() {
			switch unsure := n.isUnsure(); {
			case unsure && n.hooks.Rival != nil:
				n.hooks.Rival()
			case !unsure && present && time.Now().After(nextUpdate):
				n.internals.Load().SendUpdate()
				nextUpdate = time.Now().Add(backoff.Next())
			}
			if !retry.Sleep(ctx, time.Second, n.rivalry.changed) {
				return
			}
		}
	}
}

// pollAfresh asks for the whole network map, unless the node may be another process's.
// headscale takes the disco key and the endpoints from a poll too. It reports whether it asked.
func (n *Node) pollAfresh() bool {
	if n.isUnsure() {
		return false
	}
	n.internals.Load().PollAfresh()
	return true
}
