package node

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/views"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Control servers differ in what they tell a router of its own subnet routes:
//
//   - Hosted control puts each approved one in its AllowedIPs, and those that it is primary for in PrimaryRoutes.
//   - headscale puts one in both only if the node is primary, and the policy lets the node itself reach it.
//   - headscale 0.29 sends clients to other routers too, with via grants. It gives a node the access rules
//     for a route only if that is approved, where 0.28 gives them for any that is advertised.

// routing is the part of the Grants that is about routes.
type routing struct{ allowed, backup, unapproved []netip.Prefix }

func (r routing) equal(other routing) bool {
	return slices.Equal(r.allowed, other.allowed) && slices.Equal(r.backup, other.backup) && slices.Equal(r.unapproved, other.unapproved)
}

func (r routing) putIn(grants *exposure.Grants) {
	grants.AllowedIPs, grants.Backup, grants.Unapproved = r.allowed, r.backup, r.unapproved
}

func routingIn(grants exposure.Grants) routing {
	return routing{grants.AllowedIPs, grants.Backup, grants.Unapproved}
}

// routing takes the peers that route the same from RoutedToPeers.
func (n *Node) routing(routedToPeers []netip.Prefix) routing {
	inner := n.internals.Load()
	return readRouting(inner.Self(), inner.AccessRules, n.adverts().Routes, routedToPeers)
}

type accessRules = views.Slice[tailcfg.FilterRule]

func readRouting(self tailcfg.NodeView, rules func() accessRules, offered, routedToPeers []netip.Prefix) (r routing) {
	if !self.Valid() {
		return r
	}
	r.allowed = self.AllowedIPs().AsSlice()
	isHeadscale := string(self.StableID()) == strconv.FormatInt(int64(self.ID()), 10)
	if isHeadscale && !self.HasCap(tailcfg.NodeAttrDefaultAutoUpdate) { // which 0.29 gives to every node
		return r
	}
	var named, proven map[netip.Prefix]bool
	if isHeadscale && len(offered) > 0 {
		named, proven = routesInRules(self, rules(), offered)
	}
	for _, route := range offered {
		switch {
		case route.Bits() == 0: // an exit node has no primary
		case views.SliceContains(self.AllowedIPs(), route):
			if !views.SliceContains(self.PrimaryRoutes(), route) {
				r.backup = append(r.backup, route)
			}
		case proven[route]:
			r.allowed = append(r.allowed, route)
			if slices.Contains(routedToPeers, route) {
				r.backup = append(r.backup, route)
			}
		case !named[route]:
			r.unapproved = append(r.unapproved, route)
		}
	}
	return r
}

// routesInRules returns the routes that some rule leads into, and those among them that must be approved,
// because headscale can have had no other reason to send that rule to this node.
func routesInRules(self tailcfg.NodeView, rules accessRules, offered []netip.Prefix) (named, proven map[netip.Prefix]bool) {
	named, proven = map[netip.Prefix]bool{}, map[netip.Prefix]bool{}
	routes := slices.Clone(offered)
	if self.Hostinfo().Valid() { // the rules may date from before a route was withdrawn
		routes = self.Hostinfo().RoutableIPs().AppendTo(routes)
	}
	slices.SortFunc(routes, netip.Prefix.Compare)
	routes = slices.Compact(routes)
	offersExit := slices.ContainsFunc(routes, tsaddr.IsExitRoute)
	routes = slices.DeleteFunc(routes, tsaddr.IsExitRoute)

	seen := map[string]bool{}
	for _, rule := range rules.All() {
		for _, dst := range rule.DstPorts {
			if seen[dst.IP] {
				continue
			}
			seen[dst.IP] = true
			span := parseSpan(dst.IP)
			var within []netip.Prefix
			for _, route := range routes {
				if dst.IP == "*" || span.overlaps(route) {
					named[route], within = true, append(within, route)
				}
			}
			mayBeForExit := offersExit && !span.first.IsPrivate() && !tsaddr.CGNATRange().Contains(span.first)
			if span.first.IsValid() && len(within) == 1 && !mayBeForExit && !span.mayHold(self, within[0]) {
				proven[within[0]] = true
			}
		}
	}
	return named, proven
}

// span is a rule's destination. The zero value overlaps nothing.
type span struct{ first, last netip.Addr }

// parseSpan reads an address, a prefix or FIRST-LAST.
func parseSpan(text string) span {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		last := prefix.Addr().AsSlice()
		for bit := prefix.Bits(); bit < prefix.Addr().BitLen(); bit++ {
			last[bit/8] |= 0x80 >> (bit % 8)
		}
		lastAddr, _ := netip.AddrFromSlice(last) // it has the length of one
		return span{prefix.Masked().Addr(), lastAddr}
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := netip.ParseAddr(from)
	last, lastErr := netip.ParseAddr(to)
	if firstErr != nil || lastErr != nil || first.BitLen() != last.BitLen() {
		return span{}
	}
	return span{first, last}
}

func (s span) overlaps(p netip.Prefix) bool {
	return p.Contains(s.first) || s.first.Compare(p.Addr()) <= 0 && p.Addr().Compare(s.last) <= 0
}

// mayHold reports whether one of the node's own addresses may lie in s. A node whose IPv4
// is turned off is not told of that address, which can then be anywhere outside its route.
func (s span) mayHold(self tailcfg.NodeView, route netip.Prefix) bool {
	knowsIPv4 := self.Addresses().ContainsFunc(func(p netip.Prefix) bool { return p.Addr().Is4() })
	if s.first.Is4() && !knowsIPv4 && (!route.Contains(s.first) || !route.Contains(s.last)) {
		return true
	}
	return self.Addresses().ContainsFunc(s.overlaps)
}
