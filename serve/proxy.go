package serve

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// statusClientGone is what nginx logs for a client that left before its answer.
const statusClientGone = 499

var (
	errClientGone = errors.New("the client has gone")
	serverName    = []string{"tsappliance"}
)

// forward proxies a request, if there is room for it.
func (s *Server) forward(x *exchange, r *http.Request) refusal {
	cost := requestCost
	if r.ContentLength != 0 {
		cost += uploadCost
	}
	if !s.admit(&x.charge, x.caller, x.owner, x, cost) {
		return refusedMemoryLimit
	}
	defer x.charge.Release()
	x.prepare(r)
	if r.ContentLength != 0 {
		s.takeUpload(x, r)
		defer x.endUpload()
	}
	if !s.inFlight.add(x) {
		return refusedRequestLimit
	}
	defer s.inFlight.remove(x)
	if r.ProtoMajor == 2 { // for HTTP/1, a FIN ends the context too, and only recheck can tell more
		defer context.AfterFunc(r.Context(), contain.Func(x.onStreamClosed, x.breakOff))()
	}
	defer x.call.Finish()

	for _, stage := range x.route.stages {
		end, err := stage.begin(x)
		if end != nil {
			defer end()
		}
		if err != nil {
			x.fail(err)
			return admitted
		}
	}

	var err error
	if retry := x.route.edits().Retry; retry != nil {
		var stop func()
		stop, err = x.sendWithRetries(retry)
		defer stop()
	} else {
		err = x.group.Do(&x.call)
	}
	switch {
	case err != nil:
		x.fail(err)
	case x.call.Response.StatusCode == http.StatusSwitchingProtocols:
		if err := s.switchProtocols(x); err != nil {
			x.fail(err)
		}
	default:
		s.relayAnswer(x)
	}
	return admitted
}

// breakOff follows a panic on a goroutine other than the request's own.
func (x *exchange) breakOff() { x.abort(contain.ErrPanic) }

// prepare makes the Call. It changes r's header.
func (x *exchange) prepare(r *http.Request) {
	call := &x.call
	call.Request, call.Session, call.Listener, call.Client = r, &x.conn.session, x, x.caller.addr.Addr()
	if upgrade := r.Header["Upgrade"]; len(upgrade) > 0 && r.ProtoAtLeast(1, 1) &&
		httpguts.HeaderValuesContainsToken(r.Header["Connection"], "Upgrade") &&
		// An upgrade to h2c would be a tunnel to the backend, past every rule and header.
		!httpguts.HeaderValuesContainsToken(upgrade, "h2c") {
		call.Upgrade = upgrade[0]
	}
	cleanRequest(r.Header)
	call.Fields, call.Target = x.describeCaller(r.Host), x.backendTarget(r)
	call.ID, call.Token = x.id, affinityToken(r, x.backend.Cookie)
	for _, stage := range x.route.stages {
		stage.editRequest(x)
	}
}

func (x *exchange) backendTarget(r *http.Request) string {
	target := r.RequestURI
	if own := x.query; own != "" || x.target != x.path || !strings.HasPrefix(target, "/") {
		_, query, hasQuery := strings.Cut(target, "?")
		if own != "" {
			query, hasQuery = strings.TrimSuffix(own+"&"+query, "&"), true
		}
		target = x.target
		if hasQuery {
			target += "?" + query
		}
	}
	return strings.ReplaceAll(target, " ", "%20") // HTTP/2 can carry one, and it would end the target
}

// Interim passes on an answer such as 103, which HTTP/1.0 does not have.
func (x *exchange) Interim(code int, header http.Header) {
	if x.call.Request.ProtoAtLeast(1, 1) {
		copyAnswerHeader(x.out.Header(), header)
		x.out.WriteHeader(code)
		clear(x.out.Header())
	}
}

// Waiting gives the client all that has come so far.
func (x *exchange) Waiting() {
	x.writing.Store(true)
	x.out.flush()
	x.writing.Store(false)
}

func (x *exchange) fail(err error) {
	_, badBody := errors.AsType[httpclient.BodyError](err)
	r := x.call.Request
	switch {
	case errors.Is(err, errClientGone), errors.Is(err, errGaveWay), r.ProtoMajor > 1 && r.Context().Err() != nil:
		x.out.isRefused = errors.Is(err, errGaveWay)
		x.out.isAbandoned = !x.out.isRefused
		x.out.WriteHeader(statusClientGone)
	case errors.Is(err, errBodySize):
		x.refuse(refusedBodySize)
	case errors.Is(err, errNoMemory):
		x.refuse(refusedMemoryLimit)
	case x.call.PassedOnFIN(): // the backend is not at fault, and the client may yet be reading
		x.out.isAbandoned = true
		http.Error(&x.out, "the backend did not answer", http.StatusBadGateway)
		x.out.code = statusClientGone
	case badBody:
		http.Error(&x.out, "the request's body is malformed", http.StatusBadRequest)
	case errors.Is(err, httpclient.ErrTimeout):
		x.failure = err
		http.Error(&x.out, "the backend did not answer in time", http.StatusGatewayTimeout)
	default:
		x.failure = err
		http.Error(&x.out, "the backend did not answer", http.StatusBadGateway)
	}
}

func (s *Server) relayAnswer(x *exchange) {
	resp, header := x.call.Response, x.out.Header()
	copyAnswerHeader(header, resp.Header)
	if x.route.Filters.NameServer && header["Server"] == nil {
		header["Server"] = serverName
	}
	setAffinityCookie(header, x.backend.Cookie, x.call.Token, x.call.EndpointToken())
	if len(resp.Trailer) > 0 {
		header["Trailer"] = []string{strings.Join(slices.Sorted(maps.Keys(resp.Trailer)), ", ")}
	}
	if x.upload != nil {
		x.upload.expectAfter(x.call.Request, resp)
	}
	x.out.WriteHeader(resp.StatusCode)
	if err := s.copyAnswer(x); err != nil {
		s.log.Debug("an answer was cut short", zap.Stringer("rule", x.route.Origin), zap.Error(err))
		x.cutShort()
	}
	if len(resp.Trailer) > 0 {
		x.out.flush() // or a short body would get a length, which leaves no place for trailers
	}
	for name, values := range resp.Trailer {
		header[http.TrailerPrefix+name] = values
		delete(header, name)
	}
	if x.upload != nil && resp.StatusCode < http.StatusMultipleChoices {
		x.finishUpload()
	}
}

func (s *Server) copyAnswer(x *exchange) error {
	buf := x.charge.Budget().CopyBuffer()
	defer buf.Close()
	for {
		n, err := x.call.Read(buf.Bytes())
		if n > 0 {
			x.writing.Store(true)
			_, writeErr := x.out.Write(buf.Bytes()[:n])
			x.writing.Store(false)
			// The backend may read the rest of an upload only once its answer has been taken.
			if writeErr != nil && (x.upload == nil || x.call.Delivered()) {
				return writeErr
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		buf.Follow(n)
	}
}

// cutShort does not return. HTTP/1.0 has only a reset to show that an answer is not whole.
func (x *exchange) cutShort() {
	if x.upload != nil {
		x.upload.isExpected = false
	}
	if x.call.Request.ProtoMajor == 1 {
		x.out.flush()
	}
	if !x.call.Request.ProtoAtLeast(1, 1) {
		x.conn.reset()
	}
	panic(http.ErrAbortHandler)
}
