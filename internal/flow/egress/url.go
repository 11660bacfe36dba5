package egress

import (
	"bufio"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// serveURL gives each request a connection of its own, so that no caller gets another's.
func (l *listener) serveURL(w http.ResponseWriter, r *http.Request, c *proxyConn) {
	transport := &http.Transport{
		DisableKeepAlives: true, DisableCompression: true, TLSHandshakeTimeout: l.opts.Dialer.Timeout,
		DialContext: func(_ context.Context, _, hostPort string) (_ net.Conn, err error) {
			defer contain.AsError(&err) // this is a goroutine of the transport's
			call, err := l.dialHostPort(c, hostPort)
			if err != nil {
				return nil, err
			}
			return call.Conn(), nil
		},
	}
	proxy := httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorHandler: failHTTP, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.RawQuery = r.In.URL.RawQuery },
	}
	// Go ends a request's context at the caller's FIN, but one that has only half-closed still reads.
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	defer cancel()
	defer context.AfterFunc(c.flows, cancel)()
	answer := &watchedAnswer{ResponseWriter: w}
	defer context.AfterFunc(r.Context(), func() {
		defer contain.Connection(cancel)
		if !c.wasReset.Load() {
			answer.awaitStandstill(ctx)
		}
		cancel()
	})()
	proxy.ServeHTTP(answer, r.WithContext(ctx))
}

// watchedAnswer tells whether an answer is still moving.
type watchedAnswer struct {
	http.ResponseWriter
	writes atomic.Int64
	// waiting is set while a slow caller may be holding the answer up, and after an upgrade.
	waiting atomic.Bool
}

func (a *watchedAnswer) WriteHeader(code int) {
	a.writes.Add(1)
	a.ResponseWriter.WriteHeader(code)
}

// Hijack is for an upgrade, whose stream then ends by itself.
func (a *watchedAnswer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	a.waiting.Store(true)
	return http.NewResponseController(a.ResponseWriter).Hijack()
}

func (a *watchedAnswer) Write(p []byte) (int, error) {
	a.writes.Add(1)
	a.waiting.Store(true)
	defer a.waiting.Store(false)
	return a.ResponseWriter.Write(p)
}

// FlushError is what http.ResponseController calls.
func (a *watchedAnswer) FlushError() error {
	a.waiting.Store(true)
	defer a.waiting.Store(false)
	return http.NewResponseController(a.ResponseWriter).Flush()
}

func (a *watchedAnswer) Unwrap() http.ResponseWriter { return a.ResponseWriter }

// awaitStandstill returns once the target has sent nothing for too long, or when ctx ends.
func (a *watchedAnswer) awaitStandstill(ctx context.Context) {
	var standstill limit.Standstill
	for retry.Sleep(ctx, time.Second, nil) {
		if standstill.Observe(time.Now(), a.writes.Load(), a.waiting.Load()) > limit.AbandonAfter {
			return
		}
	}
}
