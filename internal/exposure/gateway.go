package exposure

import (
	"fmt"
	"slices"
	"strings"
)

// GatewayListener is one listener of a Gateway. Several share a port by their hosts, and a
// request or a connection sees only the rules and streams of the one that fits it best.
type GatewayListener struct {
	Origin Origin
	// Host is empty for any. Unlike an Ingress's, a wildcard here covers several labels.
	Host  string
	Pairs []KeyPair
	// SiteCertificate serves the tailnet's certificate, or one that is supplied.
	SiteCertificate bool
	// ClientCA, in PEM, must have signed a client's certificate.
	ClientCA string
	// AsksForCertificate serves a client whatever it then shows.
	AsksForCertificate bool
	// Passthrough leaves TLS to the backend.
	Passthrough bool
}

// PlannedGateway is a GatewayListener on its port.
type PlannedGateway struct {
	GatewayListener
	// Rules are a part of the PlannedListener's.
	Rules []PlannedRule
	// Streams are chosen by the name that a TLS client asks for.
	Streams []PlannedStream
	IsHTTP  bool
}

// Covers reports whether a host of the Gateway API matches name, which may be a wildcard itself.
func Covers(host, name string) bool {
	suffix, isWildcard := strings.CutPrefix(host, "*")
	return host == "" || host == name || isWildcard && len(name) > len(suffix) && strings.HasSuffix(name, suffix)
}

// Closest returns the first of all whose host covers name most narrowly, or nil.
func Closest[T any](all []T, name string, hostOf func(*T) string) (best *T) {
	for i := range all {
		switch host := hostOf(&all[i]); {
		case host == name && name != "":
			return &all[i]
		case Covers(host, name) && (best == nil || len(host) > len(hostOf(best))):
			best = &all[i]
		}
	}
	return best
}

func (l Listener) isGatewayServed() bool {
	return l.Gateway != nil && l.Kind != KindTCP && l.Kind != KindUDP
}

// origin is that of the Listener's first part.
func (l Listener) origin() Origin {
	switch {
	case l.Gateway != nil:
		return l.Gateway.Origin
	case len(l.Rules) > 0:
		return l.Rules[0].Origin
	case len(l.Streams) > 0:
		return l.Streams[0].Origin
	}
	return Origin{}
}

// takeGatewayPorts gives a TCP port that a Gateway shares with another object to the older of the two.
func (c *compiler) takeGatewayPorts(all []Listener) (gateways, others []Listener) {
	if !slices.ContainsFunc(all, Listener.isGatewayServed) {
		return nil, all
	}
	first := map[uint16]Listener{}
	for _, l := range slices.Backward(all) {
		if l.Kind != KindUDP && !l.Optional {
			first[l.Port] = l
		}
	}
	for _, l := range all {
		owner := first[l.Port]
		conflicts := l.Kind != KindUDP && l.isGatewayServed() != owner.isGatewayServed()
		switch {
		case conflicts && l.Optional:
		case conflicts:
			c.report(NewProblem(l.origin().Whole(), PortConflict, fmt.Sprintf("tcp/%d is already taken by %s", l.Port, owner.origin().Whole()),
				"give the Gateway an address of its own, with spec.addresses or --vip-pool"))
		case !l.isGatewayServed():
			others = append(others, l)
		case c.isReserved(l.Port):
			c.report(reservedPort(l.origin(), l.Port))
		default:
			gateways = append(gateways, l)
		}
	}
	return gateways, others
}

// gatewayListeners takes those that a source has checked against each other.
func (c *compiler) gatewayListeners(all []Listener) {
	for _, l := range all {
		planned := c.site.Listener(l.Port)
		if planned == nil {
			c.site.Listeners = append(c.site.Listeners, PlannedListener{Port: l.Port, TLS: l.isTLS()})
			planned = c.site.Listener(l.Port)
		}
		planned.Rules = slices.Grow(planned.Rules, len(l.Rules))
		// Only the length of its rules counts, until the port has them all.
		g := PlannedGateway{GatewayListener: *l.Gateway, IsHTTP: l.Kind != KindTLS, Rules: planned.Rules[:len(l.Rules)]}
		g.Host = c.canonical(g.Host)
		planned.Open = planned.Open || !l.isTLS() || g.Passthrough || len(g.Pairs) > 0 || g.SiteCertificate && len(c.site.Certificates) > 0
		for _, r := range l.Rules {
			r.Host = c.canonical(r.Host)
			r.Reach.Funnel = c.publishedPaths(ruleOffer{PlannedRule{Rule: r}, offer{port: l.Port, tls: l.isTLS()}})
			c.usePools(r.Origin, r.AllBackends())
			planned.Funnel = planned.Funnel || len(r.Reach.Funnel) > 0
			planned.Rules = append(planned.Rules, PlannedRule{Rule: r})
		}
		for _, s := range l.Streams {
			s.Host = c.canonical(s.Host)
			c.usePools(s.Origin, s.Backends)
			g.Streams = append(g.Streams, PlannedStream{s, StreamID{s.Origin.Object, TCP, l.Port}})
		}
		planned.Gateways = append(planned.Gateways, g)
	}
	for _, planned := range c.site.Listeners {
		rest := planned.Rules
		for i, g := range planned.Gateways {
			planned.Gateways[i].Rules, rest = rest[:len(g.Rules)], rest[len(g.Rules):]
		}
	}
}

// recordGateways credits a Gateway with its address, even while it has no route.
func (c *compiler) recordGateways(site *PlannedSite, asked Site) {
	for _, l := range asked.Listeners {
		if l.Gateway == nil {
			continue
		}
		object := l.Gateway.Origin.Object
		outcome := c.plan.Outcomes[object]
		outcome.accept(site)
		if planned := site.Listener(l.Port); planned != nil && planned.Open && planned.Gateways != nil && !slices.Contains(outcome.Ports, l.Port) {
			outcome.Ports = append(outcome.Ports, l.Port)
		}
		c.plan.Outcomes[object] = outcome
	}
}
