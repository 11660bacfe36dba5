package serve

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// via is the way by which a caller came.
type via string

const (
	viaTailnet via = "tailnet"
	viaFunnel  via = "funnel"
	viaCluster via = "cluster"
)

// caller is the far end of a connection.
type caller struct {
	addr netip.AddrPort
	// dialled has no address unless the caller is on the tailnet.
	dialled netip.AddrPort
	via     via
	// peer is whose share it counts against. The whole internet is one, the zero value, so that it cannot starve the tailnet.
	peer netip.Addr
	// onlyHost is set if that host is why this node has the connection. Another may be another node's.
	onlyHost string
	// serverName is what a TLS client has asked for, and clientCA what its certificate was checked against.
	serverName, clientCA   string
	wasAskedForCertificate bool
}

// callerConn is a client's connection, whichever stack it is on. What was written before
// Close is delivered for as long as the client lives.
type callerConn struct {
	net.Conn
	server *Server
	caller caller
	// accepted is the connection as it was handed over, and socket is set if that is the kernel's.
	accepted net.Conn
	socket   *backend.Conn
	// unread was looked at, and is still to be read.
	unread []byte
	// uploadWindow is that of each HTTP/2 request.
	uploadWindow int
	// The Sessions are apart so that no answer to a client's own body can pass for an authentication service's.
	session, authSession, mirrorSession httpclient.Session
	// described is the header fields of its last request.
	described atomic.Pointer[description]
	// verdicts are on its client's certificate.
	verdictsMu sync.Mutex
	verdicts   map[*authority]verdict
	// charge is its part of the budget, and slot its place among maxPublicConns. appMu guards app, which both count against.
	charge  limit.Charge
	slot    limit.Hold
	appMu   sync.Mutex
	app     string
	gaveWay atomic.Bool

	closing sync.Once
	closed  atomic.Bool
	// endless lifts the write deadline for good, so that a stream outwaits a paused reader. TLS
	// gives its closing alert five seconds to be written, and would then leave it half sent.
	endless atomic.Bool
	// lingers is set if the client may still be sending what nobody wants.
	lingers atomic.Bool
	// spent is set if what comes next may be the rest of a body, which must never be read as a request.
	spent atomic.Bool
	// mayHaveLength is set once it has carried a Content-Length. net/http hides one that comes beside chunks.
	mayHaveLength atomic.Bool
}

func (s *Server) newCallerConn(conn net.Conn, from caller) *callerConn {
	return &callerConn{Conn: conn, server: s, caller: from, accepted: conn, uploadWindow: wideUploadWindow, app: s.opts.App}
}

// boundBuffers follows the connection's admission, so that its buffers count as its own.
func (c *callerConn) boundBuffers() {
	memory := c.charge.Budget()
	switch kernel := c.accepted.(type) {
	case *net.TCPConn:
		c.socket = backend.Adopt(kernel, memory)
	case interface{ Socket() *net.TCPConn }:
		c.socket = backend.Adopt(kernel.Socket(), memory)
	}
	if c.socket != nil {
		c.Conn = c.socket
	} else if c.caller.via == viaFunnel {
		c.Conn = newFunnelConn(c.accepted, memory)
	}
}

// Read and Write are also called on goroutines of net/http that would not stop a panic.
func (c *callerConn) Read(b []byte) (_ int, err error) {
	defer contain.AsError(&err)
	if c.closed.Load() || c.spent.Load() {
		return 0, net.ErrClosed
	}
	if len(c.unread) > 0 {
		n := copy(b, c.unread)
		c.unread = c.unread[n:]
		return n, nil
	}
	return c.Conn.Read(b)
}

func (c *callerConn) Write(b []byte) (_ int, err error) {
	defer contain.AsError(&err)
	return c.Conn.Write(b)
}

func (c *callerConn) SetWriteDeadline(deadline time.Time) error {
	if c.endless.Load() {
		return nil
	}
	return c.Conn.SetWriteDeadline(deadline)
}

// peerState reports whether the client has sent its FIN, and whether the connection is over.
// Either may have come behind data that has not been read.
func (c *callerConn) peerState() (finished, over bool) {
	if c.socket != nil {
		return c.socket.PeerState()
	}
	if engines, ok := c.accepted.(interface{ PeerState() (finished, over bool) }); ok {
		return engines.PeerState()
	}
	return false, c.accepted.RemoteAddr() == nil // as tsnet's stack shows it
}

// CloseWrite lets an upgraded connection pass on a half-close, and lets the
// server deliver an error before it closes.
func (c *callerConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *callerConn) Close() error {
	finish := func() { c.end(func() { c.socket.Finish(c.server.ctx) }) }
	if !c.lingers.Swap(false) {
		finish()
		return nil
	}
	c.server.closing.Add(1)
	go func() { // Drain waits for it, and Close ends it
		defer c.server.closing.Add(-1)
		defer contain.Connection(c.reset)
		defer finish()
		c.discardUpload()
	}()
	return nil
}

// discardUpload lets a client finish its writing. A reset would fail that, and many
// clients would then never look at the answer.
func (c *callerConn) discardUpload() {
	_ = c.CloseWrite() // a client that has gone shows in the read
	discardRest(c.server.ctx, c.accepted, c.accepted.SetReadDeadline)
}

// reset tells the client that what it has read is not all. tsnet's stack, which
// carries Funnel, has no way to send one.
func (c *callerConn) reset() {
	if lingering, ok := c.accepted.(interface{ SetLinger(int) error }); ok && !c.closed.Load() {
		_ = lingering.SetLinger(0) // fails only if it is closed already
	}
	c.end(func() { c.socket.ResetSoon(c.server.ctx) })
}

// end returns at once. closeSocket is for the kernel's connections, and may wait.
func (c *callerConn) end(closeSocket func()) {
	c.closing.Do(func() {
		c.closed.Store(true)
		if c.socket == nil {
			defer c.release()
			_ = c.Conn.Close() // there is nobody left to tell
			return
		}
		_ = c.socket.SetDeadline(time.Now()) // ends a Read or a Write; fails only once closed
		c.server.closing.Add(1)
		go func() { // Drain waits for it, and Close ends it
			defer c.server.closing.Add(-1)
			contain.Run(closeSocket, c.socket.Reset)
			contain.Run(c.release, nil)
		}()
	})
}

func (c *callerConn) release() {
	c.session.Close()
	c.authSession.Close()
	c.mirrorSession.Close()
	c.charge.Release()
	c.slot.Release()
}

type callerKey struct{}

func withCaller(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, callerKey{}, underTLS(conn))
}

func connOf(ctx context.Context) *callerConn { return ctx.Value(callerKey{}).(*callerConn) }

func underTLS(conn net.Conn) net.Conn {
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return conn
}
