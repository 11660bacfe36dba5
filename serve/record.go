package serve

import (
	"cmp"
	"net/http"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tally"
)

func (s *Server) record(x *exchange, r *http.Request) {
	out := &x.out
	counters := s.metrics.unrouted
	if x.route != nil {
		counters = x.route.metrics
	}
	counters.observe(out)
	counters.app().Ended(x.outcome(), out.latency)
	if x.failure != nil {
		s.metrics.failures.Inc()
		s.failureLog.Do(func() {
			s.log.Warn("a backend gave no answer; further failures are logged at most every 10 s",
				zap.Stringer("rule", x.route.Origin), zap.Error(x.failure))
		})
	}
	level := zap.DebugLevel
	if s.opts.AccessLog.Load() {
		level = zap.InfoLevel
	}
	// The query is left out: it often holds a token.
	if entry := s.log.Check(level, "request"); entry != nil {
		var origin exposure.Origin
		if x.route != nil {
			origin = x.route.Origin
		}
		entry.Write(
			zap.Stringer("client", x.caller.addr), zap.String("via", string(x.caller.via)),
			zap.String("user", x.who.Login), zap.String("node", x.who.Node),
			zap.String("method", r.Method), zap.String("host", r.Host), zap.String("path", x.path), zap.String("protocol", r.Proto),
			zap.Int("status", out.status()), zap.Int64("bytes", out.bytes), zap.Duration("duration", time.Since(out.started)),
			zap.Stringer("rule", origin), zap.ByteString("requestID", x.id), traceField(r), zap.Error(x.failure),
		)
	}
}

// traceField passes on only what has the shape of a traceparent.
func traceField(r *http.Request) zap.Field {
	const longest = 128
	parent := r.Header.Get("Traceparent")
	if parent == "" || len(parent) > longest || strings.Trim(parent, "0123456789abcdef-") != "" {
		return zap.Skip()
	}
	return zap.String("traceparent", parent)
}

// outcome takes our own 503 for no error of the app's. That of a limit or of a missing endpoint is told otherwise.
func (x *exchange) outcome() tally.Outcome {
	switch code := x.out.status(); {
	case x.out.isAbandoned:
		return tally.Abandoned
	case code >= http.StatusInternalServerError && (code != http.StatusServiceUnavailable || !x.out.isRefused):
		return tally.Failed
	}
	return tally.Unfailed
}

// isFromApp reports whether the answer is a backend's, or the rule's own content.
func (x *exchange) isFromApp() bool {
	if x.route == nil || x.out.isRefused || x.out.isAbandoned {
		return false
	}
	return x.call.Response != nil || x.target != "" && x.route.Action.Reply() != "" && !x.route.LeadsToHTTPS()
}

// recorder notes what was answered, and how soon.
type recorder struct {
	http.ResponseWriter
	started time.Time
	code    int
	latency time.Duration
	bytes   int64
	upload  *upload // nil unless a body is being forwarded
	// exchange has the stages that may change the answer's header.
	exchange *exchange
	// closes is set if the connection ends with this answer.
	closes bool
	// isRefused is set if the answer is our refusal, and isAbandoned if the client left before there was one.
	isRefused, isAbandoned bool
}

func (r *recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }

// status counts an answer with no header as an upgrade, which bypasses the writer.
func (r *recorder) status() int { return cmp.Or(r.code, http.StatusSwitchingProtocols) }

func (r *recorder) noteHeader(code int) {
	r.code, r.latency = code, time.Since(r.started)
	if x := r.exchange; x.isFromApp() {
		x.route.metrics.app().Heard(r.started, r.latency, code >= http.StatusInternalServerError)
	}
}

func (r *recorder) WriteHeader(code int) {
	if code >= http.StatusOK {
		r.noteHeader(code)
		r.exchange.editAnswer(r.Header())
		if r.upload.unfinished() && !r.upload.isExpected {
			// What is left of it must never be read as the next request.
			r.Header().Set("Connection", "close")
			r.closes = true
		}
		if x := r.exchange; x.request.TransferEncoding != nil && x.conn.mayHaveLength.Load() { // RFC 9112, section 6.1
			r.Header().Set("Connection", "close")
		}
		if _, typed := r.Header()["Content-Type"]; !typed {
			r.Header()["Content-Type"] = nil // or the server would guess one
		}
	}
	r.ResponseWriter.WriteHeader(code)
}

func (r *recorder) Write(b []byte) (int, error) {
	if r.code == 0 { // the server sends the header itself
		r.noteHeader(http.StatusOK)
	}
	n, err := r.ResponseWriter.Write(b)
	r.bytes += int64(n)
	if route := r.exchange.route; route != nil {
		route.metrics.app().Carried(0, int64(n))
	}
	return n, err
}

func (r *recorder) flush() { r.ResponseWriter.(http.Flusher).Flush() }
