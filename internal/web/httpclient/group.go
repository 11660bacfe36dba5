package httpclient

import (
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// maxDials bounds the endpoints that one request tries to connect to.
const maxDials = 4

// Group is the endpoints of one Backend.
type Group struct {
	client  *Client
	scheme  exposure.Scheme
	tls     *tls.Config // nil for plain HTTP
	members atomic.Pointer[members]
	rush    *rush
}

// members is a Group's endpoints at one moment. It is never changed.
type members struct {
	pool *exposure.PlannedPool
	// endpoints are in the order of the Pool's addresses, so IPv4 comes first.
	endpoints []*endpoint
	// preferred counts those of the family that is used while any of it answers.
	preferred int
	byToken   map[string]*endpoint
}

func newGroup(c *Client, key groupKey) *Group {
	g := &Group{client: c, scheme: key.scheme, rush: newRush(key.scheme == exposure.HTTPS)}
	if key.scheme == exposure.HTTPS {
		g.tls = tlsConfig(key.tls)
	}
	g.members.Store(new(members))
	return g
}

func (m *members) at(addr netip.AddrPort) *endpoint {
	i, found := slices.BinarySearchFunc(m.endpoints, addr, func(e *endpoint, addr netip.AddrPort) int { return e.addr.Compare(addr) })
	if !found {
		return nil
	}
	return m.endpoints[i]
}

func (g *Group) follow(pool *exposure.PlannedPool) {
	last := g.members.Load()
	if last.pool == pool {
		return
	}
	next := &members{pool: pool, byToken: make(map[string]*endpoint, len(pool.Addrs))}
	for _, addr := range pool.Addrs {
		e := last.at(addr)
		if e == nil {
			e = newEndpoint(g, pool.ID, addr)
		}
		next.endpoints, next.byToken[e.token] = append(next.endpoints, e), e
		if !pool.Named || addr.Addr().Is4() == pool.Addrs[0].Addr().Is4() {
			next.preferred++
		}
	}
	g.members.Store(next)
	for _, e := range last.endpoints {
		if next.byToken[e.token] == nil {
			e.retire()
		}
	}
}

// IsEmpty reports whether there is no endpoint to go to.
func (g *Group) IsEmpty() bool { return len(g.members.Load().endpoints) == 0 }

// choose returns nil if every endpoint has been tried.
func (g *Group) choose(call *Call, tried []*endpoint) *endpoint {
	m := g.members.Load()
	if e := m.byToken[call.Token]; e != nil && !e.down.Load() && !slices.Contains(tried, e) {
		return e
	}
	if e := m.hashed(call.Key, tried); e != nil {
		return e
	}
	if len(tried) == 0 && m.pool.Affinity == 0 && m.preferred > 0 {
		if e := lessBusyOfTwo(m.endpoints[:m.preferred]); !e.down.Load() {
			return e
		}
	}
	var candidates []*endpoint
	for _, addr := range g.client.dialer.Order(m.pool, m.pool.Addrs, call.Client) {
		if e := m.at(addr); !slices.Contains(tried, e) {
			candidates = append(candidates, e)
		}
	}
	if i := slices.IndexFunc(candidates, func(e *endpoint) bool { return !e.down.Load() }); i >= 0 {
		return candidates[i]
	} else if len(candidates) > 0 {
		return candidates[0]
	}
	return nil
}

// hashed returns the endpoint that ranks first for a key, or nil. Each process finds the same, and
// an endpoint that comes or goes moves only its own share of the keys.
func (m *members) hashed(key string, tried []*endpoint) (best *endpoint) {
	if key == "" {
		return nil
	}
	sum := sha256.Sum256([]byte(key))
	seed, highest := binary.BigEndian.Uint64(sum[:]), uint64(0)
	for _, e := range m.endpoints[:m.preferred] {
		rank := rand.NewPCG(seed, e.seed).Uint64()
		if rank >= highest && !e.down.Load() && !slices.Contains(tried, e) {
			best, highest = e, rank
		}
	}
	return best
}

// Has reports whether a token is that of an endpoint which answers.
func (g *Group) Has(token string) bool {
	e := g.members.Load().byToken[token]
	return e != nil && !e.down.Load()
}

// HasClientAffinity reports whether its Pool keeps each client on one endpoint.
func (g *Group) HasClientAffinity() bool { return g.members.Load().pool.Affinity > 0 }

func lessBusyOfTwo(endpoints []*endpoint) *endpoint {
	if len(endpoints) == 1 {
		return endpoints[0]
	}
	i, distance := rand.IntN(len(endpoints)), 1+rand.IntN(len(endpoints)-1)
	first, second := endpoints[i], endpoints[(i+distance)%len(endpoints)]
	if first.down.Load() || !second.down.Load() && second.busy.Load() < first.busy.Load() {
		return second
	}
	return first
}

func (g *Group) hasOtherThan(e *endpoint) bool {
	return slices.ContainsFunc(g.members.Load().endpoints, func(other *endpoint) bool { return other != e && !other.down.Load() })
}

// Do sends a request, and returns once the answer's header is in call.Response. Either way,
// Finish must follow.
//
// A request that found no connection goes to another endpoint. One that was sent is sent once
// more at most, on a new connection, and only if that cannot make anything happen twice.
func (g *Group) Do(call *Call) error {
	call.group = g
	var tried []*endpoint
	err := backend.ErrNoAddress
	for len(tried) < maxDials {
		e := call.Session.endpointIn(g)
		if e == nil || len(tried) > 0 {
			e = g.choose(call, tried)
		}
		if e == nil && call.resent && len(tried) == 1 && !call.lastFailedToDial {
			e = tried[0] // it is the only one
		}
		if e == nil {
			break
		}
		tried = append(tried, e)
		err = e.send(call)
		if cause := call.noteAnswered(); cause != nil {
			return cause
		}
		if err == nil || !call.lastFailedToDial && (call.resent || !call.mayResend(err)) {
			return err
		}
		call.resent = call.resent || !call.lastFailedToDial
		call.release()
	}
	return err
}
