package appliance

import (
	"maps"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// noteSites keeps the name and the addresses of each Site. One that is between two pods keeps its last.
func (f *fleet) noteSites(next *fleetState) {
	last, sites := *f.sites.Load(), map[exposure.SiteID]exposure.SiteAddress{}
	for n := range f.assigned.Running {
		id := exposure.SiteID{Node: n.ID}
		if state := next.nodes[n.ID]; state != nil && len(state.Plan.Addrs) > 0 {
			for _, site := range state.Plan.Sites() {
				sites[exposure.SiteID{Node: n.ID, VIP: site.VIP}] = exposure.SiteAddress{FQDN: site.FQDN, Addrs: site.Addrs}
			}
		} else if standing := f.part.view.Apps[n.ID].Standing; standing.FQDN != "" {
			sites[id] = exposure.SiteAddress{FQDN: standing.FQDN, Addrs: standing.Addrs}
		} else if address, wasKnown := last[id]; wasKnown {
			sites[id] = address
		}
	}
	isSame := func(a, b exposure.SiteAddress) bool { return a.FQDN == b.FQDN && slices.Equal(a.Addrs, b.Addrs) }
	if maps.EqualFunc(last, sites, isSame) {
		return
	}
	f.sites.Store(&sites)
	for n := range f.assigned.Running {
		if j := f.jobs[n.ID]; j != nil && len(n.Logins) > 0 {
			j.refresh()
		}
	}
}

// sitesOf returns only those that a node's Plan depends on.
func (s *shared) sitesOf(logins []exposure.NamedLogin) map[exposure.SiteID]exposure.SiteAddress {
	if len(logins) == 0 {
		return nil
	}
	all, sites := *s.sites.Load(), map[exposure.SiteID]exposure.SiteAddress{}
	for _, login := range logins {
		sites[login.Site] = all[login.Site]
	}
	return sites
}
