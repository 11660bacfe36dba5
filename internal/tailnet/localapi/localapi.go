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
	"syscall"
	"time"

	"github.com/tailscale/peercred"
	"golang.org/x/net/netutil"
)

const maxConns = 64

// reads are open to whoever can reach the socket, as with tailscaled.
var reads = []string{
	"GET /localapi/v0/status", "GET /localapi/v0/whois", "POST /localapi/v0/ping",
	"GET /localapi/v0/prefs", "GET /localapi/v0/serve-config", "GET /localapi/v0/services",
}

// Config says where to listen.
type Config struct {
	Path string
	// CertificateUID may get certificates and their keys, beside root and the process's own user.
	CertificateUID string
}

// Listen replaces the socket of a process that has gone.
func Listen(path string) (net.Listener, error) {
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

type userKey struct{}

// Serve passes the reads on through dial, and closes ln.
func Serve(ctx context.Context, ln net.Listener, cfg Config, dial func(ctx context.Context, network, addr string) (net.Conn, error)) {
	quiet := log.New(io.Discard, "", 0)
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true}
	node := &httputil.ReverseProxy{Transport: transport, ErrorLog: quiet, Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: "local-tailscaled.sock"})
	}}
	mux := http.NewServeMux()
	for _, pattern := range reads {
		mux.Handle(pattern, node)
	}
	mux.HandleFunc("GET /localapi/v0/cert/{name}", func(w http.ResponseWriter, r *http.Request) {
		user, _ := r.Context().Value(userKey{}).(string)
		if user == "" || !slices.Contains([]string{"0", strconv.Itoa(os.Getuid()), cfg.CertificateUID}, user) {
			http.Error(w, "this user may not get certificates; name it in TS_PERMIT_CERT_UID", http.StatusForbidden)
			return
		}
		node.ServeHTTP(w, r)
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "tsappliance serves only status, ip, ping, whois and cert on this socket, and changes no setting", http.StatusNotImplemented)
	})
	server := &http.Server{
		Handler: mux, ErrorLog: quiet, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, userKey{}, conn.LocalAddr().(identifiedAddr).user)
		},
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	_ = server.Serve(netutil.LimitListener(identifying{ln}, maxConns)) // ends only by Close
}

// identifying asks the kernel who is calling. The answer travels as the connection's
// address, since the limit on connections hides all else.
type identifying struct{ net.Listener }

type identifiedConn struct {
	net.Conn
	user string
}

type identifiedAddr struct {
	net.Addr
	user string
}

func (c identifiedConn) LocalAddr() net.Addr { return identifiedAddr{c.Conn.LocalAddr(), c.user} }

func (ln identifying) Accept() (net.Conn, error) {
	conn, err := ln.Listener.Accept()
	if err != nil {
		return nil, err
	}
	identified := identifiedConn{Conn: conn}
	if credentials, err := peercred.Get(conn); err == nil {
		identified.user, _ = credentials.UserID()
	}
	return identified, nil
}
