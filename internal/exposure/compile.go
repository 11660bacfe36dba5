package exposure

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// PeerAPIPort is the TCP port that Tailscale keeps on the node's own addresses, unless
// the host lets it bind them. It is reserved either way, so that a Spec works on any host.
const PeerAPIPort = 1

// Grants is what the tailnet has given this node.
type Grants struct {
	Addrs      []netip.Addr
	AllowedIPs []netip.Prefix
	// Hostname is the name that the node goes by, and FQDN what control made of it.
	Hostname, FQDN string
	CertDomains    []string
	FunnelPorts    []uint16
	// PeerAPIPorts are those that the peer API really has, on any of Addrs.
	PeerAPIPorts []uint16
	// Services holds the addresses of those that the node may host.
	Services map[ServiceName][]netip.Addr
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
	// Issued holds the tailnet's certificates, by name.
	Issued    map[string]Issued
	AdminPort uint16
	// StoredRoutes are those that the node had when it last ran.
	StoredRoutes []netip.Prefix
	// Told holds the Services that the tailnet has been told are active here.
	Told   []ServiceName
	Shared Shared
	// Withdrawn is set once the node is handing its VIPs over.
	Withdrawn bool
	// HandingOver withdraws only the Services. They are served for as long as they are granted.
	HandingOver bool
	// RoutedToPeers holds the plain VIPs that control sends to another node.
	RoutedToPeers []netip.Addr
}

// Compile makes the Plan for a Spec. A part that cannot be served becomes a
// Problem and leaves the other parts alone.
func Compile(spec Spec, facts Facts) *Plan {
	c := compiler{facts: facts, reported: map[Problem]bool{}, lost: map[Origin]bool{}, namesAHost: map[string]bool{}, plan: &Plan{
		Site:      Site{Addrs: facts.Grants.Addrs},
		byAddr:    map[netip.Addr]int{},
		AdminPort: facts.AdminPort,
	}}
	for _, p := range spec.Problems {
		c.report(p)
	}
	c.names(spec)
	parts := spec.byVIP()
	c.fill(&c.plan.Site, parts[VIP{}])
	defined := map[ServiceName]bool{}
	for _, s := range spec.Services {
		defined[s.Name] = true
	}
	for _, vip := range slices.SortedFunc(maps.Keys(parts), compareVIPs)[1:] {
		c.vip(vip, parts[vip], defined[vip.Service])
	}
	routes := slices.Clip(spec.Routes)
	for _, prefix := range facts.StoredRoutes {
		if spec.KeepRoutes && prefix.Bits() > 0 {
			routes = append(routes, Route{Origin{Field: "the stored state"}, prefix})
		}
	}
	c.routes(routes)
	return c.plan
}

// fill plans what is served at a Site, whose names are known.
func (c *compiler) fill(site *Site, part *Spec) {
	c.site = site
	c.forwards(c.listeners(*part))
}

type compiler struct {
	facts      Facts
	plan       *Plan
	site       *Site // the one in hand
	reported   map[Problem]bool
	lost       map[Origin]bool // the rules that have lost a conflict
	namesAHost map[string]bool // by object
}

func (c *compiler) report(p Problem) {
	if !c.reported[p] {
		c.reported[p] = true
		c.plan.Problems = append(c.plan.Problems, p)
	}
}

// forwards gives each port to the first Forward that asks for it.
func (c *compiler) forwards(forwards []Forward) {
	slices.SortStableFunc(forwards, compareForwards)
	for _, f := range forwards {
		last := len(c.site.Forwards) - 1
		switch {
		case f.Protocol == TCP && c.isReserved(f.Port):
			c.report(reservedPort(f.Origin, f.Port))
		case last >= 0 && compareForwards(c.site.Forwards[last].Forward, f) == 0:
			c.report(takenPort(f.Origin, f.frontend(), c.site.Forwards[last].Origin))
		default:
			c.site.Forwards = append(c.site.Forwards, PlannedForward{f, c.resolve(f.Origin, f.Backend)})
		}
	}
}

func (c *compiler) isReserved(tcpPort uint16) bool {
	return !c.site.IsVIP() && (tcpPort == PeerAPIPort || slices.Contains(c.facts.Grants.PeerAPIPorts, tcpPort))
}

func reservedPort(origin Origin, port uint16) Problem {
	message := fmt.Sprintf("Tailscale keeps TCP port %d of the node's address for its peer API", port)
	return NewProblem(origin, PortReserved, message, "use another port")
}

func takenPort(origin Origin, frontend string, owner Origin) Problem {
	return NewProblem(origin, PortConflict, fmt.Sprintf("%s is already taken by %s", frontend, owner), "give each port one backend")
}

func (c *compiler) resolve(origin Origin, backend Backend) []netip.AddrPort {
	var out []netip.AddrPort
	for _, t := range backend {
		addrs := []netip.Addr{t.Host.Addr}
		if t.Host.Name != "" {
			addrs = c.lookup(origin, t.Host.Name)
		}
		for _, addr := range addrs {
			// DNS filters answer 0.0.0.0, which the kernel takes to mean loopback.
			if addr = addr.Unmap(); isUnicast(addr) {
				out = append(out, netip.AddrPortFrom(addr, t.Port))
			}
		}
	}
	slices.SortFunc(out, netip.AddrPort.Compare)
	return slices.Compact(out)
}

func (c *compiler) lookup(origin Origin, name string) []netip.Addr {
	answer := c.facts.DNS[name]
	if len(answer.Addrs) > 0 && !slices.ContainsFunc(answer.Addrs, isUnicast) {
		answer = Answer{Err: fmt.Sprintf("%s is not the address of a host", answer.Addrs[0])}
	}
	switch {
	case answer.Err == "":
	case len(answer.Addrs) > 0:
		c.report(NewProblem(
			origin, BackendStale,
			fmt.Sprintf("resolve %s: %s, so its last known addresses are in use", name, answer.Err),
			"check the DNS server",
		))
	default:
		c.report(NewProblem(
			origin, BackendUnresolved,
			fmt.Sprintf("resolve %s: %s", name, answer.Err),
			"check the backend's name and the DNS server",
		))
	}
	return answer.Addrs
}

func (c *compiler) routes(routes []Route) {
	routes = slices.Clone(routes)
	slices.SortStableFunc(routes, func(a, b Route) int {
		return cmp.Or(cmp.Compare(b.Prefix.Bits(), a.Prefix.Bits()), a.Prefix.Addr().Compare(b.Prefix.Addr()))
	})
	for _, r := range slices.CompactFunc(routes, func(a, b Route) bool { return a.Prefix == b.Prefix }) {
		granted := slices.Contains(c.facts.Grants.AllowedIPs, r.Prefix)
		c.plan.Routes = append(c.plan.Routes, PlannedRoute{r, granted})
		if granted || len(c.facts.Grants.Addrs) == 0 {
			continue // before login, the tailnet has said nothing either way
		}
		what := "route " + r.Prefix.String()
		if r.Prefix.Bits() == 0 {
			what = "the exit node"
		}
		c.report(NewProblem(
			r.Origin, RouteNotApproved,
			"the tailnet has not granted "+what+" to this node",
			"approve it in the admin console or with autoApprovers; if another router is primary for it, this one is on standby",
		))
	}
}

func (c *compiler) names(spec Spec) {
	p := c.plan
	kept := c.facts.Grants.Hostname
	if kept == DefaultHostname {
		kept = ""
	}
	p.Hostname = cmp.Or(c.facts.Hostname, spec.Hostname, kept, spec.DefaultHostname, DefaultHostname)
	p.FQDN = cmp.Or(c.facts.Grants.FQDN, p.Hostname)
	// Control may have changed the name, to keep it unique.
	given, _ := TailnetLabel(p.FQDN)
	for _, name := range []string{p.Hostname, given, spec.Hostname} {
		if name != "" && !slices.Contains(p.Aliases, name) {
			p.Aliases = append(p.Aliases, name)
		}
	}
}
