package tailnet

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"tailscale.com/types/key"
)

// PreferRouter makes the node with the given hostname primary for each of its approved
// routes, whenever it is online. Otherwise a route stays where it is while it can.
func (t *Tailnet) PreferRouter(hostname string) {
	t.change(func() { t.preferredRouter = hostname })
}

// electRouters gives each subnet route one primary. It needs t.mu.
func (t *Tailnet) electRouters() {
	candidates := map[netip.Prefix][]*member{}
	byKey := func(a, b *member) int { return a.key.Compare(b.key) }
	for _, m := range slices.SortedFunc(maps.Values(t.members), byKey) {
		for _, route := range m.approved {
			candidates[route] = append(candidates[route], m)
		}
	}
	last := t.primaries
	t.primaries = map[netip.Prefix]*member{}
	for route, routers := range candidates {
		var present *member
		if slices.Contains(routers, last[route]) {
			present = last[route]
		}
		online := slices.DeleteFunc(slices.Clone(routers), func(m *member) bool { return !m.online() })
		t.primaries[route] = cmp.Or(elect(online, present, t.preferredRouter), present, routers[0])
	}
	for route, m := range last {
		if slices.Contains(m.lingering(), route) {
			t.primaries[route] = m
		}
	}
}

// routesOf splits a node's routes into those that clients send to it, and those that only it is told of.
func (t *Tailnet) routesOf(m *member) (primary, standby []netip.Prefix) {
	for _, route := range slices.Concat(m.approved, m.lingering()) {
		if route.Bits() == 0 || t.primaries[route] == m {
			primary = append(primary, route)
		} else {
			standby = append(standby, route)
		}
	}
	return primary, standby
}

// standbyRoutes returns the approved routes for which a node is not primary.
func (t *Tailnet) standbyRoutes(node key.NodePublic) []netip.Prefix {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.member(node).standby
}
