package exposure

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
)

// PlannedSite is all that is served at one address: the node's own, or a VIP.
// Nothing that arrives for one is ever matched against another.
type PlannedSite struct {
	VIP   VIP
	State VIPState
	// FQDN is the name that the tailnet certifies: a Service's, or else the node's.
	// Aliases are short names that stand for it.
	FQDN    string
	Aliases []string
	Addrs   []netip.Addr
	// Published holds a VIP's addresses while this replica or another is taking their traffic.
	Published []netip.Addr
	// Streams are those that an engine carries, sorted by protocol and port.
	Streams []PlannedStream
	// Listeners are the ports that serve answers on, sorted. They win over a Stream of all ports.
	Listeners []PlannedListener
	// Certificates are keyed by host or wildcard.
	Certificates map[string]KeyPair
	// Hosts holds the hosts and wildcards that objects name.
	Hosts map[string]Owners
	// Guards hold on every Listener.
	Guards []Guard
	// Logins are in order of precedence, among those for one host.
	Logins map[LoginPath][]Login

	serves, hasVirtualHost bool
}

// StreamID is the same in every Plan for as long as one object exposes one port.
type StreamID struct {
	Object   string
	Protocol Protocol
	Port     uint16
}

// PlannedStream is a Stream that has its port.
type PlannedStream struct {
	Stream
	StreamID
}

// Admits reports whether the Stream takes flows from src.
func (s *Stream) Admits(src netip.Addr) bool { return s.Allow == nil || within(s.Allow, src) }

func compareStreams(a, b StreamID) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
}

// PlannedListener is a TCP port on which serve answers.
type PlannedListener struct {
	Port uint16
	TLS  bool
	// Open is false for a TLS port that has no certificate yet.
	Open bool
	// Funnel is set if something on it is open to the internet.
	Funnel bool
	// InCluster is set if something on it is served on the host's own address.
	InCluster bool
	// Hosts are the port's virtual hosts. There is at least one.
	Hosts []PlannedHost
	// Rules are those of all its Hosts.
	Rules []PlannedRule
	// Streams has one if that takes the whole port, whatever name a client asks for.
	Streams []PlannedStream
}

// PlannedRule is a Rule with the node's name spelt in full.
type PlannedRule struct {
	Rule
	// Implied and Optional are those of the Listener that it came from.
	Implied, Optional bool
}

// RuleID is the same in every Plan for as long as one object has a rule for the same requests.
type RuleID struct {
	Object, Host string
	Match        Match
}

// ID tells the Rule from the others on its port.
func (r Rule) ID() RuleID { return RuleID{r.Origin.Object, r.Host, r.Match} }

// IsVIP reports whether the Site is not the node's own.
func (s *PlannedSite) IsVIP() bool { return s.VIP != VIP{} }

// Serves reports whether anything at the Site has a backend to go to, or an answer of its own.
func (s *PlannedSite) Serves() bool { return s.serves }

func (s *PlannedSite) lacksCertificate() bool {
	return slices.ContainsFunc(s.Listeners, func(l PlannedListener) bool { return !l.Open })
}

// stream returns the Stream that an engine has for a port, or nil.
func (s *PlannedSite) stream(proto Protocol, port uint16) *PlannedStream {
	i, found := slices.BinarySearchFunc(s.Streams, StreamID{Protocol: proto, Port: port}, func(s PlannedStream, id StreamID) int {
		return compareStreams(s.StreamID, id)
	})
	if !found {
		return nil
	}
	return &s.Streams[i]
}

// Relays reports whether an engine has a Stream for a port.
func (s *PlannedSite) Relays(proto Protocol, port uint16) bool { return s.stream(proto, port) != nil }

// Whole returns a Stream that stands for the whole address, or nil. Every source that
// forwards all UDP ports does the same for TCP.
func (s *PlannedSite) Whole() *PlannedStream { return s.stream(UDP, 0) }

// Listener returns the one on port, or nil.
func (s *PlannedSite) Listener(port uint16) *PlannedListener {
	for i := range s.Listeners {
		if s.Listeners[i].Port == port {
			return &s.Listeners[i]
		}
	}
	return nil
}

// DefaultHost is the host of a client that names none. A plain VIP has no name on
// the tailnet, so there it is the first that has a certificate.
func (s *PlannedSite) DefaultHost() string {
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
func (s *PlannedSite) Certified(host string) bool {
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

// Run is Streams on consecutive ports, from the first's to LastPort, that were written as one range.
type Run struct {
	*PlannedStream
	LastPort uint16
}

// Runs returns the Site's Streams in their order, with each range joined.
func (s *PlannedSite) Runs() (runs []Run) {
	for i := range s.Streams {
		stream := &s.Streams[i]
		if last := len(runs) - 1; last >= 0 && runs[last].continuesWith(stream) {
			runs[last].LastPort = stream.Port
		} else {
			runs = append(runs, Run{stream, stream.Port})
		}
	}
	return runs
}

func (r Run) continuesWith(next *PlannedStream) bool {
	return r.InRange && next.Origin == r.Origin && next.Protocol == r.Protocol && next.Port == r.LastPort+1 &&
		slices.Equal(next.Backends, r.Backends)
}
