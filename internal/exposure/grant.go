package exposure

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// vip plans one VIP. It is admitted only as far as the tailnet grants it.
func (c *compiler) vip(asked Site, defined bool) {
	vip, origins := asked.VIP, asked.origins()
	if slices.Contains(c.plan.Addrs, vip.Addr) {
		c.reportAll(origins, NewProblem(Origin{}, InvalidVIP, vip.String()+" is this node's own address", "choose a free address"))
		return
	}
	site := PlannedSite{VIP: vip, FQDN: c.plan.FQDN, Aliases: c.plan.Aliases, Published: c.facts.Shared.Served[vip]}
	owned, known := c.facts.Shared.Owned[vip.Service]
	facts := vipFacts{hosted: true, told: true, servedElsewhere: len(site.Published) > 0}
	route := hostPrefix(vip.Addr)
	if vip.Service == "" {
		site.Addrs = []netip.Addr{vip.Addr}
		facts.granted = slices.Contains(c.facts.Grants.AllowedIPs, route) && !c.facts.Withdrawn
		facts.servedElsewhere = facts.servedElsewhere || slices.Contains(c.facts.RoutedToPeers, route)
		if facts.servedElsewhere && slices.Contains(c.facts.Grants.Unapproved, route) && !c.facts.Withdrawn {
			facts.servedElsewhere, c.plan.CannotTakeOver = false, true // it is no standby
		}
	} else {
		site.FQDN, site.Aliases = c.serviceNames(asked)
		facts.hosted = owned || !defined || c.facts.Shared.Owned == nil
		if facts.hosted {
			site.Addrs = c.facts.Grants.Services[vip.Service]
		}
		facts.granted, facts.told = len(site.Addrs) > 0, slices.Contains(c.facts.Told, vip.Service)
	}
	site.State = facts.state() // as far as certificates need it
	c.fill(&site, asked)
	facts.wanted = c.wantsTraffic(&site)
	site.State = facts.state()
	if site.State == VIPTaking && slices.Contains(c.facts.Grants.Backup, route) {
		site.State = VIPBackup
	}
	if site.State == VIPTaking {
		site.Published = site.Addrs
	}
	c.recordSite(&site, asked)
	for _, addr := range site.Addrs {
		c.plan.byAddr[addr] = len(c.plan.VIPs)
	}
	c.plan.VIPs = append(c.plan.VIPs, site)

	switch {
	case site.State.Granted() || len(c.plan.Addrs) == 0 || c.facts.Withdrawn:
	case vip.Service == "" && site.State.Standby(): // headscale grants a route to one node at a time
	case vip.Service != "" && !site.State.Hosted() && known:
		c.reportAll(origins, NewProblem(Origin{}, ServiceNotOwned, fmt.Sprintf("%s exists, and either no proxy group made it or its first owner gives it other tags", vip),
			"ask for the same tags, give the object another name, or delete that Service"))
	case vip.Service != "" && !site.State.Hosted():
		c.reportAll(origins, NewProblem(Origin{}, ServicePending, fmt.Sprintf("%s has not been created yet", vip), "wait").AsWarning())
	default:
		c.reportAll(origins, notGranted(&site))
	}
}

// wantsTraffic decides whether the node asks for a VIP's traffic.
func (c *compiler) wantsTraffic(site *PlannedSite) bool {
	switch {
	case c.facts.Withdrawn:
		return false
	case site.VIP.Service == "":
		// A route must outlast a backend's absence, since withdrawing it cuts open flows.
		return site.hasVirtualHost || len(site.Streams)+len(site.Listeners) > 0
	case !site.State.Hosted() || c.facts.HandingOver:
		return false
	}
	// The certificate needs an approval, which the admin console may offer only for an active
	// host. No client is sent to a host that is not approved. Before login, that is not known.
	awaitsApproval := len(c.plan.Addrs) > 0 && !site.State.Granted()
	return site.Serves() || awaitsApproval && site.lacksCertificate()
}

func notGranted(site *PlannedSite) Problem {
	p := NewProblem(Origin{}, ServiceNotApproved, fmt.Sprintf("the tailnet has not made this node a host of %s", site.VIP),
		"define the Service, tag the node, and approve it as a host in the admin console or with autoApprovers")
	if addr := site.VIP.Addr; addr.IsValid() {
		p = NewProblem(Origin{}, VIPNotApproved, fmt.Sprintf("the tailnet has not granted %s to this node", hostPrefix(addr)),
			"approve exactly that route for every replica, in the admin console or with autoApprovers; on headscale, the policy must "+
				"also let the node itself reach it, and a standby that neither sees the primary nor shares its --lease may report the same")
	}
	if len(site.Published) > 0 {
		p.Message, p.Warning = p.Message+", and another replica serves it", true
	}
	return p
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// serviceNames also takes the first tailnet name that part asks for as an alias, as
// the node does when it is given another name than its manifests'. If an object names the
// Service itself, no other may take its place.
func (c *compiler) serviceNames(part Site) (fqdn string, aliases []string) {
	name := part.VIP.Service
	fqdn, aliases = name.Label(), []string{name.Label()}
	if _, domain, ok := strings.Cut(c.facts.Grants.FQDN, "."); ok {
		fqdn += "." + domain
	}
	namesService := func(h NamedHost) bool {
		label, ok := TailnetLabel(h.Host)
		return ok && label == name.Label()
	}
	if len(part.Certificates) > 0 && !slices.ContainsFunc(part.Hosts, namesService) {
		if label, ok := TailnetLabel(part.Certificates[0].Host); ok && label != name.Label() {
			aliases = append(aliases, label)
		}
	}
	return fqdn, aliases
}

// origins returns the objects that the Site's parts come from. Flags count as one, and a Gateway speaks for its routes.
func (s Site) origins() (origins []Origin) {
	if i := slices.IndexFunc(s.Listeners, func(l Listener) bool { return l.VirtualHost != nil }); i >= 0 {
		origins = append(origins, s.Listeners[i].origin().Whole())
		s.Listeners = slices.DeleteFunc(slices.Clone(s.Listeners), func(l Listener) bool { return l.VirtualHost != nil })
	}
	seen := map[Origin]bool{}
	for origin := range s.reaches {
		if object := origin.At(""); !seen[object] {
			seen[object] = true
			origins = append(origins, object)
		}
	}
	return origins
}

func (c *compiler) reportAll(origins []Origin, p Problem) {
	for _, p.Origin = range origins {
		c.report(p)
	}
}
