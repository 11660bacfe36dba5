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
	// Hostname is the name that the node asks for, and FQDN the one that it has.
	// Before login they are the same. Aliases are short names that stand for FQDN.
	Hostname, FQDN string
	Aliases        []string
	// Addrs are the addresses of Forwards and Listeners.
	Addrs []netip.Addr
	// Forwards are sorted by protocol and port.
	Forwards []PlannedForward
	// Listeners are sorted by port. They win over a Forward of all ports.
	Listeners []Listener
	// Certificates are keyed by host or wildcard.
	Certificates map[string]KeyPair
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
	if !slices.Contains(p.Addrs, dst.Addr()) {
		return p.route(dst.Addr())
	}
	if l := p.Listener(dst.Port()); l != nil && proto == TCP {
		if !l.Open {
			return Verdict{Action: Refuse}
		}
		return Verdict{Action: Serve}
	}
	for _, port := range [...]uint16{dst.Port(), 0} {
		key := Forward{Protocol: proto, Port: port}
		i, ok := slices.BinarySearchFunc(p.Forwards, key, func(f PlannedForward, key Forward) int {
			return compareForwards(f.Forward, key)
		})
		if ok {
			return Verdict{Action: Relay, Forward: &p.Forwards[i]}
		}
	}
	return Verdict{Action: Refuse}
}

// LookupPing decides an echo request. Relay means that the node itself answers.
func (p *Plan) LookupPing(dst netip.Addr) Verdict {
	if slices.Contains(p.Addrs, dst) {
		return Verdict{Action: Relay}
	}
	return p.route(dst)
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
		switch target := unmapVia(dst); {
		case !r.Granted:
			verdict.Action = Hold
		case within(neverRouted, target):
			return Verdict{Action: Forbid}
		default:
			return Verdict{Action: Pass, Dst: target}
		}
	}
	return verdict
}

func compareForwards(a, b Forward) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
}

// Advertised returns the prefixes that the node offers to the tailnet.
func (p *Plan) Advertised() []netip.Prefix {
	var out []netip.Prefix
	for _, r := range p.Routes {
		out = append(out, r.Prefix)
	}
	return out
}

// Serves reports whether the Plan has anything that can carry traffic. A route
// counts even before it is granted: a standby router is doing its job.
func (p *Plan) Serves() bool {
	for _, l := range p.Listeners {
		if l.Open && slices.ContainsFunc(l.Rules, func(r PlannedRule) bool { return len(r.Addrs) > 0 }) {
			return true
		}
	}
	return len(p.Routes) > 0 || slices.ContainsFunc(p.Forwards, func(f PlannedForward) bool { return len(f.Addrs) > 0 })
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
