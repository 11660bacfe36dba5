package exposure

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Endpoint is an address or a DNS name, and a port. Port 0 keeps the port that
// the client dialled.
type Endpoint struct {
	Host Host
	Port uint16
}

// EndpointAt returns the Endpoint that is one address.
func EndpointAt(addr netip.AddrPort) Endpoint { return Endpoint{Host{Addr: addr.Addr()}, addr.Port()} }

// socketZone starts the zone of an address that stands for a Unix socket. ParseHost
// refuses it, so no manifest can name one.
const socketZone = "\x00"

// SocketPath returns the path of the Unix socket that addr stands for, if it does. As an
// address, a socket passes through every table that endpoints do.
func SocketPath(addr netip.Addr) (path string, ok bool) {
	return strings.CutPrefix(addr.Zone(), socketZone)
}

// ParseSocket reads unix:PATH.
func ParseSocket(text string) (Endpoint, error) {
	const longest = 107 // Linux's
	path := strings.TrimPrefix(strings.TrimPrefix(text, "unix:"), "//")
	if !strings.HasPrefix(path, "/") || len(path) > longest {
		return Endpoint{}, Mistakef("%q is not a socket's absolute path", text).Cure("write one such as unix:/run/app.sock, of up to %d bytes", longest)
	}
	return Endpoint{Host{Addr: netip.IPv6Loopback().WithZone(socketZone + path)}, 1}, nil
}

// IsSocket reports whether text is meant as unix:PATH, and not as a host of that name with a port.
func IsSocket(text string) bool {
	rest, ok := strings.CutPrefix(text, "unix:")
	return ok && strings.Trim(rest, "0123456789") != ""
}

func (e Endpoint) String() string {
	if path, ok := SocketPath(e.Host.Addr); ok {
		return "unix:" + path
	}
	if e.Port == 0 {
		return e.Host.String()
	}
	return net.JoinHostPort(e.Host.String(), strconv.Itoa(int(e.Port)))
}

// MarshalText writes the endpoint as HOST:PORT.
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (e *Endpoint) UnmarshalText(text []byte) (err error) {
	if IsSocket(string(text)) {
		*e, err = ParseSocket(string(text))
		return err
	}
	if host, err := ParseHost(string(text)); err == nil {
		*e = Endpoint{Host: host}
		return nil
	}
	*e, err = ParseEndpoint(string(text))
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

// PoolID names a Pool in every Spec that has it, whatever its endpoints.
type PoolID string

// Pool is a set of interchangeable endpoints. It may be empty.
type Pool struct {
	Endpoints []Endpoint
	Author    Author
	// Pods is set if they are a Service's pods, which come and go.
	Pods bool
	// ClusterIP is set if they are dialled in its place.
	ClusterIP Endpoint
	// Affinity, if set, keeps a client's address on one endpoint until it has been away for so long.
	Affinity time.Duration
	// Fence, if set, keeps the answers of DNS from leading to another namespace.
	Fence *Fence
	// Guess is set if the one endpoint's name is that of a Service which nothing defines.
	Guess Guess
}

// Guess is what to say, in place of advice about DNS, if a name does not resolve.
type Guess struct{ Mistake, Cure string }

// Equal minds the order of endpoints.
func (p Pool) Equal(other Pool) bool {
	return p.Author == other.Author && p.Pods == other.Pods && p.ClusterIP == other.ClusterIP && p.Affinity == other.Affinity &&
		p.Fence == other.Fence && p.Guess == other.Guess && slices.Equal(p.Endpoints, other.Endpoints)
}

func (p Pool) hasClusterIP() bool { return p.ClusterIP != Endpoint{} }

// Pools holds each Pool once, however many rules name it.
type Pools map[PoolID]Pool

// Set adds a Pool, or replaces it.
func (p *Pools) Set(id PoolID, pool Pool) PoolID {
	if *p == nil {
		*p = Pools{}
	}
	(*p)[id] = pool
	return id
}

// Add is AddBy for the admin's own words.
func (p *Pools) Add(endpoints ...Endpoint) PoolID { return p.AddBy(ByAdmin, endpoints...) }

// AddBy returns the ID of a Pool whose endpoints never change. Of several authors, the least trusted counts.
func (p *Pools) AddBy(author Author, endpoints ...Endpoint) PoolID {
	id := PoolID(joinEndpoints(endpoints, len(endpoints)))
	return p.Set(id, Pool{Endpoints: endpoints, Author: max(author, (*p)[id].Author)})
}

// Names returns the DNS names that need resolving, sorted.
func (p Pools) Names() []string {
	var names []string
	for _, pool := range p {
		for _, e := range pool.Endpoints {
			if e.Host.Name != "" {
				names = append(names, e.Host.Name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Scheme is how an HTTP backend is spoken to.
type Scheme string

// The schemes.
const (
	HTTP  Scheme = "http"
	H2C   Scheme = "h2c"
	HTTPS Scheme = "https"
)

// Backend is a Pool, and how to speak to it.
type Backend struct {
	// Pool is empty for one that cannot be used. Its share of the requests gets 500.
	Pool PoolID
	// Weight is its share among several.
	Weight uint32
	// The rest is for HTTP.
	Scheme Scheme
	TLS    BackendTLS
	Cookie AffinityCookie
	// Service and Port are as the object names them, for Variables.
	Service string
	Port    uint16
	// Edits, if set, follow the Rule's. Only their headers and host count.
	Edits *Edits
	// Canary is set for the second of two that share no weights.
	Canary *Canary
}

// Weighted returns the index of the Backend that a random or hashed number falls to.
func Weighted(backends []Backend, number uint64) int {
	var total uint64
	for _, b := range backends {
		total += uint64(b.Weight)
	}
	number %= max(total, 1)
	for i, b := range backends {
		if number < uint64(b.Weight) {
			return i
		}
		number -= uint64(b.Weight)
	}
	return 0
}

// AffinityCookie, if it has a Name, keeps a browser on one endpoint.
type AffinityCookie struct {
	Name, Path, Domain, SameSite string
	// MaxAge is in seconds. With none, the cookie lasts for the browser's session.
	MaxAge int
	Secure bool
}

// BackendTLS says how an HTTPS backend is verified. With neither CA nor Public, it is not.
type BackendTLS struct {
	ServerName string
	CA         string // PEM
	// Public trusts the system's authorities.
	Public bool
	// AltNames, separated by spaces, stand in for ServerName. The certificate must have one.
	AltNames string
	// Client is shown to a backend that asks for a certificate.
	Client KeyPair
	// LongestChain, if set, bounds the certificates from the backend's to the authority's.
	LongestChain int
	// MinVersion and MaxVersion are those of crypto/tls, or zero.
	MinVersion, MaxVersion uint16
}

// PlannedPool is a Pool with its names resolved.
type PlannedPool struct {
	Pool
	ID PoolID
	// Addrs is sorted, and empty while the Pool has no address.
	Addrs []netip.AddrPort
	// Named is set if Addrs come from DNS. IPv6 is then only a fallback, so that a backend sees one source.
	Named bool
	// Down says why no endpoint answers, if none does.
	Down string
	// problems have no origin. Each user of the Pool reports them as its own.
	problems []Problem
	// These are those of the Facts, unless the Pool may lead to the admin port.
	adminPort  uint16
	adminAddrs []netip.AddrPort
}

func planPool(id PoolID, pool Pool, facts Facts) *PlannedPool {
	planned := &PlannedPool{Pool: pool, ID: id}
	for _, e := range pool.Endpoints {
		addrs := []netip.Addr{e.Host.Addr}
		if e.Host.Name != "" {
			planned.Named = true
			addrs = planned.lookup(e.Host.Name, facts.DNS[e.Host.Name])
		}
		for _, addr := range addrs {
			// DNS filters answer 0.0.0.0, which the kernel takes to mean loopback.
			if isUnicast(addr.Unmap()) {
				planned.Addrs = append(planned.Addrs, netip.AddrPortFrom(addr.Unmap(), e.Port))
			}
		}
	}
	slices.SortFunc(planned.Addrs, netip.AddrPort.Compare)
	planned.Addrs = slices.Compact(planned.Addrs)
	planned.confine(facts)
	if len(planned.Addrs) > 0 && !slices.ContainsFunc(planned.Addrs, func(addr netip.AddrPort) bool { return facts.Down[addr] == "" }) {
		planned.Down = facts.Down[planned.Addrs[0]]
	}
	return planned
}

func (p *PlannedPool) lookup(name string, answer Answer) []netip.Addr {
	if len(answer.Addrs) > 0 && !slices.ContainsFunc(answer.Addrs, isUnicast) {
		answer = Answer{Err: fmt.Sprintf("%s is not the address of a host", answer.Addrs[0])}
	}
	switch {
	case answer.Err == "":
	case len(answer.Addrs) > 0:
		p.problems = append(p.problems, NewProblem(Origin{}, BackendStale,
			fmt.Sprintf("resolve %s: %s, so its last known addresses are in use", name, answer.Err), "check the DNS server"))
	case p.Guess != Guess{}:
		p.problems = append(p.problems, NewProblem(Origin{}, BackendUnresolved,
			fmt.Sprintf("%s, and DNS does not give the name either: %s", p.Guess.Mistake, answer.Err), p.Guess.Cure))
	default:
		p.problems = append(p.problems, NewProblem(Origin{}, BackendUnresolved,
			fmt.Sprintf("resolve %s: %s", name, answer.Err), "check the backend's name and the DNS server"))
	}
	return answer.Addrs
}

// usePools plans the Pools that an accepted rule or stream names, and reports whether any has an address.
func (c *compiler) usePools(origin Origin, backends []Backend) (hasAddress bool) {
	for _, b := range backends {
		pool := c.plan.Pools[b.Pool]
		if pool == nil {
			pool = planPool(b.Pool, c.pools[b.Pool], c.facts)
			c.plan.Pools[b.Pool] = pool
		}
		for _, p := range pool.problems {
			p.Origin = origin
			c.report(p)
		}
		if pool.Down != "" {
			c.report(NewProblem(origin.Whole(), BackendDown, fmt.Sprintf("the backend %s does not answer: %s", pool.ID, pool.Down),
				"check that it runs and listens on that port, and that no network policy is in the way"))
		}
		hasAddress = hasAddress || len(pool.Addrs) > 0 || pool.hasClusterIP()
	}
	return hasAddress
}
