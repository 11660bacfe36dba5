package appliance

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// retryWithin is how soon a client sends its SYN again after the first or second was dropped.
	retryWithin = 2100 * time.Millisecond
	// withdrawLimit bounds the wait for control to confirm. It is not part of the drain timeout.
	withdrawLimit = 3 * time.Second
)

// drain returns once the nodes may stop. ctx ends when it is to be cut short.
//
// Nobody else answers at a node's own address, nor perhaps at its VIPs. So the nodes take new
// connections to the last, and stop together: one that stopped sooner would be down while another waits.
func (f *fleet) drain(ctx context.Context, jobs map[string]*job) {
	f.cfg.Logger.Info("draining", zap.Duration("timeout", f.cfg.DrainTimeout))
	nodes := leaversOf(slices.Collect(maps.Values(jobs))...)
	for _, n := range nodes {
		n.beginDrain()
	}
	if f.pods == nil {
		nodes.retire()
		nodes.each(ctx, (*nodeLoop).awaitMovedClients)
	} else if f.leave(ctx, jobs) {
		return
	}
	limited, cancel := context.WithTimeout(ctx, f.cfg.DrainTimeout)
	defer cancel()
	nodes.each(limited, (*nodeLoop).awaitHeldClients)
	nodes.each(limited, func(n *nodeLoop, limited context.Context) { n.passOnVIPs(ctx, limited) })
	if !nodes.quiet(limited, everywhere) {
		nodes.lastCall(ctx, f.cfg.DrainTimeout)
		f.cfg.Logger.Info("the drain was cut short; resetting the flows that are still open")
	}
	nodes.each(ctx, (*nodeLoop).withdraw)
}

// each takes a step on all nodes at once.
func (nodes leavers) each(ctx context.Context, step func(*nodeLoop, context.Context)) {
	var steps sync.WaitGroup
	for _, n := range nodes {
		steps.Go(contain.Worker(ctx, func() { step(n, ctx) }))
	}
	steps.Wait()
}

func (n *nodeLoop) beginDrain() {
	n.draining.Store(true)
	n.changed()
	n.engine.beginDrain()
}

// awaitMovedClients withdraws the Services, and lets them be served while control moves their
// clients. Control gives no sign that the clients have heard, so the wait is for a fixed time.
//
// Plain VIPs cannot do the same. tsnet's filter admits a Service for as long as the node is an
// approved host, but a route only while it is advertised.
func (n *nodeLoop) awaitMovedClients(ctx context.Context) {
	delay := n.cfg.HandoverDelay
	switch {
	case servesOn(n.plan().VIPs, delay):
		n.handingOver.Store(true)
		n.changed()
		n.log.Info("withdrawing the Services, and serving on while control moves their clients", zap.Duration("delay", delay))
	case n.plan().Outbound.HasClusterIPs():
		n.log.Info("taking connections while Kubernetes moves the callers of egress Services", zap.Duration("delay", delay))
	default:
		return
	}
	retry.Sleep(ctx, delay, nil)
}

// servesOn reports whether a node has Services that are withdrawn first, and served for the delay.
func servesOn(vips []exposure.PlannedSite, delay time.Duration) bool {
	return delay > 0 && slices.ContainsFunc(vips, func(site exposure.PlannedSite) bool { return site.VIP.Service != "" && site.State.Active() })
}

// withdrawsLast reports whether a node has VIPs that it keeps until it stops.
func withdrawsLast(vips []exposure.PlannedSite, servedOn bool) bool {
	return slices.ContainsFunc(vips, func(site exposure.PlannedSite) bool { return site.VIP.Service == "" || !servedOn })
}

// awaitHeldClients spares those that waited through one handover from waiting through the next.
func (n *nodeLoop) awaitHeldClients(ctx context.Context) {
	if left := time.Until(time.Unix(0, n.lastHeld.Load()).Add(retryWithin)); left > 0 {
		retry.Sleep(ctx, left, nil)
	}
}

// passOnVIPs withdraws the VIPs of a node that is known to be a replica as soon as they are at rest. No connection
// survives that: tsnet's filter closes at once, and the client's packets go elsewhere. Those of a Service
// that has been handed over do not count, and may never end, since their clients have moved.
func (n *nodeLoop) passOnVIPs(ctx, limited context.Context) {
	plan, servedOn := n.plan(), n.handingOver.Load()
	if n.cfg.Group == nil && !servedOn || n.cfg.tenure != nil || !withdrawsLast(plan.VIPs, servedOn) {
		return
	}
	isKept := func(addr netip.Addr) bool {
		return plan.IsVIP(addr) && (!servedOn || plan.SiteAt(addr).VIP.Service == "")
	}
	if (leavers{n}).quiet(limited, isKept) {
		n.withdraw(ctx)
	}
}

// onHeld leaves control alone during a drain, when a fresh poll could overtake the withdrawal.
func (n *nodeLoop) onHeld() {
	if !n.draining.Load() {
		n.lastHeld.Store(time.Now().UnixNano())
		n.node.NoteUngranted()
	}
}

func (n *nodeLoop) withdraw(ctx context.Context) {
	if n.withdrawn.Load() || !withdrawsLast(n.plan().VIPs, n.handingOver.Load()) {
		return
	}
	var addrs []netip.Addr
	for _, site := range n.plan().VIPs {
		if site.State.Advertised() {
			addrs = append(addrs, site.Addrs...)
		}
	}
	n.withdrawn.Store(true)
	n.changed()
	ctx, cancel := context.WithTimeout(ctx, withdrawLimit)
	defer cancel()
	for !n.state.Load().withdrawn && retry.Sleep(ctx, time.Millisecond, nil) {
	}
	if err := n.node.AwaitWithdrawn(ctx, addrs); err != nil {
		n.log.Info("control has not confirmed that the VIPs are withdrawn")
		return
	}
	n.log.Info("the VIPs are withdrawn")
}
