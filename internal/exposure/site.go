package exposure

import (
	"maps"
	"net/netip"
	"slices"
)

// Site is all that is served at one place: the node's own addresses, or a VIP.
// Nothing that arrives for one Site is ever matched against another.
type Site struct {
	VIP VIP
	// FQDN is the name that the tailnet certifies: a Service's, or else the node's.
	// Aliases are short names that stand for it.
	FQDN    string
	Aliases []string
	// Addrs are the addresses of Forwards and Listeners.
	Addrs []netip.Addr
	// Forwards are sorted by protocol and port.
	Forwards []PlannedForward
	// Listeners are sorted by port. They win over a Forward of all ports.
	Listeners []Listener
	// Certificates are keyed by host or wildcard.
	Certificates map[string]KeyPair
	// Hosts holds the hosts and wildcards that objects name.
	Hosts map[string]Owners

	// The rest is set only for a VIP.

	// Hosted makes the node a candidate host of the Service, which is what gets it a
	// certificate. Advertised asks for the VIP's traffic, and Granted admits it.
	Hosted, Advertised, Granted bool
	// Taking is set while it is active, and the tailnet has been told.
	Taking bool
	// Standby is set while it is not granted here, and another node serves it.
	Standby bool
	// Published holds the addresses while this replica or another is taking their traffic.
	Published []netip.Addr
}

// IsVIP reports whether the Site is not the node's own.
func (s *Site) IsVIP() bool { return s.VIP != VIP{} }

// Active reports whether the node has asked for the VIP's traffic and may take it.
func (s *Site) Active() bool { return s.Advertised && s.Granted }

// Serves reports whether anything at the Site has a backend to go to.
func (s *Site) Serves() bool {
	for _, l := range s.Listeners {
		if l.Open && slices.ContainsFunc(l.Rules, PlannedRule.answers) {
			return true
		}
	}
	return slices.ContainsFunc(s.Forwards, func(f PlannedForward) bool { return len(f.Addrs) > 0 })
}

func (s *Site) lacksCertificate() bool {
	return slices.ContainsFunc(s.Listeners, func(l Listener) bool { return !l.Open })
}

func (r PlannedRule) answers() bool { return len(r.Addrs) > 0 || r.Content != "" }

func (s *Site) lookup(proto Protocol, port uint16) Verdict {
	if l := s.Listener(port); l != nil && proto == TCP {
		if !l.Open {
			return Verdict{Action: Refuse}
		}
		return Verdict{Action: Serve}
	}
	for _, port := range [...]uint16{port, 0} {
		key := Forward{Protocol: proto, Port: port}
		i, ok := slices.BinarySearchFunc(s.Forwards, key, func(f PlannedForward, key Forward) int {
			return compareForwards(f.Forward, key)
		})
		if ok {
			return Verdict{Action: Relay, Forward: &s.Forwards[i]}
		}
	}
	return Verdict{Action: Refuse}
}

// Whole returns a Forward that stands for the whole address, or nil. Every source that
// forwards all UDP ports does the same for TCP.
func (s *Site) Whole() *PlannedForward {
	if i := slices.IndexFunc(s.Forwards, func(f PlannedForward) bool { return f.Protocol == UDP && f.Port == 0 }); i >= 0 {
		return &s.Forwards[i]
	}
	return nil
}

// Listener returns the HTTP listener on port, or nil.
func (s *Site) Listener(port uint16) *Listener {
	for i := range s.Listeners {
		if s.Listeners[i].Port == port {
			return &s.Listeners[i]
		}
	}
	return nil
}

// DefaultHost is the host of a client that names none. A plain VIP has no name on
// the tailnet, so there it is the first that has a certificate.
func (s *Site) DefaultHost() string {
	if s.VIP.Addr.IsValid() && !s.Certified(s.FQDN) {
		for _, host := range slices.Sorted(maps.Keys(s.Certificates)) {
			if host[0] != '*' {
				return host
			}
		}
	}
	return s.FQDN
}

// Certified reports whether some name that matches host has a certificate.
func (s *Site) Certified(host string) bool {
	if _, ok := s.Certificates[host]; ok {
		return true
	}
	if _, ok := s.Certificates[Wildcard(host)]; ok || host != "" && host[0] != '*' {
		return ok
	}
	for have := range s.Certificates {
		if HostsOverlap(have, host) {
			return true
		}
	}
	return false
}
