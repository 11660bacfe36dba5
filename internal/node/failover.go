package node

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/client/local"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// When a router withdraws a route, headscale 0.28 tells its peers who has the route
// now, but tells neither the old holder nor the new. Only a fresh poll shows that.

// Strayed says that a packet came for an address which the node has not been granted.
// It does not block.
func (n *Node) Strayed() { retry.Wake(n.strayed) }

// followStrays takes such a packet as a sign that its sender knows more than we do.
// It grants nothing: only control's answer does.
func (n *Node) followStrays(ctx context.Context) {
	const calmAfter = 10 * time.Second
	backoff := retry.Backoff{Min: 300 * time.Millisecond, Max: calmAfter / 2}
	for {
		since := time.Now()
		select {
		case <-n.strayed:
		case <-ctx.Done():
			return
		}
		if time.Since(since) > calmAfter {
			backoff.Reset()
		}
		n.guts.Load().pollAfresh()
		if !backoff.Wait(ctx) {
			return
		}
		select {
		case <-n.strayed: // it may be older than the answer
		default:
		}
	}
}

// awaitAnnounced waits for control to repeat this process's relay and an endpoint of
// it. A peer that is sent here sooner loses its handshake, and WireGuard tries again
// only after five seconds. The wait is bounded, since control need not repeat them.
func (n *Node) awaitAnnounced(ctx context.Context, client *local.Client) {
	const tick, limit = 50 * time.Millisecond, 5 * time.Second
	for since := time.Now(); retry.Sleep(ctx, tick, nil); {
		if !n.seen().running() {
			since = time.Now()
		} else if time.Since(since) > limit || n.controlKnowsPaths(ctx, client) {
			n.see(func(s *sight) { s.announced = true })
			return
		}
	}
}

func (n *Node) controlKnowsPaths(ctx context.Context, client *local.Client) bool {
	self := n.guts.Load().self()
	status, err := client.StatusWithoutPeers(ctx)
	if err != nil || status.Self == nil || status.Self.Relay == "" || !self.Valid() || self.HomeDERP() == 0 {
		return false
	}
	return self.Endpoints().ContainsFunc(func(e netip.AddrPort) bool { return slices.Contains(status.Self.Addrs, e.String()) })
}

// AwaitWithdrawn returns once control shows that it no longer sends this node the
// traffic of addrs, nor counts on it as a standby; or when ctx ends.
func (n *Node) AwaitWithdrawn(ctx context.Context, addrs []netip.Addr) error {
	// headscale takes up to a second over the update that withdraws. A poll that overtakes
	// it makes headscale announce the loss before the new holder, and peers drop the route.
	const tick, pollEvery = 10 * time.Millisecond, 120
	g := n.guts.Load()
	isVIP := func(p netip.Prefix) bool { return p.IsSingleIP() && slices.Contains(addrs, p.Addr()) }
	for ticks := 1; g != nil && retry.Sleep(ctx, tick, nil); ticks++ {
		self := g.self()
		offered := self.Valid() && self.Hostinfo().Valid() && self.Hostinfo().RoutableIPs().ContainsFunc(isVIP)
		if !self.Valid() || n.State().Advertised && !offered && !self.AllowedIPs().ContainsFunc(isVIP) {
			return nil
		}
		if ticks%pollEvery == 0 {
			g.pollAfresh()
		}
	}
	return ctx.Err()
}
