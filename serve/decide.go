package serve

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// decide finds the route for x under this site, and the checks that x must pass.
func (s *site) decide(x *exchange) (*route, []*check, refusal) {
	host := s.fullName(x.host)
	paths, isFloor := []string{x.path}, false
	if !match.IsPlain(x.path) {
		paths, isFloor = readings(x.path)
	}
	rt, why := s.findRoute(x, host, paths, isFloor)
	var checks []*check
	if why == admitted {
		var isOpen bool
		checks, isOpen = s.checksFor(rt, host, paths, x.asked)
		if !isOpen {
			why = refusedDenied
		}
	}
	if x.caller.via == viaFunnel && (why == refusedAmbiguous || why == refusedDenied) {
		return nil, nil, refusedNotPublished
	}
	return rt, checks, why
}

// readings returns the paths that stand for all that raw may mean. If those are too many, it
// returns the floor that they all lie under, which will do where nothing else lies below it.
func readings(raw string) (paths []string, isFloor bool) {
	if paths := match.Readings(raw); paths != nil {
		return paths, false
	}
	floor := match.Floor(raw)
	return []string{floor, strings.TrimSuffix(floor, "/") + "/"}, true
}

// findRoute returns the route that all of paths lead to, if that serves the caller of x.
func (s *site) findRoute(x *exchange, host string, paths []string, isFloor bool) (*route, refusal) {
	l := s.listeners[x.caller.dialled.Port()]
	public := x.caller.via == viaFunnel
	if l == nil || l.TLS != x.tls {
		return nil, refusedNoRule
	} else if public && host != s.FQDN {
		return nil, refusedNotPublished
	} else if only := x.caller.onlyHost; only != "" && host != s.fullName(only) {
		return nil, refusedMisdirected
	}
	h := l.hostFor(host)
	switch {
	case h == nil:
		return nil, refusedNoRule
	case x.tls && !l.madeConnection(h, x.caller):
		return nil, refusedMisdirected
	case isFloor && (!h.Shared || !h.router.HasNothingBelow(host, paths[0])):
		return nil, refusedAmbiguous
	}
	asked := cmp.Or(x.asked, unknownRequest)
	rule := h.router.Find(host, paths[0], asked)
	rt := l.routes[rule]
	for i, path := range paths {
		if i > 0 && h.router.Find(host, path, asked) != rule {
			return nil, refusedAmbiguous
		} else if public && !rt.publishes(path) {
			return nil, refusedNotPublished
		}
	}
	switch {
	case rt == nil:
		return nil, refusedNoRule
	case isFloor && !s.guardIndex.HasNothingBelow(rt.routed, host, paths[0]):
		return nil, refusedAmbiguous
	case x.tls && h.Shared && rt.Host != "" && !s.Certified(host): // the client came in under another host's certificate
		return nil, refusedNoRule
	case x.caller.via == viaCluster && !rt.Reach.Cluster:
		return nil, refusedNotPublished
	case rt.Denies():
		return rt, refusedDenied
	}
	return rt, admitted
}

func (r *route) publishes(path string) bool {
	return r != nil && slices.ContainsFunc(r.Reach.Funnel, func(prefix string) bool { return exposure.UnderPrefix(path, prefix) })
}

// unknownRequest stands for one that came when no rule had a condition.
var unknownRequest = new(match.Request)

// remember keeps what conditions look at, since the request's own header is changed on its way.
func (x *exchange) remember(r *http.Request) {
	x.asked = &match.Request{Method: r.Method, Header: r.Header.Clone(), Query: r.URL.Query()}
	x.asked.Header["Host"] = []string{r.Host}
}
