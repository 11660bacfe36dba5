package serve

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// transportKey is all that makes one pool of backend connections differ from another.
type transportKey struct {
	http1, http2   bool
	tls, public    bool
	serverName, ca string
}

func transportKeys(u exposure.Backend) (usual, upgrades, grpc transportKey) {
	base := transportKey{tls: u.Scheme == exposure.HTTPS, public: u.TLS.Public, serverName: u.TLS.ServerName, ca: u.TLS.CA}
	usual, upgrades, grpc = base, base, base
	usual.http1, usual.http2 = u.Scheme != exposure.H2C, u.Scheme == exposure.H2C || base.tls
	upgrades.http1, grpc.http2 = true, true
	return usual, upgrades, grpc
}

func (s *Server) newTransport(key transportKey) *http.Transport {
	t := &http.Transport{
		Protocols: new(http.Protocols), DisableCompression: true,
		MaxIdleConns: 2048, MaxIdleConnsPerHost: 512, IdleConnTimeout: 90 * time.Second,
		TLSHandshakeTimeout: s.opts.Dialer.Timeout, ExpectContinueTimeout: time.Second, MaxResponseHeaderBytes: 1 << 20,
	}
	t.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: backendWindow(s.memory)}
	t.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		return s.dialBackend(ctx, address, key.tls)
	}
	t.Protocols.SetHTTP1(key.http1)
	t.Protocols.SetHTTP2(key.http2 && key.tls)
	t.Protocols.SetUnencryptedHTTP2(key.http2 && !key.tls)
	if key.public {
		t.TLSClientConfig = &tls.Config{ServerName: key.serverName}
	} else if key.tls {
		// Backends mostly sign their own certificates, so only a CA turns verifying on.
		t.TLSClientConfig = &tls.Config{ServerName: key.serverName, InsecureSkipVerify: key.ca == "", RootCAs: x509.NewCertPool()}
		t.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(key.ca))
	}
	return t
}

// dialError is a failure before any of the request was sent.
type dialError struct{ error }

type hurriedKey struct{}

func (s *Server) dialBackend(ctx context.Context, address string, secure bool) (net.Conn, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	conn, err := s.opts.Dialer.DialOne(ctx, addr, ctx.Value(hurriedKey{}) != nil)
	if err != nil {
		return nil, dialError{err}
	}
	return newBackendConn(conn, s.memory, secure), nil
}

// balancer sends each request to one address of its route. It tries another only
// if the dial failed, so no request is ever made twice.
type balancer struct{ dialer *backend.Dialer }

func (b balancer) RoundTrip(r *http.Request) (*http.Response, error) {
	rt := exchangeOf(r).route
	transport := rt.transport
	if r.Header["Upgrade"] != nil {
		transport = rt.upgrades
	} else if r.ProtoMajor == 2 && isGRPC(r.Header.Get("Content-Type")) {
		transport = rt.grpc
	}
	addrs := b.dialer.Order(exchangeOf(r).addrs)
	for _, addr := range addrs[:len(addrs)-1] {
		attempt := r.Clone(context.WithValue(r.Context(), hurriedKey{}, true))
		attempt.URL.Host = addr.String()
		if r.Body != nil {
			attempt.Body = io.NopCloser(r.Body) // a failed attempt closes it
		}
		resp, err := transport.RoundTrip(attempt)
		if _, unsent := errors.AsType[dialError](err); !unsent {
			return resp, err
		}
	}
	r.URL.Host = addrs[len(addrs)-1].String()
	return transport.RoundTrip(r)
}

// isGRPC leaves out gRPC-Web, which is made for HTTP/1.1.
func isGRPC(contentType string) bool {
	rest, ok := strings.CutPrefix(contentType, "application/grpc")
	return ok && !strings.HasPrefix(rest, "-")
}
