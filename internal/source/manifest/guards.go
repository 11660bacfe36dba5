package manifest

import (
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// A rule that is served leaves its guard in Compile. This file keeps the guards of those
// that a mistake has left on no port, since another object may still lead to their backend.

// keepGuards holds at the address of the object in hand, even if nothing of that object is served.
func (t *translator) keepGuards(guards []exposure.Guard) {
	t.at.Site.Guards = append(t.at.Site.Guards, guards...)
}

// isRestricted reports whether the Ingress keeps anyone out.
func (in *ingress) isRestricted() bool { return in.policy.Restricts() || in.refused }

// closePaths closes, on a host or on any, the paths of a restricted rule that is not served.
func (in *ingress) closePaths(field, host string, rule networkingv1.IngressRule) {
	if !in.isRestricted() || in.at.lost {
		return
	}
	var guards []exposure.Guard
	for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
		guards = append(guards, closedPath(in.object.origin(field), host, path.Path))
	}
	in.keepGuards(guards)
}

// closedPath admits nobody to all that an Ingress's path may have been meant for.
func closedPath(origin exposure.Origin, host, written string) exposure.Guard {
	match := exposure.Match{Kind: exposure.Prefix, Path: literalPrefix(written)}
	match.First = match.Path != written
	return exposure.Guard{Origin: origin, Host: host, Match: match, OpenEnded: true}
}

// closePlace closes the path of a canary that has no Ingress to join, at the address that it would have had as one.
func (c *canary) closePlace() {
	if groupOf(c.object) != "" || c.isMember(c.object) {
		return // no other object would share that address
	}
	var vips []exposure.VIP
	if text, onVIP := c.lookup(annotationVIP); onVIP {
		var err error
		vips, err = exposure.ParseVIPs(text)
		if err != nil || len(vips) > maxVIPs {
			return
		}
	}
	guard := closedPath(c.object.origin(c.field), c.key.host, c.key.path)
	if c.field == defaultBackendField {
		guard.Match = exposure.Match{Kind: exposure.Default}
	}
	rights := c.rightsOf(c.object.Namespace)
	isForbidden := func(vip exposure.VIP) bool { return !slices.Contains(c.VIPs, vip) && rights.VIP(vip) != nil }
	place := &draft{Object: exposure.Object{Origin: c.object.origin(""), Address: exposure.Address{VIPs: vips}}, source: c.object}
	if !rights.isKnown || rights.host(guard.Host, false) != nil || slices.ContainsFunc(vips, isForbidden) {
		c.closeGuards(place, []exposure.Guard{guard})
		return
	}
	if last := len(c.drafts) - 1; last < 0 || c.drafts[last].source != c.object {
		c.drafts = append(c.drafts, place)
	}
	site := &c.drafts[len(c.drafts)-1].Site
	site.Guards = append(site.Guards, guard)
}

// keepUnattached leaves the guards of a route that names a listener which its Gateway lacks, or a host that
// cannot be read. A route that the Gateway does not allow leaves none, so it cannot close others' places.
func (a *attachment) keepUnattached() {
	guards := exposure.Listener{Rules: a.rules}.Guards()
	if a.at.lost || len(guards) == 0 {
		return
	}
	var hosts []string
	for _, l := range a.gateway.listeners {
		if l.served.VirtualHost == nil || !a.gateway.allows(l, a.route.object) {
			continue
		}
		if len(a.hosts) == 0 {
			hosts = append(hosts, l.served.VirtualHost.Host)
		} else {
			hosts = append(hosts, a.hostsOn(l)...)
		}
	}
	a.guardHosts(hosts, guards)
}

// guardLostPlaces leaves guards with no holes where the route has lost to one of the other kind.
// The winner is of the same namespace, so it would otherwise count as a hole.
func (a *attachment) guardLostPlaces() {
	if a.at.lost || len(a.lostTo) == 0 {
		return
	}
	isGateways := func(g exposure.Guard) bool { return g.Policy != nil && g.Policy == a.gateway.policy } // the winner has that too
	guards := slices.DeleteFunc(exposure.Listener{Rules: a.rules}.Guards(), isGateways)
	for i := range guards {
		guards[i].Match.First = true
	}
	var hosts []string
	for _, l := range a.lostTo {
		hosts = append(hosts, a.hostsOn(l)...)
	}
	a.guardHosts(hosts, guards)
}

// guardHosts repeats the guards for each of the hosts that the route may have.
func (a *attachment) guardHosts(hosts []string, guards []exposure.Guard) {
	hosts = slices.Compact(slices.Sorted(slices.Values(hosts)))
	if len(hosts) > max(len(a.hosts), 1) && len(hosts)*len(guards) > maxClosedPaths { // its weight has counted fewer hosts
		guards = []exposure.Guard{closedWhole(exposure.Guard{Origin: guards[0].Origin, ManyLabels: true}, "/")}
	}
	for _, host := range hosts {
		if a.judgeHost(host) != nil {
			continue
		}
		for _, g := range guards {
			g.Host = host
			a.at.Site.Guards = append(a.at.Site.Guards, g)
		}
	}
}
