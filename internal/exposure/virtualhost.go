package exposure

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// VirtualHost is a part of a port, with TLS settings of its own. A request or a connection
// sees only the rules and streams of the one whose Host fits it best.
type VirtualHost struct {
	Origin Origin
	// Host is empty for any. A wildcard covers names of any depth.
	Host string
	// Claimant, if set, holds Host for all the routes that it admits, as a ListenerSet does.
	Claimant Origin
	Pairs    []KeyPair
	// SiteCertificate serves the tailnet's certificate, or one that is supplied.
	SiteCertificate bool
	// TakesSupplied has Compile fill Pairs with the supplied certificates that cover its hosts.
	TakesSupplied bool
	// ClientCA, in PEM, must have signed a client's certificate.
	ClientCA string
	// AsksForCertificate serves a client whatever it then shows.
	AsksForCertificate bool
	// Passthrough leaves TLS to the backend.
	Passthrough bool
}

// PlannedHost is a VirtualHost on its port.
type PlannedHost struct {
	VirtualHost
	// Shared marks the one that holds all the Listeners of a port that bring none. Its objects are kept
	// apart by the Site's Hosts, and over TLS a rule's host needs one of the Site's Certificates.
	Shared bool
	// IsHTTP is false if it has only Streams.
	IsHTTP bool
	// Rules are a part of the PlannedListener's, oldest first.
	Rules []PlannedRule
	// Streams are chosen by the name that a TLS client asks for.
	Streams []PlannedStream

	// suppliedNames are those that its Pairs are valid for, if it takes the supplied ones.
	suppliedNames []string
}

// SharedHost returns the virtual host of a port whose Listeners bring none.
func SharedHost(rules []PlannedRule) PlannedHost {
	return PlannedHost{VirtualHost: VirtualHost{SiteCertificate: true}, Shared: true, IsHTTP: true, Rules: rules}
}

// isShared reports whether the port has only its shared virtual host.
func (l *PlannedListener) isShared() bool { return len(l.Hosts) == 1 && l.Hosts[0].Shared }

// namedStreams returns those that are chosen by a TLS client's name.
func (l *PlannedListener) namedStreams() (streams []PlannedStream) {
	for i := range l.Hosts {
		streams = append(streams, l.Hosts[i].Streams...)
	}
	return streams
}

// StreamFor returns the Stream of a virtual host that takes a TLS client, or nil. On
// a shared one a wildcard covers one label, and no host that an object names.
func (s *PlannedSite) StreamFor(h *PlannedHost, serverName string) *PlannedStream {
	stream := Closest(h.Streams, serverName, func(s *PlannedStream) string { return s.Host })
	if stream == nil || !h.Shared || stream.Host == serverName {
		return stream
	}
	if stream.Host == Wildcard(serverName) && s.Hosts[serverName] == nil {
		return stream
	}
	return nil
}

// Covers reports whether host matches name, which may be a wildcard itself. A wildcard covers any depth.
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

// hasOwnHost reports whether serve answers for the Listener, under a VirtualHost that it brings.
func (l Listener) hasOwnHost() bool {
	return l.VirtualHost != nil && l.Kind != KindTCP && l.Kind != KindUDP
}

// origin is that of the Listener's first part.
func (l Listener) origin() Origin {
	switch {
	case l.VirtualHost != nil:
		return l.VirtualHost.Origin
	case len(l.Rules) > 0:
		return l.Rules[0].Origin
	case len(l.Streams) > 0:
		return l.Streams[0].Origin
	}
	return Origin{}
}

// dividePorts gives each TCP port either to Listeners with their own virtual hosts or to the others, by which came first.
func (c *compiler) dividePorts(all []Listener) (hosted, others []Listener) {
	if !slices.ContainsFunc(all, Listener.hasOwnHost) {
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
		conflicts := l.Kind != KindUDP && l.hasOwnHost() != owner.hasOwnHost()
		switch {
		case conflicts && l.Optional:
		case conflicts:
			c.report(NewProblem(l.origin().Whole(), PortConflict, fmt.Sprintf("tcp/%d is already taken by %s", l.Port, owner.origin().Whole()),
				"give the Gateway an address of its own, with spec.addresses or --vip-pool"))
		case !l.hasOwnHost():
			others = append(others, l)
		case c.isReserved(l.Port):
			c.report(reservedPort(l.origin(), l.Port))
		default:
			hosted = append(hosted, l)
		}
	}
	return hosted, others
}

// virtualHosts plans the Listeners that bring their own. Their source has checked them against each other.
func (c *compiler) virtualHosts(all []Listener) {
	ruleCounts := map[uint16]int{}
	for _, l := range all {
		ruleCounts[l.Port] += len(l.Rules)
	}
	for _, l := range all {
		planned := c.site.Listener(l.Port)
		if planned == nil {
			rules := make([]PlannedRule, 0, ruleCounts[l.Port]) // they must not move, since each host has a part
			c.site.Listeners = append(c.site.Listeners, PlannedListener{Port: l.Port, TLS: l.isTLS(), Rules: rules})
			planned = c.site.Listener(l.Port)
		}
		first := len(planned.Rules)
		for _, r := range l.Rules {
			r.Host = c.canonical(r.Host)
			r.Reach.Funnel = c.publishedPaths(ruleOffer{PlannedRule{Rule: r}, offer{port: l.Port, tls: l.isTLS()}})
			c.usePools(r.Origin, append(c.sideBackends(r), r.Backends()...))
			planned.Funnel = planned.Funnel || len(r.Reach.Funnel) > 0
			planned.Rules = append(planned.Rules, PlannedRule{Rule: r})
		}
		h := PlannedHost{VirtualHost: *l.VirtualHost, IsHTTP: l.Kind != KindTLS, Rules: planned.Rules[first:]}
		h.Host = c.canonical(h.Host)
		for _, s := range l.Streams {
			s.Host = c.canonical(s.Host)
			c.usePools(s.Origin, s.Backends)
			h.Streams = append(h.Streams, PlannedStream{s, StreamID{s.Origin.Object, TCP, l.Port}})
		}
		if h.TakesSupplied {
			c.takeSupplied(&h)
		}
		hasCertificate := len(h.Pairs) > 0 || h.SiteCertificate && len(c.site.Certificates) > 0
		planned.Open = planned.Open || !l.isTLS() || h.Passthrough || hasCertificate
		planned.Hosts = append(planned.Hosts, h)
	}
}

// recordVirtualHosts credits the object of each with its address, even while it has no rule.
func (c *compiler) recordVirtualHosts(site *PlannedSite, asked Site) {
	for _, l := range asked.Listeners {
		if l.VirtualHost == nil {
			continue
		}
		object := l.VirtualHost.Origin.Object
		outcome := c.plan.Outcomes[object]
		outcome.accept(site)
		planned := site.Listener(l.Port)
		if planned != nil && planned.Open && !planned.isShared() && !slices.Contains(outcome.Ports, l.Port) {
			outcome.Ports = append(outcome.Ports, l.Port)
		}
		if planned != nil && planned.TLS && site.isUncertified(planned, l.VirtualHost.Origin) {
			outcome.Uncertified = append(outcome.Uncertified, l.VirtualHost.Origin)
		}
		c.plan.Outcomes[object] = outcome
	}
}

// isUncertified reports whether the port has a virtual host of that origin which ends TLS, and has no certificate to do it with.
func (s *PlannedSite) isUncertified(l *PlannedListener, origin Origin) bool {
	return slices.ContainsFunc(l.Hosts, func(h PlannedHost) bool {
		if h.Origin != origin || h.Passthrough || len(h.Pairs) > 0 {
			return false
		}
		return !h.SiteCertificate || !certifies(slices.Collect(maps.Keys(s.Certificates)), h.Host)
	})
}
