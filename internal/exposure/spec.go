// Package exposure is the model that every other package shares. A [Spec] says
// what to expose, [Placement.Assign] divides that among nodes, [Compile] joins one node's part with what the tailnet grants and what DNS
// answers, and the resulting [Plan] is all that an engine may admit.
//
// The package does no I/O and starts no goroutines. Its values are never
// changed once they have been handed on.
package exposure

import (
	"net/netip"
	"slices"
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

// Spec is what the user wants exposed. A source makes one, with its Objects. [Placement.Assign] makes
// one for each node of those of all sources, and only such a one is compiled.
type Spec struct {
	// Node has, from a source, what the admin's own settings put on the home node.
	Node
	// Objects are oldest first.
	Objects []Object
	Pools   Pools
	// Supplied certificates serve each host that they cover and that has no other.
	Supplied []Supplied
	// Services are those that a proxy group defines.
	Services []Service
	// GivesServices is set if Objects may ask for Services of their own.
	GivesServices bool
	// Resources are the objects that the Spec was asked to expose.
	Resources []Resource

	// Revision lets a source tell which of its Specs a Report is about.
	Revision uint64
	// Incomplete is set until the source has seen enough to say anything.
	Incomplete bool
	// Inventory tells an object that has gone from one that only seems to have.
	Inventory Inventory
	// Problems are those that the source found while it made the Spec.
	Problems []Problem
}

// Node is one machine on the tailnet, and all that it exposes.
type Node struct {
	// Hostname and Tags name the node, unless its Config does.
	Hostname string
	Tags     []string
	// NamedBy is where an object asks for Hostname, if one does. Alias is another name by which rules may call the node.
	NamedBy Origin
	Alias   string
	// DefaultHostname is for a node that has no name yet. It must not rename one
	// when objects come and go.
	DefaultHostname string
	// DefaultTags are for a key that must have tags, when no others are given.
	DefaultTags []string
	// AskedTags has an entry for each object that asks for tags.
	AskedTags []AskedTags
	// TagLimit is for an app's node.
	TagLimit TagLimit
	// Provisional is set while nothing is accepted, and an object that may bring
	// tags is missing or refused.
	Provisional bool

	// Sites never share a VIP.
	Sites  []Site
	Routes []Route
	// KeepRoutes adds the subnet routes that the node had when it last ran.
	KeepRoutes bool
	Outbound   Outbound
	// Joining is that of an app's holder.
	Joining Joining
	// Logins are filled in by Assign.
	Logins []NamedLogin
}

// Site is what is asked for at one address: the node's own, or a VIP.
type Site struct {
	VIP VIP
	// Listeners are in order of precedence. Several may share a port.
	Listeners    []Listener
	Certificates []Certificate
	Hosts        []NamedHost
	// Guards are those of the rules that are on no Listener.
	Guards []Guard
}

// Expose adds what part holds to the Site of each VIP, or with none to the node's own.
func (n *Node) Expose(part Site, vips ...VIP) {
	for _, vip := range orOwnAddress(vips) {
		i := slices.IndexFunc(n.Sites, func(s Site) bool { return s.VIP == vip })
		if i < 0 {
			i = len(n.Sites)
			n.Sites = append(n.Sites, Site{VIP: vip})
		}
		site := &n.Sites[i]
		site.Listeners = append(site.Listeners, part.Listeners...)
		site.Certificates = append(site.Certificates, part.Certificates...)
		site.Hosts = append(site.Hosts, part.Hosts...)
		site.Guards = append(site.Guards, part.Guards...)
	}
}

// HasListener reports whether some Listener of any Site meets a condition.
func (n Node) HasListener(meets func(Listener) bool) bool {
	return slices.ContainsFunc(n.Sites, func(s Site) bool { return slices.ContainsFunc(s.Listeners, meets) })
}

// Listens reports whether any port is asked for.
func (n Node) Listens() bool { return n.HasListener(func(Listener) bool { return true }) }

// Serves reports whether the node has a route, egress, or a Listener that does more than deny.
func (n Node) Serves() bool {
	return len(n.Routes) > 0 || n.Outbound.Uses() || n.HasListener(Listener.Serves)
}

// Kind is what a Listener speaks.
type Kind string

// The kinds. The first two have Rules, and the others Streams.
const (
	KindHTTP  Kind = "http"
	KindHTTPS Kind = "https"
	KindTLS   Kind = "tls"
	KindTCP   Kind = "tcp"
	KindUDP   Kind = "udp"
)

// Listener is a port, and what one object serves on it.
type Listener struct {
	// Port 0 stands for every TCP or UDP port that no other Listener names.
	Port    uint16
	Kind    Kind
	Rules   []Rule
	Streams []Stream
	// VirtualHost is nil for one that shares its port's. One that has its own holds the port even with no rule or stream.
	VirtualHost *VirtualHost

	// A source cannot settle the next three itself, since only the tailnet knows the
	// node's names and certificates.

	// Optional marks one that is wanted only if it has a certificate. Losing it is no Problem.
	Optional bool
	// Implied marks one whose rules the user did not spell out. They yield to all others.
	Implied bool
	// Except leaves out the rules for these hosts, however a rule spells them.
	Except []string
}

func (l Listener) isTLS() bool { return l.Kind == KindHTTPS || l.Kind == KindTLS }

// Serves reports whether the Listener does more than deny.
func (l Listener) Serves() bool {
	return l.VirtualHost != nil || len(l.Streams) > 0 || slices.ContainsFunc(l.Rules, func(r Rule) bool { return !r.Denies() })
}

// Stream carries whole connections, or UDP sessions, to a backend.
type Stream struct {
	Origin Origin
	// Host and TerminateTLS are for a Listener of the kind TLS. A Stream with a Host takes only the clients that ask for it.
	Host         string
	TerminateTLS bool
	// Allow, unless it is nil, holds the only sources that are admitted.
	Allow []netip.Prefix
	// Audience, if set, is for WithAudiences. Until then, Allow is empty.
	Audience *Audience
	Reach    Reach
	// Publishable is set if Funnel may be switched on or off. The Stream is then carried in
	// one way either way, so that the switch leaves the tailnet's connections open.
	Publishable bool
	// IsIncidental marks one that is no reason for the appliance to be ready.
	IsIncidental bool
	// InRange marks one of the ports of a range.
	InRange       bool
	ProxyProtocol ProxyProtocol
	Backends      []Backend
}

// Forward returns a Listener that sends a port to one Pool. Only TCP gets the PROXY header.
func Forward(origin Origin, proto Protocol, port uint16, to PoolID, proxy ProxyProtocol) Listener {
	stream := Stream{Origin: origin, Backends: []Backend{{Pool: to}}}
	if proto == TCP {
		stream.ProxyProtocol = proxy
	}
	return Listener{Port: port, Kind: Kind(proto), Streams: []Stream{stream}}
}

// ForwardAll returns the Listeners that send every TCP and UDP port to one Pool.
func ForwardAll(origin Origin, to PoolID, proxy ProxyProtocol) []Listener {
	return []Listener{Forward(origin, TCP, 0, to, proxy), Forward(origin, UDP, 0, to, proxy)}
}

// Resource is an object that is meant to be exposed, served or not.
type Resource struct {
	Kind string
	// Object is as in Origin.
	Object string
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

// RedirectToHTTPS sends port 80 to port 443 at each Site that has the second and not the first.
func (n *Node) RedirectToHTTPS(origin Origin) {
	n.Sites = slices.Clone(n.Sites)
	for i, site := range n.Sites {
		secure := slices.ContainsFunc(site.Listeners, func(l Listener) bool { return l.Port == 443 && l.isTLS() })
		taken := slices.ContainsFunc(site.Listeners, func(l Listener) bool { return l.Port == 80 && l.Kind != KindUDP })
		if secure && !taken {
			rule := Rule{Origin: origin, Match: Match{Kind: Prefix, Path: "/"}, Action: ToHTTPS{KeepMethod: true}}
			n.Sites[i].Listeners = append(slices.Clip(site.Listeners), Listener{Port: 80, Kind: KindHTTP, Rules: []Rule{rule}})
		}
	}
}
