// Package exposure is the model that every other package shares. A [Spec] says
// what to expose, [Compile] joins it with what the tailnet grants and what DNS
// answers, and the resulting [Plan] is all that an engine may admit.
//
// The package does no I/O and starts no goroutines. Its values are never
// changed once they have been handed on.
package exposure

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// Protocol is a transport protocol.
type Protocol string

// The protocols that can be forwarded.
const (
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)

// ProxyProtocol is the version of the PROXY header that a TCP backend gets.
type ProxyProtocol string

// The PROXY protocol versions. The zero value sends no header.
const (
	ProxyV1 ProxyProtocol = "v1"
	ProxyV2 ProxyProtocol = "v2"
)

// DefaultHostname names a node that nothing else has named.
const DefaultHostname = "tsappliance"

// Spec is what the user wants exposed.
type Spec struct {
	// Hostname and Tags name the node, unless its Config does.
	Hostname string
	Tags     []string
	// DefaultHostname is for a node that has no name yet. It must not rename one
	// when objects come and go.
	DefaultHostname string
	// DefaultTags are for a key that must have tags, when no others are given.
	DefaultTags []string

	Forwards     []Forward
	Routes       []Route
	Rules        []Rule
	Certificates []Certificate
	Hosts        []NamedHost
	// KeepRoutes adds the subnet routes that the node had when it last ran.
	KeepRoutes bool
	// Services are those that a proxy group defines.
	Services []Service
	// Resources are the objects that the Spec was asked to expose.
	Resources []Resource

	// Revision lets a source tell which of its Specs a Report is about.
	Revision uint64
	// Incomplete is set until the source has seen enough to say anything.
	Incomplete bool
	// Provisional is set while nothing is accepted, and an object that may bring
	// tags is missing or refused.
	Provisional bool
	// Problems are those that the source found while it made the Spec.
	Problems []Problem
}

// Resource is an object that is meant to be exposed, served or not.
type Resource struct {
	Kind string
	// Object is as in Origin.
	Object string
}

// Forward sends one port of a Site, or all of them, to a backend.
type Forward struct {
	Origin Origin
	VIP    VIP
	// Rank settles a conflict with a Rule: the lower wins.
	Rank     int
	Protocol Protocol
	// Port 0 stands for every port that no other Forward names.
	Port          uint16
	Backend       Backend
	ProxyProtocol ProxyProtocol
}

// Route makes the node a router for a prefix. The two default routes make it
// an exit node.
type Route struct {
	Origin Origin
	Prefix netip.Prefix
}

// ExitRoutes returns the routes of an exit node.
func ExitRoutes(origin Origin) []Route {
	return []Route{
		{origin, netip.PrefixFrom(netip.IPv4Unspecified(), 0)},
		{origin, netip.PrefixFrom(netip.IPv6Unspecified(), 0)},
	}
}

// Backend is a set of interchangeable endpoints.
type Backend []Endpoint

// Endpoint is an address or a DNS name, and a port. Port 0 keeps the port that
// the client dialled.
type Endpoint struct {
	Host Host
	Port uint16
}

func (t Endpoint) String() string {
	if t.Port == 0 {
		return t.Host.String()
	}
	return net.JoinHostPort(t.Host.String(), strconv.Itoa(int(t.Port)))
}

// MarshalText writes the endpoint as HOST:PORT.
func (t Endpoint) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (t *Endpoint) UnmarshalText(text []byte) (err error) {
	if host, err := ParseHost(string(text)); err == nil {
		*t = Endpoint{Host: host}
		return nil
	}
	*t, err = ParseEndpoint(string(text))
	return err
}

// Host holds either an address or a DNS name.
type Host struct {
	Addr netip.Addr
	Name string
}

func (h Host) String() string {
	if h.Addr.IsValid() {
		return h.Addr.String()
	}
	return h.Name
}

// Names returns the DNS names that the Spec needs resolved, sorted.
func (s Spec) Names() []string {
	var names []string
	for _, f := range s.Forwards {
		names = f.Backend.appendNames(names)
	}
	for _, r := range s.Rules {
		names = r.Upstream.Backend.appendNames(names)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (b Backend) appendNames(names []string) []string {
	for _, t := range b {
		if t.Host.Name != "" {
			names = append(names, t.Host.Name)
		}
	}
	return names
}
