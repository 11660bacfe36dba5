package serve

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/quota"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// recheckInterval is how long a stream may outlast the identity that opened it.
const recheckInterval = time.Second

var errRevoked = errors.New("the request's rule or its caller's identity has changed")

// inFlight is the requests that are with a backend.
type inFlight struct {
	mu   sync.Mutex
	all  map[*exchange]struct{}
	room quota.Quota
	// funnelRoom is how many more Funnel may have. It starts at half of all, whatever one client may take.
	funnelRoom int
}

func newInFlight(limit, clientLimit int) inFlight {
	return inFlight{all: map[*exchange]struct{}{}, room: quota.New(limit, clientLimit), funnelRoom: max(limit/2, 1)}
}

// account is whose share a request counts against. The whole internet is one
// client, so that it cannot starve the tailnet.
func (c *caller) account() netip.Addr {
	if c.via == viaFunnel {
		return netip.Addr{}
	}
	return c.addr.Addr()
}

func (f *inFlight) add(x *exchange) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if x.caller.via == viaFunnel && f.funnelRoom == 0 {
		return false
	}
	if f.room.Take(x.caller.account()) != quota.Taken {
		return false
	}
	if x.caller.via == viaFunnel {
		f.funnelRoom--
	}
	f.all[x] = struct{}{}
	return true
}

func (f *inFlight) remove(x *exchange) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.all, x)
	if x.caller.via == viaFunnel {
		f.funnelRoom++
	}
	f.room.Release(x.caller.account())
}

func (f *inFlight) list() []*exchange {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Keys(f.all))
}

func (s *Server) keepChecking(ctx context.Context) {
	for retry.Sleep(ctx, recheckInterval, nil) {
		s.recheck()
		if nearlyFull(s.memory) {
			for _, transport := range s.table.Load().transports {
				transport.CloseIdleConnections()
			}
		}
	}
}

// recheck ends each request whose rule has gone, or whose backend was told of an
// identity that the caller no longer has. WebSockets and other streams would
// otherwise outlive both.
func (s *Server) recheck() {
	table := s.table.Load()
	for _, x := range s.inFlight.list() {
		site := table.siteOf(x.caller)
		if x.stream != nil {
			if !site.streams(x) {
				x.cancel(errRevoked)
			}
			continue
		}
		now, why := site.decide(x)
		who, known := s.identify(x)
		if why != admitted || now.Action.Reply() != "" || !known || who != x.who || !site.has(x.caller.dialled.Port(), x.route) {
			x.cancel(errRevoked)
		}
	}
}

// has reports whether the site still has the rule r.
func (s *site) has(port uint16, r *route) bool {
	_, ok := s.listeners[port].ids[r.ID()]
	return ok
}
