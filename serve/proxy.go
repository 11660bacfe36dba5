package serve

import (
	"context"
	"errors"
	"log"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"strings"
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

func (s *Server) newProxy(buffers *bufferPool, errorLog *log.Logger) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite: rewrite, Transport: balancer{s.opts.Dialer}, BufferPool: buffers, FlushInterval: flushInterval,
		ModifyResponse: s.receive, ErrorLog: errorLog, ErrorHandler: badGateway,
	}
}

// forward proxies a request, if there is room for it.
func (s *Server) forward(x *exchange, r *http.Request) refusal {
	// An upgrade to h2c would be a tunnel to the backend, past every rule and header.
	if httpguts.HeaderValuesContainsToken(r.Header["Upgrade"], "h2c") {
		r.Header.Del("Upgrade")
	}
	uploading, upgrading := r.ContentLength != 0, r.Header["Upgrade"] != nil
	proxy, cost := s.proxy, requestCost+largeBuffers.size
	if upgrading || short(s.memory) {
		proxy, cost = s.frugalProxy, requestCost+smallBuffers.size
	}
	x.client = r.Context()
	parent := context.WithValue(x.client, exchangeKey{}, x)
	if uploading {
		cost += uploadCost
		parent = context.WithoutCancel(parent)
	}
	if uploading || upgrading {
		parent = httptrace.WithClientTrace(parent, x.trace())
	}
	if !s.admit(x.caller, cost) {
		return refusedMemoryLimit
	}
	defer s.memory.Leave(cost)
	x.ctx, x.cancel = context.WithCancelCause(parent)
	defer x.cancel(nil)
	if !s.inFlight.add(x) {
		return refusedRequestLimit
	}
	defer s.inFlight.remove(x)
	s.metrics.inFlight.Inc()
	defer s.metrics.inFlight.Dec()

	r = r.WithContext(x.ctx)
	if uploading {
		over := s.takeUpload(x, r)
		defer over()
	}
	// The proxy panics to cut an answer short. HTTP/1.0 has only a reset to show that.
	cut := !r.ProtoAtLeast(1, 1)
	defer func() {
		if cut {
			x.conn.reset()
		}
	}()
	proxy.ServeHTTP(x.out, r)
	cut = false
	return admitted
}

// trace learns which connection carries the request, and when its body has been written.
func (x *exchange) trace() *httptrace.ClientTrace {
	return &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { x.backend.Store(underTLS(info.Conn).(*backendConn)) },
		WroteRequest: func(httptrace.WroteRequestInfo) {
			if x.out.upload != nil {
				x.out.upload.markWritten()
			}
		},
	}
}

// receive sees each answer before the proxy does.
func (s *Server) receive(resp *http.Response) error {
	if resp.StatusCode == http.StatusSwitchingProtocols {
		return s.switchProtocols(exchangeOf(resp.Request), resp)
	}
	if resp.ProtoMajor == 2 {
		window := int64(backendWindow(s.memory))
		if resp.ContentLength >= 0 {
			window = min(window, resp.ContentLength)
		}
		resp.Body = &backlogReader{ReadCloser: resp.Body, backlog: newBacklog(s.memory, int(window))}
	}
	return nil
}

func rewrite(pr *httputil.ProxyRequest) {
	x := exchangeOf(pr.In)
	url := pr.Out.URL
	url.Scheme, url.User, url.RawQuery = "http", nil, pr.In.URL.RawQuery
	if x.route.Backends()[0].Scheme == exposure.HTTPS {
		url.Scheme = "https"
	}
	// Opaque is sent as it is, where Path would be encoded afresh. But Go takes
	// an Opaque that begins with two slashes for a host.
	if !strings.HasPrefix(x.target, "//") {
		url.Opaque = x.target
	} else if x.target != x.path {
		url.Path, url.RawPath = exposure.DecodePath(x.target), x.target
	}
	if own := x.route.Filters.Mount.Query; own != "" {
		url.RawQuery = strings.TrimSuffix(own+"&"+url.RawQuery, "&")
	}
	dropReserved(pr.Out.Header)
	dropReserved(pr.Out.Trailer)
	describeCaller(pr.Out.Header, x, pr.In.Host)
}

func badGateway(w http.ResponseWriter, r *http.Request, err error) {
	if errors.Is(err, errSwitched) {
		return
	}
	x := exchangeOf(r)
	if x.client.Err() != nil {
		w.WriteHeader(statusClientGone)
		return
	}
	x.failure = err
	http.Error(w, "the backend did not answer", http.StatusBadGateway)
}
