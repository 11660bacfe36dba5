package exposure

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
)

// Plan is everything that an engine may admit. The zero Plan admits nothing.
type Plan struct {
	// Hostname is the name that the node asks for. Before login it is the FQDN too.
	Hostname string
	// Site is the node's own.
	Site
	// VIPs are sorted, plain ones first.
	VIPs   []Site
	byAddr map[netip.Addr]int // indexes VIPs
	// WantedCertificates are the names to get from the tailnet and keep renewed.
	WantedCertificates []string
	// Routes are advertised to the tailnet. They are sorted longest first.
	Routes []PlannedRoute
	// AdminPort is closed on this host's own addresses, except to a Forward
	// whose backend names that very port.
	AdminPort uint16
	Problems  []Problem
}

// PlannedForward is a Forward with its backend resolved.
type PlannedForward struct {
	Forward
	// Addrs is sorted, and empty while the backend has no address.
	Addrs []netip.AddrPort
}

// PlannedRoute is a Route with the tailnet's answer.
type PlannedRoute struct {
	Route
	Granted bool
}

// Flow names a connection as the client sent it.
type Flow struct{ Src, Dst netip.AddrPort }

// Action is what becomes of a new flow.
type Action uint8

// The actions.
const (
	// Refuse a flow that the Plan does not name.
	Refuse Action = iota
	// Forbid a routed flow to an address that is never routed.
	Forbid
	// Hold drops the flow's packets in silence. Its address is advertised but
	// not granted, and a client that hears of the grant first should retry.
	Hold
	// Relay the flow to a backend of a Forward.
	Relay
	// Pass the flow on to the address that it was sent to.
	Pass
	// Serve HTTP on the flow.
	Serve
)

// Verdict is the Plan's answer for one destination.
type Verdict struct {
	Action Action
	// Forward is set for Relay.
	Forward *PlannedForward
	// Dst is set for Pass. It differs from the flow's destination under 4via6.
	Dst netip.Addr
}

// Admitted reports whether the flow may exist.
func (v Verdict) Admitted() bool { return v.Action >= Relay }

// Lookup decides a flow by its destination.
func (p *Plan) Lookup(proto Protocol, dst netip.AddrPort) Verdict {
	if dst.Port() == 0 {
		return Verdict{Action: Refuse}
	}
	switch site := p.SiteAt(dst.Addr()); {
	case site == nil:
		return p.route(dst.Addr())
	case site.IsVIP() && !site.Granted:
		return Verdict{Action: Hold}
	default:
		return site.lookup(proto, dst.Port())
	}
}

// LookupPing decides an echo request. Relay means that the node itself answers.
func (p *Plan) LookupPing(dst netip.Addr) Verdict {
	switch site := p.SiteAt(dst); {
	case site == nil:
		return p.route(dst)
	case site.IsVIP() && !site.Granted:
		return Verdict{Action: Hold}
	default:
		return Verdict{Action: Relay}
	}
}

// LookupOther decides a packet of a protocol other than TCP, UDP and ICMP.
func (p *Plan) LookupOther(dst netip.Addr) Verdict {
	verdict := p.LookupPing(dst)
	if verdict.Action == Relay {
		if verdict.Forward = p.SiteAt(dst).Whole(); verdict.Forward == nil {
			verdict.Action = Refuse
		}
	}
	return verdict
}

// SiteAt returns the Site that has addr, or nil. A Site wins over a route that covers it.
func (p *Plan) SiteAt(addr netip.Addr) *Site {
	if slices.Contains(p.Addrs, addr) {
		return &p.Site
	} else if i, ok := p.byAddr[addr]; ok {
		return &p.VIPs[i]
	}
	return nil
}

// IsVIP reports whether addr is that of a VIP.
func (p *Plan) IsVIP(addr netip.Addr) bool {
	_, ok := p.byAddr[addr]
	return ok
}

// Sites returns the node's own Site, and then the VIPs.
func (p *Plan) Sites() []*Site {
	sites := []*Site{&p.Site}
	for i := range p.VIPs {
		sites = append(sites, &p.VIPs[i])
	}
	return sites
}

func (p *Plan) route(dst netip.Addr) Verdict {
	verdict := Verdict{Action: Refuse}
	for _, r := range p.Routes {
		if !r.Prefix.Contains(dst) {
			continue
		}
		// An exit node must not stand in for a subnet route that is not granted.
		if r.Prefix.Bits() == 0 && (verdict.Action == Hold || within(notInternet, dst)) {
			continue
		}
		// Only a 4via6 route translates, not a wider one that covers its range.
		if viaRange.Contains(dst) && !validVia(r.Prefix) {
			continue
		}
		switch endpoint := unmapVia(dst); {
		case !r.Granted:
			verdict.Action = Hold
		case within(neverRouted, endpoint):
			return Verdict{Action: Forbid}
		default:
			return Verdict{Action: Pass, Dst: endpoint}
		}
	}
	return verdict
}

func compareForwards(a, b Forward) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
}

// Prefixes returns those that the node offers to the tailnet.
func (p *Plan) Prefixes() []netip.Prefix {
	var out []netip.Prefix
	for _, r := range p.Routes {
		out = append(out, r.Prefix)
	}
	for _, s := range p.VIPs {
		if addr := s.VIP.Addr; s.Advertised && addr.IsValid() && !slices.Contains(out, hostPrefix(addr)) {
			out = append(out, hostPrefix(addr))
		}
	}
	return out
}

// FunnelPorts returns the ports that are open to the internet.
func (p *Plan) FunnelPorts() []uint16 {
	var ports []uint16
	for _, l := range p.Listeners {
		if l.Funnel && l.Open {
			ports = append(ports, l.Port)
		}
	}
	return ports
}

// Serves reports whether the Plan has anything that can carry traffic. A route or
// a VIP counts even before it is granted: a standby is doing its job.
func (p *Plan) Serves() bool {
	return len(p.Routes) > 0 || slices.ContainsFunc(p.Sites(), (*Site).Serves)
}

// Equal reports whether two Plans are the same in every part.
func (p *Plan) Equal(other *Plan) bool { return reflect.DeepEqual(p, other) }

// String prints one line for each exposure and each Problem.
func (p *Plan) String() string {
	var b strings.Builder
	for _, e := range p.Exposures() {
		fmt.Fprintln(&b, e)
	}
	for _, problem := range p.Problems {
		fmt.Fprintln(&b, problem)
	}
	return b.String()
}
