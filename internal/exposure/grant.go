package exposure

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// vip plans one VIP. It is admitted only as far as the tailnet grants it.
func (c *compiler) vip(vip VIP, part *Spec, defined bool) {
	origins := part.origins()
	if slices.Contains(c.plan.Addrs, vip.Addr) {
		c.reportAll(origins, NewProblem(Origin{}, InvalidVIP, vip.String()+" is this node's own address", "choose a free address"))
		return
	}
	site := Site{VIP: vip, FQDN: c.plan.FQDN, Aliases: c.plan.Aliases}
	owned, known := c.facts.Shared.Owned[vip.Service]
	if vip.Service == "" {
		site.Addrs = []netip.Addr{vip.Addr}
		site.Granted = slices.Contains(c.facts.Grants.AllowedIPs, hostPrefix(vip.Addr)) && !c.facts.Withdrawn
	} else {
		site.FQDN, site.Aliases = c.serviceNames(vip.Service, part)
		if site.Hosted = owned || !defined || c.facts.Shared.Owned == nil; site.Hosted {
			site.Addrs = c.facts.Grants.Services[vip.Service]
		}
		site.Granted = len(site.Addrs) > 0
	}
	c.fill(&site, part)
	site.Advertised = c.advertises(&site)
	site.Taking = site.Active() && (vip.Service == "" || slices.Contains(c.facts.Told, vip.Service))
	if site.Published = c.facts.Shared.Served[vip]; site.Taking {
		site.Published = site.Addrs
	}
	site.Standby = !site.Granted && (len(site.Published) > 0 || slices.Contains(c.facts.RoutedToPeers, vip.Addr))
	for _, addr := range site.Addrs {
		c.plan.byAddr[addr] = len(c.plan.VIPs)
	}
	c.plan.VIPs = append(c.plan.VIPs, site)

	switch {
	case site.Granted || len(c.plan.Addrs) == 0 || c.facts.Withdrawn:
	case vip.Service == "" && site.Standby: // control grants a route to one node at a time
	case vip.Service != "" && !site.Hosted && known:
		c.reportAll(origins, NewProblem(Origin{}, ServiceNotOwned, fmt.Sprintf("%s exists, and either no proxy group made it or its first owner gives it other tags", vip),
			"ask for the same tags, give the object another name, or delete that Service"))
	case vip.Service != "" && !site.Hosted:
		c.reportAll(origins, NewProblem(Origin{}, ServicePending, fmt.Sprintf("%s has not been created yet", vip), "wait").AsWarning())
	default:
		c.reportAll(origins, notGranted(&site))
	}
}

// advertises decides whether the node asks for a VIP's traffic.
func (c *compiler) advertises(site *Site) bool {
	switch {
	case c.facts.Withdrawn:
		return false
	case site.VIP.Service == "":
		// A route must outlast a backend's absence, since withdrawing it cuts open flows.
		return len(site.Forwards)+len(site.Listeners) > 0
	case !site.Hosted || c.facts.HandingOver:
		return false
	}
	// The certificate needs an approval, which the admin console may offer only for an active
	// host. No client is sent to a host that is not approved. Before login, that is not known.
	awaitsApproval := len(c.plan.Addrs) > 0 && !site.Granted
	return site.Serves() || awaitsApproval && site.lacksCertificate()
}

func notGranted(site *Site) Problem {
	p := NewProblem(Origin{}, ServiceNotApproved, fmt.Sprintf("the tailnet has not made this node a host of %s", site.VIP),
		"define the Service, tag the node, and approve it as a host in the admin console or with autoApprovers")
	if addr := site.VIP.Addr; addr.IsValid() {
		p = NewProblem(Origin{}, VIPNotApproved, fmt.Sprintf("the tailnet has not granted %s to this node", hostPrefix(addr)),
			"approve exactly that route, in the admin console or with autoApprovers; on headscale, the policy must also let the node itself reach it; "+
				"a standby that neither sees the primary nor shares its --lease reports the same")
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
func (c *compiler) serviceNames(name ServiceName, part *Spec) (fqdn string, aliases []string) {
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

// origins returns the objects that the Spec's parts come from. Flags count as one.
func (s *Spec) origins() (origins []Origin) {
	add := func(origin Origin) {
		if origin = origin.At(""); !slices.Contains(origins, origin) {
			origins = append(origins, origin)
		}
	}
	for _, f := range s.Forwards {
		add(f.Origin)
	}
	for _, r := range s.Rules {
		add(r.Origin)
	}
	return origins
}

func (c *compiler) reportAll(origins []Origin, p Problem) {
	for _, p.Origin = range origins {
		c.report(p)
	}
}
