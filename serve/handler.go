package serve

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/web/auth"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
	"github.com/tsappliance/tsappliance/internal/web/match"
)

// exchange is one request, and what was decided about it.
type exchange struct {
	caller *caller
	tls    bool
	host   string // as rules spell it
	path   string // as the client did
	target string // the path for the backend
	route  *route
	checks []*check
	query  string // what the rule adds
	who    exposure.Identity
	// asked is nil unless some rule of the port has conditions.
	asked *match.Request
	// origin is a browser's, and user has given its password.
	origin, user string
	// vouched and authCookies come from an authentication service.
	vouched     []exposure.Header
	authCookies []string
	// kubeUser is set for a request to the Kubernetes API.
	kubeUser *auth.KubeUser
	// backend and group are the chosen ones.
	backend *exposure.Backend
	group   *httpclient.Group
	// stream is set in place of all else for a connection that is not HTTP.
	stream *exposure.PlannedStream

	conn   *callerConn
	out    recorder
	call   httpclient.Call
	upload *upload // nil unless there is a body
	// upgraded ends a stream, or a request that has become one.
	upgraded atomic.Pointer[context.CancelCauseFunc]
	// writing is set while the client is being waited for.
	writing atomic.Bool
	// failure is why the backend gave no answer.
	failure error

	standstill limit.Standstill
	// slot belongs to inFlight.
	slot int
}

// abort breaks the exchange off, from any goroutine.
func (x *exchange) abort(cause error) {
	if cancel := x.upgraded.Load(); cancel != nil {
		(*cancel)(cause)
	}
	x.call.Abort(cause)
}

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
	refusedMisdirected  refusal = "misdirected"
	refusedBadBackend   refusal = "invalid_backend"
	refusedPolicy       refusal = "policy"
	refusedNoLogin      refusal = "no_login"
	refusedSignIn       refusal = "sign_in"
	refusedAuthFailed   refusal = "auth_failed"
	refusedNoIdentity   refusal = "no_identity"
	refusedBadGrant     refusal = "bad_grant"
	refusedRecorder     refusal = "recorder_required"
	refusedForeignPage  refusal = "foreign_page"
)

// answer holds nothing of the request, and tells the internet nothing of what
// is not published.
func (r refusal) answer() (code int, text string) {
	switch r {
	case refusedBadTarget:
		return http.StatusBadRequest, "the request's host or target is malformed"
	case refusedAmbiguous:
		return http.StatusBadRequest, "the path can be read in ways that lead to different rules"
	case refusedDenied, refusedUnknownPeer, refusedPolicy:
		return http.StatusForbidden, "forbidden"
	case refusedNoIdentity:
		return http.StatusForbidden, "the caller has no identity on the tailnet; call from a node of it, and not through a subnet router"
	case refusedBadGrant:
		return http.StatusForbidden, "a grant of tailscale.com/cap/kubernetes cannot be read; mend it in the tailnet's policy"
	case refusedRecorder:
		return http.StatusForbidden, "a grant of tailscale.com/cap/kubernetes has enforceRecorder, and this proxy records no sessions"
	case refusedForeignPage:
		return http.StatusForbidden, "a page of another site may not call the Kubernetes API"
	case refusedNoLogin:
		return http.StatusUnauthorized, "a login is required"
	case refusedSignIn:
		return http.StatusFound, "a login is required"
	case refusedAuthFailed:
		return http.StatusInternalServerError, "the login could not be checked"
	case refusedBadBackend:
		return http.StatusInternalServerError, "the route has no valid backend"
	case refusedMisdirected:
		return http.StatusMisdirectedRequest, "this connection is for another host"
	case refusedNoBackend:
		return http.StatusServiceUnavailable, "no backend is available"
	case refusedRequestLimit, refusedMemoryLimit:
		return http.StatusServiceUnavailable, "too many requests are in flight"
	default:
		return http.StatusNotFound, "not found"
	}
}

func (s *Server) identify(x *exchange) (exposure.Identity, bool) {
	if x.caller.via != viaTailnet {
		return exposure.Identity{}, true
	}
	who, known := s.opts.Identify(x.caller.addr.Addr(), x.caller.dialled.Addr(), x.route.Filters.AppCaps)
	if known && x.route.Filters.KubeAPI != nil {
		return s.withNodeCaps(x, who)
	}
	return who, known
}

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	conn := connOf(r.Context())
	x := &exchange{caller: &conn.caller, conn: conn, out: recorder{ResponseWriter: w, started: time.Now()}, tls: r.TLS != nil}
	defer s.record(x, r) // an answer is cut short by a panic
	why := s.serve(x, r)
	if why == admitted {
		return
	}
	s.metrics.refuse(why)
	if why == refusedUnknownPeer || why == refusedMemoryLimit && r.ProtoMajor == 1 {
		w.Header().Set("Connection", "close")
	}
	code, text := why.answer()
	http.Error(&x.out, text, code)
}

func (s *Server) serve(x *exchange, r *http.Request) (why refusal) {
	var hostOK, pathOK, known bool
	x.host, hostOK = match.HostName(r.Host)
	x.path, pathOK = match.RawPath(r.RequestURI)
	if !hostOK || !pathOK || r.Method == http.MethodConnect || !httpguts.ValidHeaderFieldName(r.Method) {
		return refusedBadTarget
	}
	site := s.table.Load().siteOf(x.caller)
	if l := site.listeners[x.caller.dialled.Port()]; l != nil && l.hasConditions {
		x.remember(r)
	}
	x.route, x.checks, why = site.decide(x)
	if why != admitted {
		return why
	}
	x.who, known = s.identify(x)
	if !known {
		return refusedUnknownPeer
	}
	if !s.admitsCaller(x.caller, x.checks) {
		return refusedPolicy
	}
	if x.route.editsAnswers || x.checks != nil {
		x.origin, x.out.edited = r.Header.Get("Origin"), x
	}
	if x.answerPreflight(r) {
		return admitted
	}
	if why := s.authenticate(site, x, r); why != admitted {
		return why
	}
	if x.route.Filters.KubeAPI != nil {
		if why := s.admitToKubeAPI(x, r); why != admitted {
			return why
		}
	}
	return s.act(site, x, r)
}

func (s *Server) act(site *site, x *exchange, r *http.Request) refusal {
	var pathOK bool
	x.target, x.query, pathOK = x.backendPath()
	_, relocates := x.route.Action.(exposure.Relocate)
	switch replies := x.route.Action.Reply() != ""; {
	case !pathOK && (!replies || relocates):
		return refusedAmbiguous
	case replies:
		site.reply(x, &x.out, r)
		return admitted
	case len(x.route.backends) == 0:
		return refusedNoBackend
	}
	chosen := x.route.choose(r)
	x.backend, x.group = &x.route.backends[chosen], x.route.groups[chosen]
	switch {
	case x.backend.Pool == "":
		return refusedBadBackend
	case x.group.IsEmpty():
		return refusedNoBackend
	}
	return s.forward(x, r)
}
