package serve

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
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
}

type callerConn struct {
	net.Conn
	caller  caller
	release func() // may be nil
}

func (c *callerConn) Close() error {
	if c.release != nil {
		c.release()
	}
	return c.Conn.Close()
}

// CloseWrite lets an upgraded connection pass on a half-close, and lets the
// server deliver an error before it closes.
func (c *callerConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return c.Close()
}

type callerKey struct{}

func withCaller(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, callerKey{}, &conn.(*callerConn).caller)
}

func callerOf(ctx context.Context) *caller { return ctx.Value(callerKey{}).(*caller) }
