package appliance

import (
	"context"
	"errors"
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
	// pauseLimit is how long new connections are ignored so that the last ones can
	// end. With control's own delay, it should stay within a client's first retry.
	pauseLimit = 200 * time.Millisecond
	// retryWithin is how soon a client sends its SYN again after the first or second was dropped.
	retryWithin = 2100 * time.Millisecond
	// withdrawLimit bounds the wait for control to confirm. It is not part of the drain timeout.
	withdrawLimit = 3 * time.Second
)

func (n *nodeLoop) drain(ctx context.Context) {
	n.draining.Store(true)
	n.changed()
	n.engine.beginDrain()
	n.log.Info("draining", zap.Duration("timeout", n.cfg.DrainTimeout))
	var waits sync.WaitGroup
	defer waits.Wait()
	ctx, skip := context.WithCancel(ctx)
	defer skip()
	waits.Go(func() {
		select {
		case <-n.hurry:
			skip()
		case <-ctx.Done():
		}
	})

	steps := handoverFor(n.plan().VIPs, n.cfg.HandoverDelay)
	if steps.retire {
		waits.Go(contain.Worker(ctx, func() { _ = n.web.Retire(ctx) })) // Drain reports what is left
	}
	if steps.serveOn {
		n.handOverServices(ctx)
	} else if n.plan().Outbound.HasClusterIPs() {
		n.log.Info("taking connections while Kubernetes moves the callers of egress Services", zap.Duration("delay", n.cfg.HandoverDelay))
		retry.Sleep(ctx, n.cfg.HandoverDelay, nil)
	}
	limited, cancel := context.WithTimeout(ctx, n.cfg.DrainTimeout)
	defer cancel()
	if steps.withdraw {
		n.quietVIPs(ctx, limited, steps.insist)
		n.withdraw(ctx)
	}
	web := make(chan error, 1)
	go func() { web <- contain.Node(func() error { return n.web.Drain(limited) }) }()
	if err := errors.Join(n.engine.drain(limited), <-web, n.egress.Drain(limited)); err != nil {
		n.log.Info("the drain was cut short; resetting the flows that are still open")
	}
}

// handover is the steps that come before a drain, in order.
type handover struct {
	// retire tells HTTP clients to reconnect.
	retire bool
	// serveOn withdraws the Services, and serves them for the delay.
	serveOn bool
	// withdraw waits for a quiet moment first. With insist, it tries until the drain's time is up.
	withdraw, insist bool
}

// vipMix is all about a node's VIPs that its handover depends on.
type vipMix struct{ plain, services, delayed bool }

var handovers = map[vipMix]handover{
	{}:                              {},
	{plain: true}:                   {retire: true, withdraw: true, insist: true},
	{services: true}:                {retire: true, withdraw: true},
	{services: true, delayed: true}: {retire: true, serveOn: true},
	{plain: true, services: true}:   {retire: true, withdraw: true, insist: true},
	{plain: true, services: true, delayed: true}: {retire: true, serveOn: true, withdraw: true, insist: true},
}

func handoverFor(vips []exposure.PlannedSite, delay time.Duration) handover {
	var mix vipMix
	for _, site := range vips {
		isService := site.VIP.Service != ""
		mix.plain = mix.plain || !isService
		mix.services = mix.services || isService
		mix.delayed = mix.delayed || isService && site.State.Active() && delay > 0
	}
	return handovers[mix]
}

// handOverServices withdraws the Services, and lets them be served while control moves their
// clients. Control gives no sign that the clients have heard, so the wait is for a fixed time.
//
// Plain VIPs cannot do the same. tsnet's filter admits a Service for as long as the node is an
// approved host, but a route only while it is advertised.
func (n *nodeLoop) handOverServices(ctx context.Context) {
	n.handingOver.Store(true)
	n.changed()
	n.log.Info("withdrawing the Services, and serving on while control moves their clients",
		zap.Duration("delay", n.cfg.HandoverDelay))
	retry.Sleep(ctx, n.cfg.HandoverDelay, nil)
}

// quietVIPs waits for a moment at which no connection is open on a VIP, and leaves
// them paused. None survives the withdrawal of a plain one: tsnet's filter closes at
// once, and the client's packets go to another replica. Nor can the others take new
// connections before it, so until that moment comes, this replica goes on taking them.
//
// Services come here only without a handover delay. They may drain after they are
// withdrawn, so they get one try and half the time.
func (n *nodeLoop) quietVIPs(unhurried, ctx context.Context, plain bool) {
	if !plain {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, n.cfg.DrainTimeout/2)
		defer cancel()
	}
	// Clients that waited through one handover should not have to wait through the next.
	if left := time.Until(time.Unix(0, n.lastHeld.Load()).Add(retryWithin)); left > 0 {
		retry.Sleep(ctx, left, nil)
	}
	for {
		inTime := n.awaitEnd(ctx, n.flowsAtRisk())
		n.engine.PauseVIPs(true)
		pause, cancel := context.WithTimeout(unhurried, pauseLimit)
		quiet := n.awaitEnd(pause, n.flowsAtRisk())
		cancel()
		if quiet || !inTime || !plain {
			return
		}
		n.engine.PauseVIPs(false)
	}
}

// flowsAtRisk returns the connections that a withdrawal would cut. Those of a Service that
// has been handed over are not among them, and may never end, since their clients have moved.
func (n *nodeLoop) flowsAtRisk() []exposure.Flow {
	flows := n.engine.VIPFlows()
	if !n.handingOver.Load() {
		return flows
	}
	plan := n.plan()
	return slices.DeleteFunc(flows, func(f exposure.Flow) bool {
		site := plan.SiteAt(f.Dst.Addr())
		return site == nil || site.VIP.Service != ""
	})
}

// onHeld leaves control alone during a drain, when a fresh poll could overtake the withdrawal.
func (n *nodeLoop) onHeld() {
	if !n.draining.Load() {
		n.lastHeld.Store(time.Now().UnixNano())
		n.node.NoteUngranted()
	}
}

// awaitEnd reports whether all of flows ended before ctx did.
func (n *nodeLoop) awaitEnd(ctx context.Context, flows []exposure.Flow) bool {
	for backoff := (retry.Backoff{Min: 2 * time.Millisecond, Max: 25 * time.Millisecond}); len(flows) > 0 && backoff.Wait(ctx); {
		open := map[exposure.Flow]bool{}
		for _, f := range n.engine.VIPFlows() {
			open[f] = true
		}
		flows = slices.DeleteFunc(flows, func(f exposure.Flow) bool { return !open[f] })
	}
	return ctx.Err() == nil
}

func (n *nodeLoop) withdraw(ctx context.Context) {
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
