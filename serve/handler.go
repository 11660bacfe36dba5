package serve

import (
	"context"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/match"
)

// exchange is one request, and what was decided about it.
type exchange struct {
	caller *caller
	tls    bool
	host   string // as rules spell it
	path   string // as the client did
	target string // the path for the backend
	route  *route
	addrs  []netip.AddrPort
	// stream is set in place of the above for a connection that is not HTTP.
	stream *exposure.PlannedStream
	who    exposure.Identity
	// These are set for a request, and not for a stream.
	conn   *callerConn
	out    *recorder
	client context.Context
	// backend is known only for an upload or an upgrade.
	backend atomic.Pointer[backendConn]
	// ctx ends when the backend is to be given up.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// failure is why the backend gave no answer.
	failure error
}

type exchangeKey struct{}

func exchangeOf(r *http.Request) *exchange { return r.Context().Value(exchangeKey{}).(*exchange) }

// refusal is the reason for which a request got an answer of ours.
type refusal string

const (
	admitted            refusal = ""
	refusedBadTarget    refusal = "bad_target"
	refusedAmbiguous    refusal = "ambiguous_path"
	refusedNoRule       refusal = "no_rule"
	refusedNotPublished refusal = "not_published"
	refusedDenied       refusal = "denied"
	refusedUnknownPeer  refusal = "unknown_peer"
	refusedNoBackend    refusal = "no_backend"
	refusedRequestLimit refusal = "request_limit"
	refusedConnLimit    refusal = "connection_limit"
	refusedMemoryLimit  refusal = "memory_limit"
)

// answer holds nothing of the request, and tells the internet nothing of what
// is not published.
func (r refusal) answer() (code int, text string) {
	switch r {
	case refusedBadTarget:
		return http.StatusBadRequest, "the request's host or target is malformed"
	case refusedAmbiguous:
		return http.StatusBadRequest, "the path can be read in ways that lead to different rules"
	case refusedDenied, refusedUnknownPeer:
		return http.StatusForbidden, "forbidden"
	case refusedNoBackend:
		return http.StatusServiceUnavailable, "no backend is available"
	case refusedRequestLimit, refusedMemoryLimit:
		return http.StatusServiceUnavailable, "too many requests are in flight"
	default:
		return http.StatusNotFound, "not found"
	}
}

// decide finds the route for x under this site.
func (s *site) decide(x *exchange) (*route, refusal) {
	l := s.listeners[x.caller.dialled.Port()]
	public := x.caller.via == viaFunnel
	host := s.fullName(x.host)
	if l == nil || l.TLS != x.tls {
		return nil, refusedNoRule
	} else if public && host != s.FQDN {
		return nil, refusedNotPublished
	}
	paths := []string{x.path}
	if !match.IsPlain(x.path) {
		paths = match.Readings(x.path)
		if paths == nil && public {
			return nil, refusedNotPublished
		} else if paths == nil {
			return nil, refusedAmbiguous
		}
	}
	rt := l.find(host, paths[0])
	for i, path := range paths {
		same := i == 0 || l.find(host, path) == rt
		if public && (!same || !rt.publishes(path)) {
			return nil, refusedNotPublished
		} else if !same {
			return nil, refusedAmbiguous
		}
	}
	switch {
	case rt == nil:
		return nil, refusedNoRule
	case x.tls && rt.Host != "" && !s.Certified(host): // the client came in under another host's certificate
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

func (s *Server) identify(x *exchange) (exposure.Identity, bool) {
	if x.caller.via != viaTailnet {
		return exposure.Identity{}, true
	}
	return s.opts.Identify(x.caller.addr.Addr(), x.caller.dialled.Addr(), x.route.Filters.AppCaps)
}

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	conn := connOf(r.Context())
	out := &recorder{ResponseWriter: w, started: time.Now()}
	x := &exchange{caller: &conn.caller, conn: conn, out: out, tls: r.TLS != nil}
	defer s.record(x, r, out) // the proxy panics to cut a response short
	why := s.serve(x, out, r)
	if why == admitted {
		return
	}
	s.metrics.refuse(why)
	if why == refusedUnknownPeer || why == refusedMemoryLimit && r.ProtoMajor == 1 {
		w.Header().Set("Connection", "close")
	}
	code, text := why.answer()
	http.Error(out, text, code)
}

func (s *Server) serve(x *exchange, w *recorder, r *http.Request) (why refusal) {
	var hostOK, pathOK, known bool
	x.host, hostOK = match.HostName(r.Host)
	x.path, pathOK = match.RawPath(r.RequestURI)
	if !hostOK || !pathOK || r.Method == http.MethodConnect {
		return refusedBadTarget
	}
	table := s.table.Load()
	site := table.siteOf(x.caller)
	x.route, why = site.decide(x)
	if why != admitted {
		return why
	}
	x.who, known = s.identify(x)
	if !known {
		return refusedUnknownPeer
	}
	x.target, pathOK = x.backendPath()
	x.addrs = table.addrs(x.route.Backends())
	switch {
	case x.route.Action.Reply() != "":
		site.reply(x, w, r)
		return admitted
	case !pathOK:
		return refusedAmbiguous
	case len(x.addrs) == 0:
		return refusedNoBackend
	}
	return s.forward(x, r)
}
