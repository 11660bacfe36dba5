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
	server  *Server
	caller  *caller
	request *http.Request
	// id is the request's. It lies in idRoom, unless the client has given a longer one.
	id     []byte
	idRoom [32]byte
	host   string // as rules spell it
	// fullHost has the FQDN in place of a short name of the site.
	fullHost string
	path     string // as the client did
	target   string // the path for the backend
	route    *route
	checks   []*check
	// checking is the one of checks whose templates are being filled, if any.
	checking *check
	// reached are the stages of the route that the request has come to.
	reached []stage
	query   string // what the rule adds
	who     exposure.Identity
	// asked is nil unless some rule of the port has conditions.
	asked *match.Request
	// origin is a browser's, and user has given its password.
	origin, user string
	// passwords and services are those that have admitted it. authorization is the field that had the password.
	passwords     []exposure.PasswordHash
	services      []*exposure.ForwardAuth
	authorization string
	// vouched and authCookies come from an authentication service, or from the client's certificate.
	vouched     []httpclient.Field
	authCookies []string
	certificate *shownCertificate
	metered     []*meter
	// mostBodyBytes is zero for no limit. held and pauses are nil unless a stage sets them.
	mostBodyBytes int64
	held          *heldBody
	pauses        *pauseWatch
	// These are for a request to the Kubernetes API.
	nodeCaps string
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
	// tls lies here to fill padding, since a larger exchange would take the next size of allocation.
	tls bool
	// failure is why the backend gave no answer.
	failure error

	// owner is set once there is a route or a stream. hold and charge are the room for the request to the backend.
	owner  limit.Owner
	hold   limit.Hold
	charge limit.Charge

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

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	conn := connOf(r.Context())
	x := &exchange{caller: &conn.caller, conn: conn, out: recorder{ResponseWriter: w, started: time.Now()}, tls: r.TLS != nil}
	x.server, x.out.exchange, x.request = s, x, r
	x.takeID()
	defer x.release()
	defer s.record(x, r) // an answer is cut short by a panic
	why := s.serve(x, r)
	if why != admitted && why != answered {
		x.refuse(why)
	}
}

func (x *exchange) refuse(why refusal) {
	x.server.metrics.refuse(why)
	x.out.isRefused = true
	if x.route != nil {
		x.route.metrics.app().Refuse(why.reason)
	}
	if why == refusedUnknownPeer || why == refusedMemoryLimit && x.request.ProtoMajor == 1 {
		x.out.Header().Set("Connection", "close")
	}
	http.Error(&x.out, why.text, why.code)
}

func (s *Server) serve(x *exchange, r *http.Request) (why refusal) {
	var hostOK, pathOK bool
	x.host, hostOK = match.HostName(r.Host)
	x.path, pathOK = match.RawPath(r.RequestURI)
	if !hostOK || !pathOK || r.Method == http.MethodConnect || !httpguts.ValidHeaderFieldName(r.Method) {
		return refusedBadTarget
	}
	site := s.table.Load().siteOf(x.caller)
	x.fullHost = site.fullName(x.host)
	if l := site.listeners[x.caller.dialled.Port()]; l != nil && l.hasConditions {
		x.remember(r)
	}
	x.route, x.checks, why = site.decide(x)
	if why != admitted {
		return why
	}
	x.owner = s.ownerOf(x.caller, x.route.Origin)
	x.conn.countAgainst(x.owner.App)
	if why := x.admit(r); why != admitted {
		return why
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
		return site.reply(x, &x.out, r)
	case len(x.route.backends) == 0:
		return refusedNoBackend
	}
	x.call.Key = x.fillHeader(x.route.edits().HashBy)
	chosen := x.route.choose(x, r)
	x.backend, x.group = &x.route.backends[chosen], x.route.groups[chosen]
	switch {
	case x.backend.Pool == "" && x.route.Filters.IsGRPC:
		return refusedBadGRPCBackend
	case x.backend.Pool == "":
		return refusedBadBackend
	case x.group.IsEmpty():
		return refusedNoBackend
	}
	return s.forward(x, r)
}
