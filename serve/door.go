package serve

import (
	"context"
	"crypto/tls"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// firstRequestGrace is how long a shutdown waits for a new connection to say something.
const firstRequestGrace = time.Second

// door is one HTTP server and the way into it. There are two, because only
// Shutdown tells an idle HTTP/2 client to leave, and that also ends the listening.
type door struct {
	*handoff
	http     *http.Server
	timeouts prometheus.Counter

	mu sync.Mutex
	// silent holds the connections whose first request is still to come.
	silent map[net.Conn]struct{}
}

// openDoor makes one that serves each connection only once, if parting is set.
func (s *Server) openDoor(ctx context.Context, errorLog *log.Logger, parting bool) *door {
	d := &door{handoff: newHandoff(), timeouts: s.metrics.slow, silent: map[net.Conn]struct{}{}}
	d.http = &http.Server{
		Handler: http.HandlerFunc(s.handle), ErrorLog: errorLog, Protocols: new(http.Protocols),
		BaseContext: func(net.Listener) context.Context { return ctx }, ConnState: d.note,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context { return withCaller(ctx, unframed(conn)) },
		// There is no ReadTimeout or WriteTimeout: a body may stream for ever.
		ReadHeaderTimeout: s.opts.HeaderTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
	}
	if parting {
		d.http.SetKeepAlivesEnabled(false)
		// x/net's HTTP/2 server cannot see that setting. It sends a GOAWAY for this header,
		// or when idle, which covers an answer whose headers a 1xx has cleared.
		d.http.IdleTimeout = firstRequestGrace
		d.http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.ProtoMajor == 2 {
				w.Header().Set("Connection", "close")
			}
			s.handle(w, r)
		})
	}
	d.http.Protocols.SetHTTP1(true)
	d.http.Protocols.SetHTTP2(true)
	d.http.Protocols.SetUnencryptedHTTP2(true)
	followSecureFrames(d.http, s.memory)
	s.wg.Go(func() { _ = d.http.Serve(d.handoff) }) // ends only by Shutdown or Close
	return d
}

// give takes a callerConn, or TLS over one.
func (d *door) give(conn net.Conn) {
	under := conn
	if secure, ok := conn.(*tls.Conn); ok {
		under = secure.NetConn()
	} else {
		conn = newFramedConn(conn, d.http.ReadHeaderTimeout)
	}
	c := under.(*callerConn)
	c.Conn = &timedConn{Conn: c.Conn, timeout: d.http.ReadHeaderTimeout, timeouts: d.timeouts}
	d.handoff.give(conn)
}

// unframed returns the connection as the door was given it.
func unframed(conn net.Conn) net.Conn {
	switch framed := conn.(type) {
	case *framedConn:
		return framed.Conn
	case framedTLS:
		return framed.secure
	}
	return conn
}

func (d *door) note(conn net.Conn, state http.ConnState) {
	conn = unframed(conn)
	d.mu.Lock()
	defer d.mu.Unlock()
	if state == http.StateNew {
		d.silent[conn] = struct{}{}
	} else {
		delete(d.silent, conn)
	}
}

func (d *door) expecting() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.silent) > 0
}

// shut lets the connections that have just arrived make their request first.
// Shutdown would read it and hang up, and no client retries that.
func (d *door) shut(ctx context.Context) error {
	d.http.SetKeepAlivesEnabled(false)
	grace, cancel := context.WithTimeout(ctx, firstRequestGrace)
	defer cancel()
	for retry.Sleep(grace, 5*time.Millisecond, nil) && d.expecting() {
	}
	return d.http.Shutdown(ctx)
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
