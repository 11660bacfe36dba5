package manifest

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// An object that is not allowed, or is too large, leaves nothing of its own: that could close another team's app. But a wider rule
// of its namespace may lead to the backend that it protects. So its protected paths are closed in the objects that have such rules.

const (
	// maxClosedPaths are closed one by one on a host. Past that, all under their common prefix is.
	maxClosedPaths = 32
	// maxClosedGuards are added for one namespace. Past that, each host that is concerned is closed whole.
	maxClosedGuards = 2000
	// anyNode is the address under which a guard with a host holds on every object's node.
	anyNode = "nodes"
)

type closedKey struct{ namespace, address string }

// closedPaths holds guards that admit nobody, by their plainHost.
type closedPaths map[closedKey]map[string][]exposure.Guard

// plainHost is the same for all spellings of a name on the tailnet.
func plainHost(host string) string {
	if label, isTailnet := exposure.TailnetLabel(host); isTailnet {
		return label
	} else if host == exposure.NodeHost {
		return ""
	}
	return host
}

// addressesOf returns texts of which two objects have one in common if they may be served at one address.
func (t *translator) addressesOf(o exposure.Object) (addresses []string) {
	if o.Address.Service != nil {
		return []string{string(o.Address.Service.Name)}
	}
	if t.GivesNode(o) {
		return []string{anyNode, "node " + cmp.Or(o.Name.Label, o.Name.Default, o.Origin.Object)}
	}
	vips := o.Address.VIPs
	if len(vips) == 0 && o.Address.Exclusive && t.VIPPool.IsValid() {
		return []string{o.Origin.Object}
	} else if len(vips) == 0 {
		vips = t.VIPs
	}
	if len(vips) == 0 {
		return []string{"home"}
	}
	return texts(vips)
}

// closeSite keeps the guards of an object that is refused. Tags protect every path of it.
func (t *translator) closeSite(d *draft) {
	tagged := map[string]bool{}
	for _, asked := range d.Tags {
		tagged[asked.Origin.Object] = true
	}
	guards := slices.Clone(d.Site.Guards)
	for _, l := range d.Site.Listeners {
		for _, r := range l.Rules {
			if g, protects := r.Guard(); protects || tagged[r.Origin.Object] || tagged[d.Origin.Object] {
				guards = append(guards, g)
			}
		}
	}
	t.closeGuards(d, guards)
}

// closeGuards takes guards that would have held at the addresses of d.
func (t *translator) closeGuards(d *draft, guards []exposure.Guard) {
	for _, address := range t.addressesOf(d.Object) {
		for _, g := range guards {
			g.Policy, g.When = nil, nil
			key, host := closedKey{g.Origin.Namespace(), address}, plainHost(g.Host)
			if address == anyNode && host == "" {
				continue
			}
			if t.closed[key] == nil {
				t.closed[key] = map[string][]exposure.Guard{}
			}
			t.closed[key][host] = withGuard(t.closed[key][host], g)
		}
	}
}

func withGuard(guards []exposure.Guard, g exposure.Guard) []exposure.Guard {
	isSame := func(other exposure.Guard) bool {
		return other.Match == g.Match && other.OpenEnded == g.OpenEnded && other.Host == g.Host && other.ManyLabels == g.ManyLabels
	}
	if slices.ContainsFunc(guards, isSame) {
		return guards
	}
	guards = append(guards, g)
	if len(guards) <= maxClosedPaths {
		return guards
	}
	var paths []string
	for _, other := range guards {
		if other.Match.Kind == exposure.Pattern || other.Match.Kind == exposure.Default {
			other.Match.Path = "/"
		}
		paths = append(paths, other.Match.Path)
		g.ManyLabels = g.ManyLabels || other.ManyLabels
	}
	return []exposure.Guard{closedWhole(g, commonPrefix(paths))}
}

// closedWhole returns g for all under a prefix, with no holes.
func closedWhole(g exposure.Guard, prefix string) exposure.Guard {
	g.Match, g.OpenEnded = exposure.Match{Kind: exposure.Prefix, Path: prefix, First: true}, true
	return g
}

func commonPrefix(paths []string) string {
	prefix := path.Clean("/" + paths[0])
	for _, other := range paths {
		for prefix != "/" && !exposure.UnderPrefix(other, prefix) {
			prefix = path.Dir(prefix)
		}
	}
	return prefix
}

// keepClosed adds the guards to the objects that are served. Each is cut down to a host that its namespace serves there.
func (t *translator) keepClosed() {
	if len(t.closed) == 0 {
		return
	}
	type served struct{ namespace, host string }
	added := map[string]int{}
	for _, d := range t.drafts {
		addresses, seen := t.addressesOf(d.Object), map[served]bool{}
		for _, l := range d.Site.Listeners {
			for i := range l.Rules {
				r := &l.Rules[i]
				key := served{r.Origin.Namespace(), r.Host}
				if seen[key] {
					continue
				}
				seen[key] = true
				for _, address := range addresses {
					guards := t.closedOver(r, address, added[key.namespace] > maxClosedGuards)
					added[key.namespace] += len(guards)
					d.Site.Guards = append(d.Site.Guards, guards...)
				}
			}
		}
	}
}

// closedOver returns the guards for the requests that r's host takes. With whole, one guard stands for them all.
func (t *translator) closedOver(r *exposure.Rule, address string, whole bool) (guards []exposure.Guard) {
	namespace, host := r.Origin.Namespace(), plainHost(r.Host)
	byHost := t.closed[closedKey{namespace, address}]
	if len(byHost) == 0 || address == anyNode && host == "" {
		return nil
	}
	wider := []string{host}
	for domain := exposure.DomainOf(strings.TrimPrefix(host, "*")); domain != ""; domain = exposure.DomainOf(domain) {
		wider = append(wider, "*"+domain)
	}
	if host != "" {
		wider = append(wider, "")
	}
	for _, key := range wider {
		for _, g := range byHost[key] {
			g.Host, g.ManyLabels = r.Host, r.ManyLabels
			guards = append(guards, g)
		}
	}
	if host == "" || host[0] == '*' {
		guards = append(guards, t.closedUnder(r, byHost)...)
	}
	if whole && len(guards) > 0 {
		guards[0].Host, guards[0].ManyLabels = r.Host, r.ManyLabels
		return []exposure.Guard{closedWhole(guards[0], "/")}
	}
	return guards
}

// closedUnder returns the guards on the hosts that the wildcard of r takes, and that its namespace may have.
func (t *translator) closedUnder(r *exposure.Rule, byHost map[string][]exposure.Guard) (guards []exposure.Guard) {
	host, rights := plainHost(r.Host), t.rightsOf(r.Origin.Namespace())
	for _, key := range slices.Sorted(maps.Keys(byHost)) {
		if first := byHost[key][0]; key != host && key != "" && exposure.Covers(host, first.Host) && rights.Host(first.Host) == nil {
			guards = append(guards, byHost[key]...)
		}
	}
	return guards
}
