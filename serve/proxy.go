package serve

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	// flushInterval is the longest that part of a response of known length waits.
	// Others are flushed at every write.
	flushInterval = 5 * time.Millisecond
	// bodyGrace is how long the rest of an upload is awaited after the answer.
	bodyGrace = 2 * time.Second
	// statusClientGone is what nginx logs for a client that left before its answer.
	statusClientGone = 499
)

func newProxy(transport http.RoundTripper, errorLog *log.Logger) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite: rewrite, Transport: transport, BufferPool: new(bufferPool), FlushInterval: flushInterval,
		ErrorLog: errorLog, ErrorHandler: badGateway,
	}
}

func (s *Server) forward(w *recorder, r *http.Request) {
	// An upgrade to h2c would be a tunnel to the backend, past every rule and header.
	if httpguts.HeaderValuesContainsToken(r.Header["Upgrade"], "h2c") {
		r.Header.Del("Upgrade")
	}
	if r.ProtoMajor != 1 || r.ContentLength == 0 {
		s.proxy.ServeHTTP(w, r)
		return
	}
	// Otherwise HTTP/1.1 discards the rest of an upload once the answer begins.
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex() // HTTP/1.1 always supports it
	w.upload = &upload{ReadCloser: r.Body}
	r.Body = w.upload
	defer func() {
		if w.upload.unfinished() {
			_ = control.SetReadDeadline(time.Now().Add(bodyGrace))
		}
	}()
	s.proxy.ServeHTTP(w, r)
}

// upload notes whether a request's body has been read to its end. Closing it is
// left to the server.
type upload struct {
	io.ReadCloser
	ended atomic.Bool
}

func (u *upload) Read(b []byte) (int, error) {
	n, err := u.ReadCloser.Read(b)
	if errors.Is(err, io.EOF) {
		u.ended.Store(true)
	}
	return n, err
}

func (u *upload) unfinished() bool { return u != nil && !u.ended.Load() }

func (*upload) Close() error { return nil }

func rewrite(pr *httputil.ProxyRequest) {
	x := exchangeOf(pr.In)
	url := pr.Out.URL
	url.Scheme, url.User, url.RawQuery = "http", nil, pr.In.URL.RawQuery
	if x.route.Upstream.Scheme == exposure.HTTPS {
		url.Scheme = "https"
	}
	// Opaque is sent as it is, where Path would be encoded afresh. But Go takes
	// an Opaque that begins with two slashes for a host.
	if !strings.HasPrefix(x.target, "//") {
		url.Opaque = x.target
	} else if x.target != x.path {
		url.Path, url.RawPath = exposure.DecodePath(x.target), x.target
	}
	if own := x.route.Upstream.Query; own != "" {
		url.RawQuery = strings.TrimSuffix(own+"&"+url.RawQuery, "&")
	}
	dropReserved(pr.Out.Header)
	dropReserved(pr.Out.Trailer)
	describeCaller(pr.Out.Header, x, pr.In.Host)
}

func badGateway(w http.ResponseWriter, r *http.Request, err error) {
	x := exchangeOf(r)
	if errors.Is(context.Cause(r.Context()), context.Canceled) {
		w.WriteHeader(statusClientGone)
		return
	}
	x.failure = err
	http.Error(w, "the backend did not answer", http.StatusBadGateway)
}

// proxyBuffer holds as many whole segments as WireGuard can give the kernel at once.
type proxyBuffer [51 * 1180]byte

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buf, ok := p.pool.Get().(*proxyBuffer); ok {
		return buf[:]
	}
	return new(proxyBuffer)[:]
}

func (p *bufferPool) Put(buf []byte) { p.pool.Put((*proxyBuffer)(buf)) }
