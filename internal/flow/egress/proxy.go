package egress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// proxyConnCost is what a connection to a proxy holds, apart from its flow.
const proxyConnCost = 16 << 10

// serveProxies tells SOCKS5 from HTTP by a connection's first byte. It returns when ln closes.
func (l *listener) serveProxies(ln *net.TCPListener) {
	web := l.newHTTPProxy(ln.Addr())
	l.wg.Go(func() { _ = web.server.Serve(web) }) // ends only by Close
	defer web.server.Close()
	l.accept(ln, func(conn *net.TCPConn) {
		flows, end := context.WithCancel(l.flows)
		defer end()
		client := l.clientOn(conn)
		room := l.admit(exposure.TCP, client, proxyConnCost, limit.Ender(end))
		if room == nil {
			reset(conn)
			return
		}
		defer room.release()
		c := &proxyConn{
			TCPConn: conn, client: client, memory: room.memory.Budget(), flows: flows, in: bufio.NewReaderSize(conn, 512), closed: make(chan struct{}),
		}
		defer c.Close()
		defer context.AfterFunc(flows, func() { reset(conn) })()
		_ = conn.SetDeadline(time.Now().Add(l.opts.HeaderTimeout)) // a closed connection shows in the read
		first, err := c.in.Peek(1)
		switch {
		case err != nil:
		case first[0] == socksVersion && l.use.socks5:
			l.serveSOCKS(c)
		case first[0] != socksVersion && l.use.http:
			_ = conn.SetDeadline(time.Time{})
			web.serve(flows, c)
		}
	})
}

// proxyConn is a connection to a proxy.
type proxyConn struct {
	*net.TCPConn
	client dial.Client
	memory *limit.Budget
	// flows ends with the listener, or when the connection must give way.
	flows    context.Context
	in       *bufio.Reader
	closing  sync.Once
	closed   chan struct{}
	wasReset atomic.Bool
}

func (c *proxyConn) Read(p []byte) (int, error) {
	n, err := c.in.Read(p)
	if errors.Is(err, syscall.ECONNRESET) {
		c.wasReset.Store(true)
	}
	return n, err
}

func (c *proxyConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.TCPConn.Close()
}

// unread returns what has been taken from the connection, and not from r.
func unread(r *bufio.Reader) []byte {
	early, _ := r.Peek(r.Buffered()) // it has that much
	return early
}

// httpProxy is an HTTP server, and the listener through which callers reach it.
type httpProxy struct {
	server *http.Server
	addr   net.Addr
	conns  chan *proxyConn
	ctx    context.Context
	stop   context.CancelFunc
}

func (l *listener) newHTTPProxy(addr net.Addr) *httpProxy {
	p := &httpProxy{addr: addr, conns: make(chan *proxyConn)}
	p.ctx, p.stop = context.WithCancel(l.flows)
	p.server = &http.Server{
		Handler: http.HandlerFunc(l.serveHTTP), ErrorLog: log.New(io.Discard, "", 0),
		ReadHeaderTimeout: l.opts.HeaderTimeout, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, proxyConnKey{}, conn)
		},
	}
	return p
}

type proxyConnKey struct{}

// serve returns once c is closed.
func (p *httpProxy) serve(ctx context.Context, c *proxyConn) {
	select {
	case p.conns <- c:
	case <-p.ctx.Done():
		return
	}
	select {
	case <-c.closed:
	case <-ctx.Done():
	}
}

func (p *httpProxy) Accept() (net.Conn, error) {
	select {
	case c := <-p.conns:
		return c, nil
	case <-p.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (p *httpProxy) Addr() net.Addr { return p.addr }

func (p *httpProxy) Close() error {
	p.stop()
	return nil
}

func (l *listener) serveHTTP(w http.ResponseWriter, r *http.Request) {
	defer contain.Request()
	c := r.Context().Value(proxyConnKey{}).(*proxyConn)
	switch {
	case r.Method == http.MethodConnect:
		l.serveConnect(w, r, c)
	case r.URL.IsAbs():
		l.serveURL(w, r, c)
	default:
		http.Error(w, "this is a proxy; send CONNECT, or an absolute URL", http.StatusBadRequest)
	}
}

func (l *listener) dialHostPort(c *proxyConn, hostPort string) (dial.Call, error) {
	target, err := exposure.ParseEndpoint(hostPort)
	if err != nil {
		return nil, err
	}
	return l.dialFor(c, target)
}

func (l *listener) serveConnect(w http.ResponseWriter, r *http.Request, c *proxyConn) {
	call, err := l.dialHostPort(c, r.Host)
	if err != nil {
		w.Header().Set("Connection", "close") // what follows the request is not HTTP
		failHTTP(w, r, err)
		return
	}
	_, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		_ = call.Conn().Close() // nothing was sent
		return
	}
	defer c.Close()
	_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n") // a caller that has gone shows in the relay
	call.Relay(c.TCPConn, append(unread(buffered.Reader), unread(c.in)...))
}

func failHTTP(w http.ResponseWriter, r *http.Request, err error) {
	code := http.StatusBadGateway
	_, malformed := errors.AsType[exposure.Mistake](err)
	switch {
	case malformed:
		code = http.StatusBadRequest
	case errors.Is(err, dial.ErrDenied), errors.Is(err, dial.ErrForbidden):
		code = http.StatusForbidden
	case errors.Is(err, dial.ErrLimit):
		code = http.StatusServiceUnavailable
	}
	http.Error(w, fmt.Sprintf("%s: %v", r.Host, err), code)
}
