package exposure

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// A Gateway's author says which namespaces may attach routes, and those share the listener's own wildcard.
// Any other host on which a route is served belongs to one namespace, and so does a TCP or UDP port.

// routeAsset returns what a rule or a stream for a host needs on a Gateway's listener, if anything.
func (o Object) routeAsset(l Listener, host string) (_ Asset, isNeeded bool) {
	if l.Kind == KindTCP || l.Kind == KindUDP {
		return Asset{Kind: assetPort, Gateway: o.Origin.Object, Name: fmt.Sprint(l.Kind, "/", l.Port)}, true
	}
	return Asset{Kind: assetHost, Gateway: o.Origin.Object, Name: shortened(host)}, !l.isCommon(host)
}

// isCommon reports whether all routes of a Gateway's listener share the host.
func (l Listener) isCommon(host string) bool {
	return l.Kind != KindTLS && host == l.VirtualHost.Host && (host == "" || host[0] == '*')
}

// claimant returns who must hold a host for a route to be served there.
func (l Listener) claimant(route Origin, host string) Origin {
	if l.Kind == KindTLS || host == "" || host != l.VirtualHost.Host {
		return route
	}
	return cmp.Or(l.VirtualHost.Claimant, route)
}

// isOwnRedirect reports whether a rule of the Gateway's namespace only redirects the listener's hostname.
// That is the usual route for port 80, and must not keep the host from the app that it is meant for.
func (o *placed) isOwnRedirect(l *Listener, r *Rule) bool {
	_, redirects := r.Action.(Relocate)
	return redirects && r.Host == l.VirtualHost.Host && !o.isOthers(r.Origin)
}

// gatewayListeners yields those of a Gateway that is in a cluster. Files have one author.
func (o *placed) gatewayListeners(yield func(*Listener) bool) {
	for i := range o.Site.Listeners {
		if l := &o.Site.Listeners[i]; l.VirtualHost != nil && !o.isAdmins() && !yield(l) {
			return
		}
	}
}

// route returns one of a Gateway's, as far as its bids need.
func (o *placed) route(origin Origin) Object {
	return Object{Origin: origin, SharesWith: o.RoutesShareWith[origin.Object], Rights: o.Rights}
}

func (a *assignment) routeBids() (bids []bid) {
	made, serves := map[seat]bool{}, map[string]bool{}
	for _, o := range a.objects {
		ask := func(l *Listener, route Origin, host string) {
			asset, isNeeded := o.routeAsset(*l, host)
			if isNeeded && !made[seat{asset, route.Object}] {
				made[seat{asset, route.Object}] = true
				bids = append(bids, o.route(route).bid(asset))
			}
		}
		for l := range o.gatewayListeners {
			for i := range l.Rules {
				r := &l.Rules[i]
				if !o.isOwnRedirect(l, r) {
					ask(l, l.claimant(r.Origin, r.Host), r.Host)
				}
				serves[r.Origin.Object] = serves[r.Origin.Object] || !r.Denies()
			}
			for _, s := range l.Streams {
				ask(l, s.Origin, s.Host)
				serves[s.Origin.Object] = true
			}
		}
	}
	for route, isServed := range serves {
		a.ledger.isBroken[route] = !isServed
	}
	return bids
}

// divideGateways takes from each Gateway the parts of routes that have lost their bids.
func (a *assignment) divideGateways() {
	for _, o := range a.objects {
		if !o.isAdmins() && o.hasRoutesOfOthers() {
			a.divideGateway(o)
		}
	}
}

func (o *placed) isOthers(origin Origin) bool { return origin.Namespace() != o.Origin.Namespace() }

func (o *placed) hasRoutesOfOthers() bool {
	for l := range o.gatewayListeners {
		if slices.ContainsFunc(l.Rules, func(r Rule) bool { return o.isOthers(r.Origin) }) ||
			slices.ContainsFunc(l.Streams, func(s Stream) bool { return o.isOthers(s.Origin) }) {
			return true
		}
	}
	return slices.ContainsFunc(o.Site.Guards, func(g Guard) bool { return o.isOthers(g.Origin) })
}

func (a *assignment) divideGateway(o *placed) {
	losses, isServed := map[string]Problem{}, map[string]bool{}
	loses := func(l *Listener, route Origin, host string) bool {
		asset, _ := o.routeAsset(*l, host)
		rival, lost := a.ledger.lostTo(Object{Origin: l.claimant(route, host)}, asset)
		if lost && (o.isOthers(route) || l.Streams != nil) { // the Gateway's own namespace may add paths anywhere
			losses[route.Object] = lossOf(route.Whole(), asset, rival)
			return true
		}
		isServed[route.Object] = true
		return false
	}
	o.Site.Listeners, o.Site.Guards = slices.Clone(o.Site.Listeners), slices.Clone(o.Site.Guards)
	for i, g := range o.Site.Guards { // these are of routes that no listener has taken
		o.Site.Guards[i].OnlyOwnNamespace = o.isOthers(g.Origin)
	}
	for l := range o.gatewayListeners {
		rules := l.Rules
		l.Rules = make([]Rule, 0, len(rules))
		for _, r := range rules {
			r.SparesOtherHosts = o.isOthers(r.Origin)
			if !loses(l, r.Origin, r.Host) {
				l.Rules = append(l.Rules, r)
			} else if g, leavesOne := r.Guard(); leavesOne {
				g.OnlyOwnNamespace = true
				o.Site.Guards = append(o.Site.Guards, g)
			}
		}
		l.Streams = slices.DeleteFunc(slices.Clone(l.Streams), func(s Stream) bool { return loses(l, s.Origin, s.Host) })
	}
	for _, route := range slices.Sorted(maps.Keys(losses)) {
		loss := losses[route]
		if isServed[route] {
			loss.Reason = RuleConflict
		}
		o.report(loss)
	}
}
