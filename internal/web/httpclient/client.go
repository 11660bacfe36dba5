// Package httpclient carries HTTP requests to backends. It chooses an endpoint, keeps the
// connections and notices an endpoint that falls silent. HTTP/1.1 is written here, on the
// request's own goroutine; answers are parsed by net/http, and HTTP/2 is x/net's.
//
// A [Client] looks after its connections until the context of [Client.Run] ends.
package httpclient

import (
	"context"
	"maps"
	"slices"
	"sync"

	"golang.org/x/net/http2"
	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// A request that cannot be repeated gets a new connection, within this rate. Each leaves an
	// entry in the host's connection tracking for two minutes.
	freshPerSecond, freshBurst = 250, 16384
)

// Client holds the connections to all backends.
type Client struct {
	dialer *backend.Dialer
	memory *limit.Budget
	fresh  *rate.Limiter
	pace   pace
	// wide and narrow differ in the window of each answer.
	wide, narrow *http2.Transport //nolint:staticcheck // see newHTTP2

	mu     sync.Mutex
	groups map[groupKey]*Group
}

// groupKey is all that makes the connections of one Backend differ from another's.
type groupKey struct {
	pool   exposure.PoolID
	scheme exposure.Scheme
	tls    exposure.BackendTLS
}

// New returns a Client with no backends.
func New(dialer *backend.Dialer, memory *limit.Budget) *Client {
	return &Client{
		dialer: dialer, memory: memory, pace: usualPace, fresh: rate.NewLimiter(freshPerSecond, freshBurst),
		wide: newHTTP2(wideWindow), narrow: newHTTP2(narrowWindow), groups: map[groupKey]*Group{},
	}
}

// Group returns the endpoints of a Backend. They follow its Pool until Keep leaves the Group out.
func (c *Client) Group(b exposure.Backend, pool *exposure.PlannedPool) *Group {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := groupKey{b.Pool, b.Scheme, b.TLS}
	g := c.groups[key]
	if g == nil {
		g = newGroup(c, key)
		c.groups[key] = g
	}
	g.follow(pool)
	return g
}

// Follow gives each Group its Pool's present endpoints.
func (c *Client) Follow(pools map[exposure.PoolID]*exposure.PlannedPool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, g := range c.groups {
		g.follow(pools[key.pool])
	}
}

// Keep closes the connections of every other Group, as their requests end.
func (c *Client) Keep(used map[*Group]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, g := range c.groups {
		if used[g] {
			continue
		}
		delete(c.groups, key)
		for _, e := range g.members.Load().endpoints {
			e.retire()
		}
	}
}

// Run closes idle connections and probes endpoints until ctx ends.
func (c *Client) Run(ctx context.Context) {
	var probes sync.WaitGroup
	defer probes.Wait()
	slots := make(chan struct{}, maxProbes)
	for retry.Sleep(ctx, c.pace.tick, nil) {
		c.mu.Lock()
		groups := slices.Collect(maps.Values(c.groups))
		c.mu.Unlock()
		for _, g := range groups {
			endpoints := g.members.Load().endpoints
			for _, e := range endpoints {
				contain.Run(func() { e.closeIdle(c.memory.NearlyFull()) }, nil)
				if len(slots) < cap(slots) && e.needsProbe(len(endpoints) > 1) {
					slots <- struct{}{}
					probes.Go(func() {
						contain.Run(func() { e.probe(ctx) }, nil)
						<-slots
					})
				}
			}
		}
	}
}
