// Package localapi serves a fixed list of reads of Tailscale's local API on a Unix socket, so that
// the stock command line and Caddy work beside the appliance. Nothing on it changes a setting.
//
// It serves until the context of [Serve] ends.
package localapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/tailscale/peercred"
	"golang.org/x/net/netutil"
)

const maxConns = 64

// reads are open to whoever can reach the socket, as with tailscaled.
var reads = []string{
	"GET /localapi/v0/status", "GET /localapi/v0/whois", "POST /localapi/v0/ping",
	"GET /localapi/v0/prefs", "GET /localapi/v0/services",
}

// Config says where to listen.
type Config struct {
	// Path names an abstract socket if it starts with @. Every container on the same network can reach such a
	// socket, so it answers only processes that this one can see, and gives no certificate.
	Path string
	// OptionalPath is served too, unless it is taken or cannot be written.
	OptionalPath string
	// Served, if set, answers for the serve config. The node's own holds only what control must know.
	Served *Served
	// CertificateUID may get certificates and their keys, beside root and the process's own user.
	CertificateUID string
}

// Listen replaces the socket of a process that has gone.
func Listen(path string) (net.Listener, error) {
	if isAbstract(path) {
		return net.Listen("unix", path)
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		return nil, errors.Join(fmt.Errorf("another program listens on %s", path), conn.Close())
	}
	abandoned := errors.Is(err, syscall.ECONNREFUSED) // one that is busy, or closed to us, may be in use
	if info, err := os.Lstat(path); abandoned && err == nil && info.Mode().Type() == fs.ModeSocket {
		_ = os.Remove(path) // Listen says so if it is still there
	}
	_ = os.MkdirAll(filepath.Dir(path), 0o755) // Listen says so if it is missing
	ln, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, ln.Close())
	}
	return ln, nil
}

func isAbstract(path string) bool { return strings.HasPrefix(path, "@") }

type callerKey struct{}

type dialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// Serve passes the reads on through dial, and closes ln.
func Serve(ctx context.Context, ln net.Listener, cfg Config, dial dialFunc) {
	quiet := log.New(io.Discard, "", 0)
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true}
	node := &httputil.ReverseProxy{Transport: transport, ErrorLog: quiet, Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: "local-tailscaled.sock"})
	}}
	server := &http.Server{
		Handler: cfg.handler(node), ErrorLog: quiet, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, callerKey{}, conn.LocalAddr().(identifiedAddr).caller)
		},
	}
	listeners := []net.Listener{ln}
	if cfg.OptionalPath != "" {
		if optional, err := Listen(cfg.OptionalPath); err == nil {
			listeners = append(listeners, optional)
		}
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	var serving sync.WaitGroup
	for _, ln := range listeners {
		serving.Go(func() { _ = server.Serve(netutil.LimitListener(identifying{ln}, maxConns)) }) // ends only by Close
	}
	serving.Wait()
}

func (cfg Config) handler(node http.Handler) http.Handler {
	mux := http.NewServeMux()
	for _, pattern := range reads {
		mux.Handle(pattern, node)
	}
	serveConfig := node
	if cfg.Served != nil {
		serveConfig = cfg.Served
	}
	mux.Handle("GET /localapi/v0/serve-config", serveConfig)
	mux.HandleFunc("GET /localapi/v0/cert/{name}", func(w http.ResponseWriter, r *http.Request) {
		switch from := callerOf(r); {
		case from.onAbstractSocket:
			http.Error(w, "this socket gives no certificates; use the one in TS_SOCKET", http.StatusForbidden)
		case from.user == "" || !slices.Contains([]string{"0", strconv.Itoa(os.Getuid()), cfg.CertificateUID}, from.user):
			http.Error(w, "this user may not get certificates; name it in TS_PERMIT_CERT_UID", http.StatusForbidden)
		default:
			node.ServeHTTP(w, r)
		}
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "tsappliance serves only status, ip, ping, whois and cert on this socket, and changes no setting", http.StatusNotImplemented)
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if from := callerOf(r); from.onAbstractSocket && !from.visible {
			http.Error(w, "this socket is for the sidecar's own container; share the one in TS_SOCKET", http.StatusForbidden)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

// caller is what the kernel says of the other end of a connection.
type caller struct {
	user string
	// visible is set if the calling process is in our PID namespace.
	visible          bool
	onAbstractSocket bool
}

func callerOf(r *http.Request) caller {
	from, _ := r.Context().Value(callerKey{}).(caller)
	return from
}

// identifying asks the kernel who is calling. The answer travels as the connection's
// address, since the limit on connections hides all else.
type identifying struct{ net.Listener }

type identifiedConn struct {
	net.Conn
	caller caller
}

type identifiedAddr struct {
	net.Addr
	caller caller
}

func (c identifiedConn) LocalAddr() net.Addr { return identifiedAddr{c.Conn.LocalAddr(), c.caller} }

func (ln identifying) Accept() (net.Conn, error) {
	conn, err := ln.Listener.Accept()
	if err != nil {
		return nil, err
	}
	from := caller{onAbstractSocket: isAbstract(ln.Addr().String())}
	if credentials, err := peercred.Get(conn); err == nil {
		pid, _ := credentials.PID()
		from.user, _ = credentials.UserID()
		from.visible = pid > 0
	}
	return identifiedConn{conn, from}, nil
}
