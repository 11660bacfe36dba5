package manifest

import (
	"fmt"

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

// isRestricted reports whether the Ingress's rules leave guards.
func (in *ingress) isRestricted() bool { return in.policy != nil || in.refused }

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
	if last := len(c.spec.Objects) - 1; last < 0 || c.spec.Objects[last].Origin != c.object.origin("") {
		c.spec.Objects = append(c.spec.Objects, exposure.Object{Origin: c.object.origin(""), Address: exposure.Address{VIPs: vips}})
	}
	site := &c.spec.Objects[len(c.spec.Objects)-1].Site
	site.Guards = append(site.Guards, guard)
}

// closeAll closes the places of a restricted Ingress that has too many rules to be served.
func (in *ingress) closeAll(ing *networkingv1.Ingress) {
	for i, rule := range ing.Spec.Rules {
		host, _ := exposure.ParseRuleHost(rule.Host) // one that cannot be read may be any
		in.closePaths(fmt.Sprintf("spec.rules[%d]", i), host, rule)
	}
}

// keepUnattached leaves the guards of a route that names a listener which its Gateway lacks, or a host that
// cannot be read. A route that the Gateway does not allow leaves none, so it cannot close others' places.
func (a *attachment) keepUnattached() {
	for _, l := range a.gateway.listeners {
		if a.at.lost || l.served.VirtualHost == nil || !a.gateway.allows(l, a.route.object) {
			continue
		}
		hosts := a.hostsOn(l)
		if len(a.hosts) == 0 {
			hosts = []string{l.served.VirtualHost.Host}
		}
		var unserved exposure.Listener
		for _, host := range hosts {
			for _, r := range a.rules {
				r.Host = host
				unserved.Rules = append(unserved.Rules, r)
			}
		}
		a.keepGuards(unserved.Guards())
	}
}
