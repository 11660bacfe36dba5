package serve

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// recheckInterval is how long a stream may outlast the identity that opened it.
const recheckInterval = time.Second

var errRevoked = errors.New("the request's rule or its caller's identity has changed")

// inFlight is the requests that are with a backend.
type inFlight struct {
	mu  sync.Mutex
	all []*exchange
	// requests leaves out the streams.
	requests prometheus.Gauge
	room     *limit.Quota
	// funnelRoom is how many more Funnel may have. It starts at half of all, whatever one client may take.
	funnelRoom int
}

func newInFlight(opts Options, requests prometheus.Gauge) inFlight {
	room := opts.Quotas.Of(limit.Requests, opts.MaxRequests, opts.MaxRequestsPerClient)
	return inFlight{requests: requests, room: room, funnelRoom: max(opts.MaxRequests/2, 1)}
}

func (f *inFlight) add(x *exchange) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if x.caller.via == viaFunnel && f.funnelRoom == 0 {
		return false
	}
	if f.room.Take(&x.hold, x.owner, x) != limit.Taken {
		return false
	}
	if x.caller.via == viaFunnel {
		f.funnelRoom--
	}
	if x.stream == nil {
		f.requests.Inc()
	}
	x.slot, f.all = len(f.all), append(f.all, x)
	return true
}

func (f *inFlight) remove(x *exchange) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if x.stream == nil {
		f.requests.Dec()
	}
	last := len(f.all) - 1
	f.all[x.slot], f.all[last].slot = f.all[last], x.slot
	f.all[last], f.all = nil, f.all[:last]
	if x.caller.via == viaFunnel {
		f.funnelRoom++
	}
	x.hold.Release()
}

func (f *inFlight) list() []*exchange {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.all)
}

func (s *Server) keepChecking(ctx context.Context) {
	for retry.Sleep(ctx, recheckInterval, nil) {
		s.recheck()
		for _, x := range s.inFlight.list() {
			if x.stream == nil {
				contain.Run(func() { x.followClient(time.Now()) }, x.breakOff)
			}
		}
	}
}

// recheck ends each request whose rule has gone, or whose policy no longer admits it, or whose backend
// was told of an identity that the caller no longer has. WebSockets and other streams would
// otherwise outlive those.
func (s *Server) recheck() {
	table := s.table.Load()
	for _, x := range s.inFlight.list() {
		s.recheckOne(table.siteOf(x.caller), x)
	}
}

func (s *Server) recheckOne(site *site, x *exchange) {
	defer contain.Connection(x.breakOff)
	if x.stream != nil {
		if !site.streams(x) {
			x.abort(errRevoked)
		}
		return
	}
	now, checks, why := site.decide(x)
	isRouted := why == admitted && now.Action.Reply() == "" && site.keeps(x, now)
	hasLapsed := func(passed stage) bool { return !passed.stillHolds(x) }
	if slices.ContainsFunc(x.route.stages, hasLapsed) || !isRouted || !s.stillAdmits(x, checks) {
		x.abort(errRevoked)
	}
}

// keeps reports whether the site still has the rule of x. On a virtual host that is not
// shared, an object may change its matches under a request.
func (s *site) keeps(x *exchange, now *route) bool {
	l := s.listeners[x.caller.dialled.Port()]
	_, ok := l.ids[x.route.ID()]
	return ok || !now.shared && now.Origin.Object == x.route.Origin.Object
}
