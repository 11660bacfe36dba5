package node

import (
	"context"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// watchControl notices what tsnet does not announce: that control has gone quiet
// or has forgotten this node, and that a warning has lasted.
func (n *Node) watchControl(ctx context.Context) {
	const quietFor = 10 * time.Second
	inner := n.internals.Load()
	warned := warnings{redact: n.secrets.redact}
	for heard := time.Now(); retry.Sleep(ctx, untilTick(time.Second), n.controlChanged); {
		s := n.latest()
		if inner.HearsControl() {
			n.deleted.Store(false)
			if self := inner.Self(); self.Valid() && !self.Online().GetOr(true) {
				n.shownOffline.raise(time.Now())
			}
		}
		if inner.HearsControl() || s.Stopped { // a stopped node is not listening
			heard = time.Now()
		}
		offline, deleted := time.Since(heard) > quietFor, n.deleted.Load()
		problems := warned.lasting(inner.Health(), time.Now())
		if s.offline != offline || s.deleted != deleted || !slices.Equal(s.warnings, problems) {
			n.changeSeen(func(s *observed) { s.offline, s.deleted, s.warnings = offline, deleted, problems })
		}
	}
}

// membershipChecks spaces those of all nodes in the process. headscale sends something
// to every node of the tailnet for each, so their cost grows with the square of the nodes.
var membershipChecks = rate.NewLimiter(rate.Every(3*time.Second), 5)

// checkMembership makes control say whether it still knows the node. headscale keeps
// the poll of a deleted node open, and objects only to its next request. That objection
// changes nothing by itself: the node counts as deleted once a new poll is refused too.
func (n *Node) checkMembership(ctx context.Context) {
	backoff := retry.Backoff{Min: 10 * time.Second, Max: time.Minute}
	for backoff.Wait(ctx) && membershipChecks.Wait(ctx) == nil {
		if !n.isUnsure() {
			n.internals.Load().SendUpdate()
		}
	}
}
