package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
)

// PeerAPIPort is the TCP port that Tailscale keeps on the node's own addresses, unless
// the host lets it bind them. It is reserved either way, so that a Spec works on any host.
const PeerAPIPort = 1

// Grants is what the tailnet has given this node.
type Grants struct {
	Addrs []netip.Addr
	// AllowedIPs are the prefixes that the node may serve.
	AllowedIPs []netip.Prefix
	// Backup are the routes among them for which another node is primary. Control may send some clients here even so.
	Backup []netip.Prefix
	// Unapproved are the routes that it offers and is known not to have. headscale may leave that open.
	Unapproved []netip.Prefix
	// Hostname is the name that the node goes by, and FQDN what control made of it.
	Hostname, FQDN string
	CertDomains    []string
	FunnelPorts    []uint16
	// PeerAPIPorts are those that the peer API really has, on any of Addrs.
	PeerAPIPorts []uint16
	// Services holds the addresses of those that the node may host.
	Services map[ServiceName][]netip.Addr
	// AwaitsRules is set while the node may still have the access rules of other Tags.
	Tags        []string
	AwaitsRules bool
}

// Answer is the latest word from DNS about one name.
type Answer struct {
	Addrs []netip.Addr
	// Err says why the last lookup failed. Addrs are then older ones, or none.
	Err string
}

// Facts is everything outside the Spec that a Plan depends on.
type Facts struct {
	// Hostname, if set, overrides the Spec's.
	Hostname string
	Grants   Grants
	// DNS lacks the names that have not been looked up yet.
	DNS map[string]Answer
	// Down says why each endpoint that has stopped answering did.
	Down map[netip.AddrPort]string
	// Issued holds the tailnet's certificates, by name.
	Issued    map[string]Issued
	AdminPort uint16
	// AdminAddrs are the backends' addresses that are known to lead to the admin port, besides loopback.
	AdminAddrs []netip.AddrPort
	// StoredRoutes are those that the node had when it last ran.
	StoredRoutes []netip.Prefix
	// Told holds the Services that the tailnet has been told are active here.
	Told   []ServiceName
	Shared Shared
	// Withdrawn is set once the node is handing its VIPs over.
	Withdrawn bool
	// HandingOver withdraws only the Services. They are served for as long as they are granted.
	HandingOver bool
	// RoutedToPeers holds the routes and plain VIPs that control sends to another node.
	RoutedToPeers []netip.Prefix
	Egress        EgressFacts
	// Sites has those that the Spec's Logins are at, as far as they have joined.
	Sites map[SiteID]SiteAddress
}

// Compile makes the Plan for a Spec. A part that cannot be served becomes a
// Problem and leaves the other parts alone.
func Compile(spec Spec, facts Facts) *Plan {
	spec = spec.underGivenTags(facts)
	c := compiler{
		facts: facts, pools: spec.Pools, supplied: spec.Supplied, reported: map[Problem]bool{}, lost: map[Origin]bool{}, namesAHost: map[string]bool{},
		loginBackends: map[LoginPath]Login{},
		plan: &Plan{
			PlannedSite: PlannedSite{Addrs: facts.Grants.Addrs}, AdminPort: facts.AdminPort, GivenTags: facts.Grants.Tags,
			byAddr: map[netip.Addr]int{}, Pools: map[PoolID]*PlannedPool{}, Outcomes: map[string]Outcome{},
		},
	}
	for _, p := range spec.Problems {
		c.report(p)
	}
	c.names(spec.Node)
	c.namedLogins(spec.Logins)
	defined := map[ServiceName]bool{}
	for _, s := range spec.Services {
		defined[s.Name] = true
	}
	for _, site := range slices.SortedFunc(slices.Values(spec.Sites), func(a, b Site) int { return compareVIPs(a.VIP, b.VIP) }) {
		if site.VIP == (VIP{}) {
			c.fill(&c.plan.PlannedSite, site)
			c.recordSite(&c.plan.PlannedSite, site)
		} else if len(site.Listeners)+len(site.Certificates) > 0 {
			c.vip(site, defined[site.VIP.Service])
		}
	}
	routes := slices.Clip(spec.Routes)
	for _, prefix := range facts.StoredRoutes {
		if spec.KeepRoutes && prefix.Bits() > 0 {
			routes = append(routes, Route{Origin{Field: "the stored state"}, prefix})
		}
	}
	c.routes(routes)
	c.outbound(spec.Outbound)
	return c.plan
}

type compiler struct {
	facts      Facts
	plan       *Plan
	pools      Pools
	supplied   []Supplied
	site       *PlannedSite // the one in hand
	reported   map[Problem]bool
	lost       map[Origin]bool // the rules that have lost a conflict
	namesAHost map[string]bool // by object
	// loginBackends has the authentication services that are named by a host of the appliance's own.
	loginBackends map[LoginPath]Login
}

func (c *compiler) report(p Problem) {
	if !c.reported[p] {
		c.reported[p] = true
		c.plan.Problems = append(c.plan.Problems, p)
	}
}

func (c *compiler) routes(routes []Route) {
	routes = slices.Clone(routes)
	slices.SortStableFunc(routes, func(a, b Route) int {
		return cmp.Or(cmp.Compare(b.Prefix.Bits(), a.Prefix.Bits()), a.Prefix.Addr().Compare(b.Prefix.Addr()))
	})
	replacesRouter := false
	for _, r := range slices.CompactFunc(routes, func(a, b Route) bool { return a.Prefix == b.Prefix }) {
		granted := slices.Contains(c.facts.Grants.AllowedIPs, r.Prefix)
		unapproved := slices.Contains(c.facts.Grants.Unapproved, r.Prefix)
		c.plan.Routes = append(c.plan.Routes, PlannedRoute{
			Route: r, Granted: granted, Backup: slices.Contains(c.facts.Grants.Backup, r.Prefix),
		})
		c.recordRoute(r)
		if granted || len(c.facts.Grants.Addrs) == 0 {
			continue // before login, the tailnet has said nothing either way
		}
		what := "route " + r.Prefix.String()
		if r.Prefix.Bits() == 0 {
			what = "the exit node"
		}
		cure := "approve it in the admin console or with autoApprovers; if another router is primary for it, this one is on standby"
		if unapproved {
			cure = "approve it for this node, in the admin console or with autoApprovers; on headscale, some rule must also lead to it"
			replacesRouter = replacesRouter || slices.Contains(c.facts.RoutedToPeers, r.Prefix)
		}
		c.report(NewProblem(r.Origin, RouteNotApproved, "the tailnet has not granted "+what+" to this node", cure))
	}
	if replacesRouter && !slices.ContainsFunc(c.plan.Routes, func(r PlannedRoute) bool { return r.Granted }) {
		c.plan.CannotTakeOver = true
	}
}

func (c *compiler) names(spec Node) {
	p := c.plan
	kept := c.facts.Grants.Hostname
	if kept == DefaultHostname {
		kept = ""
	}
	p.Hostname = cmp.Or(c.facts.Hostname, spec.Hostname, kept, spec.DefaultHostname, DefaultHostname)
	p.FQDN = cmp.Or(c.facts.Grants.FQDN, p.Hostname)
	// Control may have changed the name, to keep it unique.
	given, _ := TailnetLabel(p.FQDN)
	for _, name := range []string{p.Hostname, given, spec.Hostname, spec.Alias} {
		if name != "" && !slices.Contains(p.Aliases, name) {
			p.Aliases = append(p.Aliases, name)
		}
	}
	if spec.NamedBy != (Origin{}) && c.facts.Hostname == "" && len(c.facts.Grants.Addrs) > 0 && given != cmp.Or(spec.Alias, p.Hostname) {
		c.report(NewProblem(spec.NamedBy, NameDiffers, fmt.Sprintf("it asks for the name %q, but is served as %s", cmp.Or(spec.Alias, p.Hostname), p.FQDN),
			"remove or rename the device that has the name, and then rename this one; or ask for the name that it has").AsWarning())
	}
}
