package node

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/views"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// awaitAnnounced waits until control knows this process's relay and an endpoint of it. A peer
// that is sent here sooner loses its handshake, and WireGuard tries again only after five seconds.
func (n *Node) awaitAnnounced(ctx context.Context) {
	const tick, limit = 50 * time.Millisecond, 5 * time.Second
	if !woken(ctx, n.hasRun) {
		return
	}
	runningSince, pathsSince := time.Now(), time.Now()
	for retry.Sleep(ctx, tick, nil) {
		if !n.latest().running() {
			runningSince, pathsSince = time.Now(), time.Now()
			continue
		}
		endpoints := n.internals.Load().Endpoints()
		if len(endpoints) == 0 {
			pathsSince = time.Now()
		}
		known := controlKnowsPaths(n.internals.Load().Self(), endpoints, time.Since(pathsSince))
		if known || time.Since(runningSince) > limit {
			n.changeSeen(func(s *observed) { s.announced = true })
			return
		}
	}
}

// controlKnowsPaths judges by how control describes the node, which has had endpoints for age.
// Hosted control never repeats a node's own relay, and need not repeat its endpoints. So where
// the relay is not repeated, the time that an update takes is enough.
func controlKnowsPaths(self tailcfg.NodeView, endpoints []netip.AddrPort, age time.Duration) bool {
	if !self.Valid() {
		return false
	}
	repeated := self.Endpoints().ContainsFunc(func(e netip.AddrPort) bool { return slices.Contains(endpoints, e) })
	return repeated || self.HomeDERP() == 0 && age > updateTakes
}

// RoutedToPeers returns the subnet routes that the node offers, and that control sends
// to a peer which is online. The access rules may hide such a peer.
func (n *Node) RoutedToPeers() []netip.Prefix {
	if !n.latest().running() {
		return nil
	}
	return n.peerRoutes()
}

func (n *Node) peerRoutes() []netip.Prefix {
	inner, want := n.internals.Load(), n.adverts()
	if inner == nil || want == nil {
		return nil
	}
	offered := map[netip.Prefix]bool{}
	for _, route := range want.Routes {
		if route.Bits() > 0 {
			offered[route] = true
		}
	}
	if len(offered) == 0 {
		return nil
	}
	var routes []netip.Prefix
	for _, peer := range inner.OnlinePeers() {
		for _, route := range peer.AllowedIPs().All() {
			// A peer whose own address it is does not route it: that VIP is a mistake.
			if offered[route] && !views.SliceContains(peer.Addresses(), route) {
				routes = append(routes, route)
			}
		}
	}
	slices.SortFunc(routes, netip.Prefix.Compare)
	return slices.Compact(routes)
}

// followPrimaries notices a change of RoutedToPeers, and of what the access rules say of
// routes. To be told of those, the node would have to hear of every change of every peer.
func (n *Node) followPrimaries(ctx context.Context) {
	var last []netip.Prefix
	for retry.Sleep(ctx, untilTick(time.Second), nil) {
		before := routingIn(n.latest().grants)
		elsewhere := n.RoutedToPeers()
		if now := n.routing(elsewhere); !now.equal(before) {
			n.changeSeen(func(s *observed) {
				if routingIn(s.grants).equal(before) { // or else the watch has seen something newer
					now.putIn(&s.grants)
				}
			})
		} else if !slices.Equal(elsewhere, last) {
			n.hooks.Changed()
		}
		last = elsewhere
	}
}

// AwaitWithdrawn returns once control shows that it no longer sends this node the
// traffic of addrs, nor counts on it as a standby; or when ctx ends.
func (n *Node) AwaitWithdrawn(ctx context.Context, addrs []netip.Addr) error {
	// headscale takes up to a second over the update that withdraws. A poll that overtakes
	// it makes headscale announce the loss before the new holder, and peers drop the route.
	const tick, pollEvery = 10 * time.Millisecond, 120
	inner := n.internals.Load()
	isVIP := func(p netip.Prefix) bool { return p.IsSingleIP() && slices.Contains(addrs, p.Addr()) }
	for ticks := 1; inner != nil && retry.Sleep(ctx, tick, nil); ticks++ {
		self := inner.Self()
		offered := self.Valid() && self.Hostinfo().Valid() && self.Hostinfo().RoutableIPs().ContainsFunc(isVIP)
		if !self.Valid() || n.State().Advertised && !offered && !self.AllowedIPs().ContainsFunc(isVIP) {
			return nil
		}
		if ticks%pollEvery == 0 {
			n.pollAfresh()
		}
	}
	return ctx.Err()
}
