package exposure

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"net/netip"
	"reflect"
	"slices"
	"strings"
)

// Plan is everything that an engine may admit. The zero Plan admits nothing.
type Plan struct {
	// Hostname is the name that the node asks for. Before login it is the FQDN too.
	Hostname string
	// GivenTags are those that the tailnet has given the node.
	GivenTags []string
	// PlannedSite is the node's own.
	PlannedSite
	// VIPs are sorted, plain ones first.
	VIPs   []PlannedSite
	byAddr map[netip.Addr]int // indexes VIPs
	// Pools holds every Pool that a rule or a stream of the Plan names.
	Pools map[PoolID]*PlannedPool
	// Outcomes are keyed by Origin.Object.
	Outcomes map[string]Outcome
	// WantedCertificates are the names to get from the tailnet and keep renewed.
	WantedCertificates []string
	// Routes are advertised to the tailnet. They are sorted longest first.
	Routes []PlannedRoute
	// CannotTakeOver is set if another node serves a plain VIP that is not approved for this one.
	// For a subnet route, that takes a node with no granted route at all.
	CannotTakeOver bool
	// AdminPort is closed on this host's own addresses, except to a backend
	// in which the admin has named that very port.
	AdminPort uint16
	Outbound  PlannedOutbound
	Problems  []Problem
}

// PlannedRoute is a Route with the tailnet's answer.
type PlannedRoute struct {
	Route
	Granted bool
	// Backup is set if it is granted, and another router is primary for it.
	Backup bool
}

// Flow names a connection as the client sent it.
type Flow struct{ Src, Dst netip.AddrPort }

// FlowAction is what becomes of a new flow.
type FlowAction uint8

// The actions.
const (
	// Refuse a flow that the Plan does not name.
	Refuse FlowAction = iota
	// Forbid a flow to an address that is never routed, or from a source that is not allowed.
	Forbid
	// Hold drops the flow's packets in silence. Its address is advertised but
	// not granted, and a client that hears of the grant first should retry.
	Hold
	// Relay the flow to a backend of a Stream.
	Relay
	// Pass the flow on to the address that it was sent to.
	Pass
	// Serve HTTP on the flow.
	Serve
)

// Verdict is the Plan's answer for one flow.
type Verdict struct {
	Action FlowAction
	// Stream and Pool are set for Relay.
	Stream *PlannedStream
	Pool   *PlannedPool
	// Dst is set for Pass. It differs from the flow's destination under 4via6.
	Dst netip.Addr
}

// Admitted reports whether the flow may exist.
func (v Verdict) Admitted() bool { return v.Action >= Relay }

// Admission is what an open flow keeps of its Verdict.
type Admission struct {
	Action FlowAction
	Stream StreamID
}

// Admission leaves out the backend: a flow outlives a change of that.
func (v Verdict) Admission() Admission {
	if v.Stream == nil {
		return Admission{Action: v.Action}
	}
	return Admission{v.Action, v.Stream.StreamID}
}

// Lookup decides a flow.
func (p *Plan) Lookup(proto Protocol, flow Flow) Verdict {
	site, port := p.SiteAt(flow.Dst.Addr()), flow.Dst.Port()
	switch {
	case port == 0:
		return Verdict{Action: Refuse}
	case site == nil:
		return p.route(flow.Dst.Addr())
	case !site.State.Granted():
		return Verdict{Action: Hold}
	}
	switch l := site.Listener(port); {
	case l == nil || proto != TCP:
		return p.relay(cmp.Or(site.stream(proto, port), site.stream(proto, 0)), flow)
	case l.Open:
		return Verdict{Action: Serve}
	}
	return Verdict{Action: Refuse}
}

var flowSeed = maphash.MakeSeed()

// relay chooses among weighted Backends by the flow, so that each who asks gets the same answer.
func (p *Plan) relay(stream *PlannedStream, flow Flow) Verdict {
	switch {
	case stream == nil:
		return Verdict{Action: Refuse}
	case !stream.Admits(flow.Src.Addr()):
		return Verdict{Action: Forbid, Stream: stream}
	case len(stream.Backends) > 1:
		chosen := Weighted(stream.Backends, maphash.Comparable(flowSeed, flow.Src))
		return Verdict{Action: Relay, Stream: stream, Pool: p.Pools[stream.Backends[chosen].Pool]}
	}
	return Verdict{Action: Relay, Stream: stream, Pool: p.PoolOf(stream)}
}

// Keeps reports whether an open TCP flow may go on. It may for as long as its own Stream is
// there, though a new one for its very port would take the next flow.
func (p *Plan) Keeps(flow Flow, admitted Admission) bool {
	if p.Lookup(TCP, flow).Action != admitted.Action {
		return false
	}
	if admitted.Action != Relay {
		return true
	}
	own := p.SiteAt(flow.Dst.Addr()).stream(TCP, admitted.Stream.Port)
	return own != nil && own.StreamID == admitted.Stream && own.Admits(flow.Src.Addr())
}

// PoolOf returns where the first Backend of a Stream of the Plan leads.
func (p *Plan) PoolOf(stream *PlannedStream) *PlannedPool { return p.Pools[stream.Backends[0].Pool] }

// LookupPing decides an echo request. Relay means that the node itself answers.
func (p *Plan) LookupPing(dst netip.Addr) Verdict {
	switch site := p.SiteAt(dst); {
	case site == nil:
		return p.route(dst)
	case !site.State.Granted():
		return Verdict{Action: Hold}
	default:
		return Verdict{Action: Relay}
	}
}

// LookupOther decides a packet of a protocol other than TCP, UDP and ICMP.
func (p *Plan) LookupOther(flow Flow) Verdict {
	verdict := p.LookupPing(flow.Dst.Addr())
	if verdict.Action != Relay {
		return verdict
	}
	return p.relay(p.SiteAt(flow.Dst.Addr()).Whole(), flow)
}

// SiteAt returns the Site that has addr, or nil. A Site wins over a route that covers it.
func (p *Plan) SiteAt(addr netip.Addr) *PlannedSite {
	if slices.Contains(p.Addrs, addr) {
		return &p.PlannedSite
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
func (p *Plan) Sites() []*PlannedSite {
	sites := []*PlannedSite{&p.PlannedSite}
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
		case IsNeverRouted(endpoint):
			return Verdict{Action: Forbid}
		default:
			return Verdict{Action: Pass, Dst: endpoint}
		}
	}
	return verdict
}

// Prefixes returns those that the node offers to the tailnet.
func (p *Plan) Prefixes() []netip.Prefix {
	var out []netip.Prefix
	for _, r := range p.Routes {
		out = append(out, r.Prefix)
	}
	for _, s := range p.VIPs {
		if addr := s.VIP.Addr; s.State.Advertised() && addr.IsValid() && !slices.Contains(out, hostPrefix(addr)) {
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
	return len(p.Routes) > 0 || p.Outbound.Uses() || slices.ContainsFunc(p.Sites(), (*PlannedSite).Serves)
}

// AwaitsPods reports whether some backend is a Service that has been scaled to zero, or whose pods are not ready.
func (p *Plan) AwaitsPods() bool {
	for _, pool := range p.Pools {
		if pool.Pods && len(pool.Addrs) == 0 {
			return true
		}
	}
	return false
}

// Equal reports whether two Plans are the same in every part.
func (p *Plan) Equal(other *Plan) bool { return reflect.DeepEqual(p, other) }

// SameButForPools reports whether two Plans differ at most in their endpoints. It is
// quick for Plans that a Cache has made from one another.
func (p *Plan) SameButForPools(other *Plan) bool {
	with := *other
	with.Pools = p.Pools
	return p.Equal(&with)
}

// WithPoolsOf returns a copy of the Plan in which each Pool that other has too is other's.
func (p *Plan) WithPoolsOf(other *Plan) *Plan {
	with := *p
	with.Pools = make(map[PoolID]*PlannedPool, len(p.Pools))
	for id, pool := range p.Pools {
		with.Pools[id] = cmp.Or(other.Pools[id], pool)
	}
	return &with
}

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
