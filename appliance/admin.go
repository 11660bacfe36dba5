package appliance

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
	"golang.org/x/net/netutil"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

const maxAdminConns = 256

func (a *Appliance) listenAdmin() error {
	if a.cfg.AdminAddr != "" {
		ln, err := net.Listen("tcp", a.cfg.AdminAddr)
		if err != nil {
			return fmt.Errorf("--admin-addr: %w; choose another address", err)
		}
		a.admin = append(a.admin, ln)
	}
	if a.cfg.AdminSocket == "" {
		return nil
	}
	if ln, err := net.Listen("unix", a.cfg.AdminSocket); err != nil {
		a.log.Warn("`tsappliance status` will not find this appliance", zap.Error(err))
	} else {
		a.admin = append(a.admin, ln)
	}
	return nil
}

// AdminAddr returns the address of the admin port. Its port is 0 if there is none.
func (a *Appliance) AdminAddr() *net.TCPAddr {
	if a.cfg.AdminAddr == "" {
		return new(net.TCPAddr)
	}
	return a.admin[0].Addr().(*net.TCPAddr)
}

func (a *Appliance) serveAdmin(ctx context.Context, ln net.Listener) error {
	errorLog, err := zap.NewStdLogAt(a.log, zap.DebugLevel)
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler: a.adminHandler(), ErrorLog: errorLog, MaxHeaderBytes: 16 << 10,
		// pprof extends the write deadline by the length of a profile.
		ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	a.log.Info("admin listening", zap.Stringer("addr", ln.Addr()))
	if err := server.Serve(netutil.LimitListener(ln, maxAdminConns)); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the admin port: %w", err)
	}
	return nil
}

func (a *Appliance) adminHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { reply(w, true, "ok") })
	mux.HandleFunc("GET /healthz", a.healthz)
	mux.HandleFunc("GET /readyz", a.readyz)
	metrics := promhttp.HandlerFor(
		prometheus.Gatherers{a.registry, prometheus.GathererFunc(a.gatherNodes)},
		promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError},
	)
	if a.cfg.HideMetrics {
		metrics = loopbackOnly(metrics.ServeHTTP)
	}
	mux.Handle("GET /metrics", metrics)
	mux.Handle("GET /status", loopbackOnly(a.status))
	mux.Handle("GET /{$}", byLoopbackName(a.showPage))
	mux.Handle("GET "+page.AssetPrefix, byLoopbackName(page.ServeAsset))
	mux.Handle("GET /debug/logging", loopbackOnly(a.showLogging))
	mux.Handle("PATCH /debug/logging", loopbackOnly(a.changeLogging))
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

func (a *Appliance) healthz(w http.ResponseWriter, _ *http.Request) {
	if v := a.nodes.readiness(); !v.hasAddress() {
		reply(w, false, "no tailnet address")
		return
	}
	reply(w, true, "ok")
}

func (a *Appliance) readyz(w http.ResponseWriter, r *http.Request) {
	v := a.nodes.readiness()
	lines := []string{"ok"}
	if !v.ready {
		lines[0] = "not ready"
	}
	for _, p := range v.allProblems() {
		if !fromLoopback(r) {
			p = p.Public()
		}
		lines = append(lines, p.String())
	}
	reply(w, v.ready, lines...)
}

func (a *Appliance) status(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
	defer cancel()
	w.Header().Set("Content-Type", "application/json")
	writeStatus(console.JSON{To: w}, a.Status(ctx))
}

// writeStatus encodes one exposure at a time. Many may share a long list of endpoints, and the
// whole text would then take far more memory than the Plan. Writes fail only if the caller has gone.
func writeStatus(w io.Writer, status exposure.Status) {
	const key = `"exposures":[`
	exposures := status.Exposures
	status.Exposures = []exposure.Exposure{}
	text, _ := json.Marshal(status)
	before, after, _ := bytes.Cut(text, []byte(key))
	fmt.Fprintf(w, "%s%s", before, key)
	encoder := json.NewEncoder(w)
	for i, e := range exposures {
		if i > 0 {
			fmt.Fprint(w, ",")
		}
		_ = encoder.Encode(e)
	}
	fmt.Fprintf(w, "%s\n", after)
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
