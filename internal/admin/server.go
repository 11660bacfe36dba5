// Package admin serves the admin port: probes, status as JSON, metrics, the page, and the switches of the log.
// It only reads the [Snapshot] that it is given. A [Server] runs until the context of [Server.Run] ends.
package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
)

const maxConns = 256

// Options configure a Server.
type Options struct {
	// Addr may be empty if Socket, the name of a Unix socket, is not.
	Addr, Socket string
	// TailnetPage, if set, has the callers from the tailnet who may see the page. Run closes it.
	TailnetPage net.Listener
	// HideMetrics keeps them to loopback.
	HideMetrics bool
	Version     string
	Logger      *zap.Logger
	// LogLevel, if set, is the Logger's, and may be changed.
	LogLevel  *zap.AtomicLevel
	AccessLog *atomic.Bool
	Registry  *prometheus.Registry
	Memory    *limit.Budget
	// MemoryLimit is the process's, or 0.
	MemoryLimit int64
	Book        *tally.Book
	// Answered returns the backends' addresses that ever have.
	Answered func() map[netip.AddrPort]bool
	// Snapshot returns the latest. It must not block.
	Snapshot func() Snapshot
	// Forget removes a stored node, or says why not.
	Forget func(ctx context.Context, name string) error
}

// Server is the admin port of a process.
type Server struct {
	opts      Options
	listeners []net.Listener
}

// Listen opens the port. The caller must call Run, which closes it.
func Listen(opts Options) (*Server, error) {
	s := &Server{opts: opts}
	if opts.Addr != "" {
		ln, err := net.Listen("tcp", opts.Addr)
		if err != nil {
			return nil, fmt.Errorf("--admin-addr: %w; choose another address", err)
		}
		s.listeners = append(s.listeners, ln)
	}
	s.registerMetrics()
	if opts.Socket == "" {
		return s, nil
	}
	if ln, err := net.Listen("unix", opts.Socket); err != nil {
		opts.Logger.Warn("`tsappliance status` will not find this appliance", zap.Error(err))
	} else {
		s.listeners = append(s.listeners, ln)
	}
	return s, nil
}

// Addr returns the address of the admin port. Its port is 0 if there is none.
func (s *Server) Addr() *net.TCPAddr {
	if s.opts.Addr == "" {
		return new(net.TCPAddr)
	}
	return s.listeners[0].Addr().(*net.TCPAddr)
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	errorLog, err := zap.NewStdLogAt(s.opts.Logger, zap.DebugLevel)
	if err != nil {
		return err
	}
	serving, ctx := errgroup.WithContext(ctx)
	serve := func(ln net.Listener, handler http.Handler) {
		server := &http.Server{
			Handler: handler, ErrorLog: errorLog, MaxHeaderBytes: 16 << 10,
			// pprof extends the write deadline by the length of a profile.
			ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
		}
		context.AfterFunc(ctx, func() { _ = server.Close() })
		serving.Go(func() error { return server.Serve(netutil.LimitListener(ln, maxConns)) })
	}
	for _, ln := range s.listeners {
		s.opts.Logger.Info("admin listening", zap.Stringer("addr", ln.Addr()))
		serve(ln, s.handler())
	}
	if s.opts.TailnetPage != nil {
		serve(s.opts.TailnetPage, s.forTailnet())
	}
	if err := serving.Wait(); err != nil && !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the admin port: %w", err)
	}
	return nil
}

func (s *Server) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { reply(w, true, "ok") })
	mux.HandleFunc("GET /healthz", s.healthz)
	mux.HandleFunc("GET /readyz", s.readyz)
	metrics := promhttp.HandlerFor(
		prometheus.Gatherers{s.opts.Registry, prometheus.GathererFunc(s.gatherNodes)},
		promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError},
	)
	if s.opts.HideMetrics {
		metrics = loopbackOnly(metrics.ServeHTTP)
	}
	mux.Handle("GET /metrics", metrics)
	mux.Handle("GET /status", loopbackOnly(s.status))
	mux.Handle("GET /{$}", byLoopbackName(s.showPage))
	mux.Handle("GET "+page.AssetPrefix, byLoopbackName(page.ServeAsset))
	mux.Handle("GET /debug/logging", loopbackOnly(s.showLogging))
	mux.Handle("PATCH /debug/logging", loopbackOnly(s.changeLogging))
	mux.Handle("DELETE /nodes", loopbackOnly(s.forget))
	mux.Handle("/debug/pprof/", loopbackOnly(pprof.Index))
	mux.Handle("/debug/pprof/profile", loopbackOnly(pprof.Profile))
	mux.Handle("/debug/pprof/symbol", loopbackOnly(pprof.Symbol))
	mux.Handle("/debug/pprof/trace", loopbackOnly(pprof.Trace))
	return mux
}

func reply(w http.ResponseWriter, ok bool, lines ...string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if !ok {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	for _, line := range lines {
		console.Fprintf(w, "%s\n", line)
	}
}

func (s *Server) healthz(w http.ResponseWriter, _ *http.Request) {
	if !s.opts.Snapshot().hasAddress() {
		reply(w, false, "no tailnet address")
		return
	}
	reply(w, true, "ok")
}

func (s *Server) readyz(w http.ResponseWriter, r *http.Request) {
	now := s.opts.Snapshot()
	lines := []string{"ok"}
	if !now.Ready {
		lines[0] = "not ready"
	}
	for _, p := range now.Problems {
		if !fromLoopback(r) {
			p = p.Public()
		}
		lines = append(lines, p.String())
	}
	reply(w, now.Ready, lines...)
}

func loopbackOnly(h http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !fromLoopback(r) {
			http.Error(w, "this page is served on loopback only", http.StatusForbidden)
			return
		}
		h(w, r)
	})
}

// byLoopbackName is loopbackOnly for browsers. It also turns away one that came through a
// forward on another address, such as that of `kubectl port-forward --address`.
func byLoopbackName(h http.HandlerFunc) http.Handler {
	return loopbackOnly(func(w http.ResponseWriter, r *http.Request) {
		if addr, err := netip.ParseAddr(hostOf(r)); err == nil && !addr.IsLoopback() {
			http.Error(w, "this page is served on loopback only; open it as localhost", http.StatusForbidden)
			return
		}
		h(w, r)
	})
}

func hostOf(r *http.Request) string { return (&url.URL{Host: r.Host}).Hostname() }

// fromLoopback also looks at the Host header, because a web page can make a
// browser on this machine fetch from loopback under the page's own name.
func fromLoopback(r *http.Request) bool {
	if _, onSocket := r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr); onSocket {
		return true
	}
	remote, err := netip.ParseAddrPort(r.RemoteAddr)
	if err != nil || !remote.Addr().IsLoopback() {
		return false
	}
	_, err = netip.ParseAddr(hostOf(r))
	return err == nil || strings.EqualFold(hostOf(r), "localhost")
}
