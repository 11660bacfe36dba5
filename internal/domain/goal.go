package domain

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Goal is the records that there should be. The zero value changes none.
type Goal struct {
	// Hosts has the objects that serve each name, in order of precedence.
	Hosts map[string][]Host
	// IsCertain is set if a name that is not among the Hosts has really gone, unless its object is among the Kept.
	IsCertain bool
	Kept      map[string]bool
}

// Host is where one object serves a name.
type Host struct {
	// Object is empty for the flags.
	Object string
	// Addrs are sorted. While there are none, the name's records stay as they are.
	Addrs []netip.Addr
}

// GoalOf returns the hosts under domain that a Fleet serves. homeName, if set, is the label of what the flags serve.
func GoalOf(domain string, fleet *exposure.Fleet, sites map[exposure.SiteID]exposure.SiteAddress, homeName string) Goal {
	goal := Goal{Hosts: map[string][]Host{}, IsCertain: fleet.Shared.Doubt() == "", Kept: keptObjects(fleet)}
	for n := range fleet.Running {
		for _, site := range n.Sites {
			addrs := sites[exposure.SiteID{Node: n.ID, VIP: site.VIP}].Addrs
			for _, named := range servedHosts(site) {
				host := named.Host
				if named.Origin.Object == "" && homeName != "" && !strings.Contains(host, ".") {
					host = homeName + "." + domain
				}
				if !strings.HasPrefix(host, "*") && (host == domain || strings.HasSuffix(host, "."+domain)) {
					goal.add(host, named.Origin.Object, addrs)
				}
			}
		}
	}
	return goal
}

func (g Goal) add(name, object string, addrs []netip.Addr) {
	i := slices.IndexFunc(g.Hosts[name], func(h Host) bool { return h.Object == object })
	if i < 0 {
		i = len(g.Hosts[name])
		g.Hosts[name] = append(g.Hosts[name], Host{Object: object})
	}
	host := &g.Hosts[name][i]
	host.Addrs = append(host.Addrs, addrs...)
	slices.SortFunc(host.Addrs, netip.Addr.Compare)
	host.Addrs = slices.Compact(host.Addrs)
}

// servedHosts leaves out the objects that only deny, as those do that are refused.
func servedHosts(site exposure.Site) (hosts []exposure.NamedHost) {
	serves := map[string]bool{}
	for _, l := range site.Listeners {
		for i := range l.Rules {
			if r := &l.Rules[i]; !r.Denies() {
				hosts = append(hosts, exposure.NamedHost{Origin: r.Origin, Host: r.Host})
				serves[r.Origin.Object] = true
			}
		}
		for _, s := range l.Streams {
			hosts = append(hosts, exposure.NamedHost{Origin: s.Origin, Host: s.Host})
			serves[s.Origin.Object] = true
		}
	}
	for _, named := range site.Hosts {
		if serves[named.Origin.Object] {
			hosts = append(hosts, named)
		}
	}
	return hosts
}

// keptObjects returns those that are still there, and may lack a host only for now.
func keptObjects(fleet *exposure.Fleet) map[string]bool {
	kept := map[string]bool{}
	maps.Copy(kept, fleet.Shared.Inventory.Stalled)
	for object := range fleet.Shared.Inventory.Held {
		kept[object] = true
	}
	keepFaulty := func(problems []exposure.Problem) {
		for _, p := range problems {
			if p.Object != "" && !p.Warning {
				kept[p.Object] = true
			}
		}
	}
	keepFaulty(fleet.Shared.Problems)
	for _, n := range fleet.Nodes {
		keepFaulty(n.Problems)
		if !n.Refused {
			continue
		}
		for _, object := range n.AllObjects() {
			kept[object] = true
		}
	}
	return kept
}
