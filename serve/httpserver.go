package serve

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// firstRequestGrace is how long a shutdown waits for a new connection to say something.
const firstRequestGrace = time.Second

// httpServer is one HTTP server and the way into it. There are several, because only
// Shutdown tells an idle HTTP/2 client to leave, and that also ends the listening.
type httpServer struct {
	*handoff
	http  *http.Server
	conns *atomic.Int32

	mu sync.Mutex
	// silent holds the connections whose first request is still to come.
	silent map[net.Conn]struct{}
}

// startHTTPServer makes one that serves each connection only once, if parting is set.
func (s *Server) startHTTPServer(parting bool) *httpServer {
	errorLog, _ := zap.NewStdLogAt(s.log, zap.DebugLevel) // fails only for an unknown level
	h := &httpServer{handoff: newHandoff(), conns: &s.httpConns, silent: map[net.Conn]struct{}{}}
	h.http = &http.Server{
		Handler: http.HandlerFunc(s.handleAlone), ErrorLog: errorLog, Protocols: new(http.Protocols),
		BaseContext: func(net.Listener) context.Context { return s.ctx }, ConnState: h.note,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context { return withCaller(ctx, unframed(conn)) },
		// There is no ReadTimeout or WriteTimeout: a body may stream for ever.
		ReadHeaderTimeout: s.opts.HeaderTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		HTTP2: http2Config(wideUploadWindow),
	}
	if parting {
		h.http.SetKeepAlivesEnabled(false)
		// x/net's HTTP/2 server cannot see that setting. It sends a GOAWAY for this header,
		// or when idle, which covers an answer whose headers a 1xx has cleared.
		h.http.IdleTimeout = firstRequestGrace
		h.http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.ProtoMajor == 2 {
				w.Header().Set("Connection", "close")
			}
			s.handleAlone(w, r)
		})
	}
	h.http.Protocols.SetHTTP1(true)
	h.http.Protocols.SetHTTP2(true)
	h.http.Protocols.SetUnencryptedHTTP2(true)
	followSecureFrames(h.http, s.memory)
	s.wg.Go(func() { _ = h.http.Serve(h.handoff) }) // ends only by Shutdown or Close
	return h
}

// handleAlone counts and logs a panic, which net/http would only stop.
func (s *Server) handleAlone(w http.ResponseWriter, r *http.Request) {
	defer contain.Request()
	s.handle(w, r)
}

// servePlain gives the HTTP server a connection without TLS.
func (s *Server) servePlain(c *callerConn) {
	s.watchHeaders(c)
	s.taking.Load().give(newFramedConn(c, c, s.opts.HeaderTimeout))
}

// serveTLS makes the handshake itself, since net/http would leave no place for a framedConn above TLS.
// The caller has counted the connection in httpConns, until the HTTP server has it.
func (s *Server) serveTLS(c *callerConn) {
	defer s.httpConns.Add(-1)
	defer contain.Connection(c.reset)
	s.watchHeaders(c)
	secure := tls.Server(c, s.tls)
	_ = c.SetReadDeadline(time.Now().Add(s.opts.HeaderTimeout)) // a closed connection shows in the handshake
	_ = c.SetWriteDeadline(time.Now().Add(s.opts.HeaderTimeout))
	err := secure.HandshakeContext(s.ctx)
	_ = c.SetWriteDeadline(time.Time{})
	if err != nil || secure.ConnectionState().NegotiatedProtocol == http2.NextProtoTLS {
		s.taking.Load().give(secure) // which tells a client of plain HTTP what has gone wrong
		return
	}
	s.taking.Load().give(framedTLS{newFramedConn(secure, c, s.opts.HeaderTimeout), secure})
}

func (s *Server) watchHeaders(c *callerConn) {
	c.Conn = &timedConn{Conn: c.Conn, timeout: s.opts.HeaderTimeout, timeouts: s.metrics.slow}
}

// unframed returns the connection as the httpServer was given it.
func unframed(conn net.Conn) net.Conn {
	switch framed := conn.(type) {
	case *framedConn:
		return framed.Conn
	case framedTLS:
		return framed.secure
	}
	return conn
}

func (h *httpServer) note(conn net.Conn, state http.ConnState) {
	conn = unframed(conn)
	h.mu.Lock()
	defer h.mu.Unlock()
	if state == http.StateNew {
		h.silent[conn] = struct{}{}
		h.conns.Add(1)
		return
	}
	delete(h.silent, conn)
	if state == http.StateClosed || state == http.StateHijacked {
		h.conns.Add(-1)
	}
}

func (h *httpServer) expecting() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.silent) > 0
}

// shut lets the connections that have just arrived make their request first.
// Shutdown would read it and hang up, and no client retries that.
func (h *httpServer) shut(ctx context.Context) {
	h.http.SetKeepAlivesEnabled(false)
	grace, cancel := context.WithTimeout(ctx, firstRequestGrace)
	defer cancel()
	for retry.Sleep(grace, 5*time.Millisecond, nil) && h.expecting() {
	}
	if h.http.Shutdown(ctx) != nil {
		_ = h.http.Close() // its error is the listener's, which has none
	}
}

// handoff is the listener through which connections reach the HTTP server.
type handoff struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newHandoff() *handoff { return &handoff{conns: make(chan net.Conn), closed: make(chan struct{})} }

func (h *handoff) give(conn net.Conn) {
	select {
	case h.conns <- conn:
	case <-h.closed:
		_ = conn.Close()
	}
}

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Close() error {
	h.once.Do(func() { close(h.closed) })
	return nil
}

func (*handoff) Addr() net.Addr { return &net.TCPAddr{} }
