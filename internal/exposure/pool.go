package exposure

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// Endpoint is an address or a DNS name, and a port. Port 0 keeps the port that
// the client dialled.
type Endpoint struct {
	Host Host
	Port uint16
}

// EndpointAt returns the Endpoint that is one address.
func EndpointAt(addr netip.AddrPort) Endpoint { return Endpoint{Host{Addr: addr.Addr()}, addr.Port()} }

func (e Endpoint) String() string {
	if e.Port == 0 {
		return e.Host.String()
	}
	return net.JoinHostPort(e.Host.String(), strconv.Itoa(int(e.Port)))
}

// MarshalText writes the endpoint as HOST:PORT.
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (e *Endpoint) UnmarshalText(text []byte) (err error) {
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
}

// Equal minds the order of endpoints.
func (p Pool) Equal(other Pool) bool { return slices.Equal(p.Endpoints, other.Endpoints) }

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

// Add returns the ID of a Pool whose endpoints never change.
func (p *Pools) Add(endpoints ...Endpoint) PoolID {
	return p.Set(PoolID(joinEndpoints(endpoints, len(endpoints))), Pool{Endpoints: endpoints})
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
	Pool PoolID
	// Scheme and TLS are for HTTP.
	Scheme Scheme
	TLS    BackendTLS
}

// BackendTLS says how an HTTPS backend is verified. With neither CA nor Public, it is not.
type BackendTLS struct {
	ServerName string
	CA         string // PEM
	// Public trusts the system's authorities.
	Public bool
}

// PlannedPool is a Pool with its names resolved.
type PlannedPool struct {
	Pool
	ID PoolID
	// Addrs is sorted, and empty while the Pool has no address.
	Addrs []netip.AddrPort
	// problems have no origin. Each user of the Pool reports them as its own.
	problems []Problem
}

func planPool(id PoolID, pool Pool, dns map[string]Answer) *PlannedPool {
	planned := &PlannedPool{Pool: pool, ID: id}
	for _, e := range pool.Endpoints {
		addrs := []netip.Addr{e.Host.Addr}
		if e.Host.Name != "" {
			addrs = planned.lookup(e.Host.Name, dns[e.Host.Name])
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
	default:
		p.problems = append(p.problems, NewProblem(Origin{}, BackendUnresolved,
			fmt.Sprintf("resolve %s: %s", name, answer.Err), "check the backend's name and the DNS server"))
	}
	return answer.Addrs
}

func (p *PlannedPool) hasNames() bool {
	return slices.ContainsFunc(p.Endpoints, func(e Endpoint) bool { return e.Host.Name != "" })
}

// usePools plans the Pools that an accepted rule or stream names, and reports whether any has an address.
func (c *compiler) usePools(origin Origin, backends []Backend) (hasAddress bool) {
	for _, b := range backends {
		pool := c.plan.Pools[b.Pool]
		if pool == nil {
			pool = planPool(b.Pool, c.pools[b.Pool], c.facts.DNS)
			c.plan.Pools[b.Pool] = pool
		}
		for _, p := range pool.problems {
			p.Origin = origin
			c.report(p)
		}
		hasAddress = hasAddress || len(pool.Addrs) > 0
	}
	return hasAddress
}
