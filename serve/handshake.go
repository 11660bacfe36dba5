package serve

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// greet notes the name that a TLS client asks for, and returns the Gateway's listener for that, if any.
func (t *table) greet(hello *tls.ClientHelloInfo) (*caller, *gateway) {
	from := &hello.Conn.(*callerConn).caller
	site := t.siteOf(from)
	from.serverName = site.fullName(strings.ToLower(hello.ServerName))
	if l := site.listeners[from.dialled.Port()]; l != nil {
		return from, l.gatewayForTLS(from.serverName)
	}
	return from, nil
}

func (s *Server) certificateFor(hello *tls.ClientHelloInfo) (_ *tls.Certificate, err error) {
	defer contain.AsError(&err)
	table := s.table.Load()
	from, g := table.greet(hello)
	cert := table.certificate(from, hello.ServerName)
	if g != nil {
		return g.certificate(hello, cert), nil
	}
	return cert, nil
}

// configFor returns nil unless the client is to be asked for a certificate.
func (s *Server) configFor(hello *tls.ClientHelloInfo) (_ *tls.Config, err error) {
	defer contain.AsError(&err)
	from, g := s.table.Load().greet(hello)
	if g == nil || g.clientCAs == nil && !g.AsksForCertificate {
		return nil, nil
	}
	config := s.tls.Clone()
	if g.clientCAs == nil {
		config.ClientAuth = tls.RequestClientCert
		return config, nil
	}
	from.clientCA = g.ClientCA
	config.ClientAuth, config.ClientCAs, config.SessionTicketsDisabled = tls.RequireAndVerifyClientCert, g.clientCAs, true
	return config, nil
}

// helloReader lets TLS read a client's first message, and answer nothing.
type helloReader struct {
	net.Conn
	read bytes.Buffer
}

func (h *helloReader) Read(b []byte) (int, error) {
	n, err := h.Conn.Read(b)
	h.read.Write(b[:n])
	return n, err
}

func (*helloReader) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

// peekServerName leaves what it reads to be read again. TLS bounds how much that is.
func (c *callerConn) peekServerName(timeout time.Duration) (name string, isTLS bool) {
	reader := &helloReader{Conn: c.Conn}
	_ = c.SetReadDeadline(time.Now().Add(timeout)) // a closed connection shows in the read
	_ = tls.Server(reader, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name, isTLS = strings.ToLower(hello.ServerName), true
		return nil, errors.ErrUnsupported
	}}).Handshake() // it always fails
	_ = c.SetReadDeadline(time.Time{})
	c.unread = reader.read.Bytes()
	return name, isTLS
}

// streamFor returns nil if the client's connection is not a Stream's. It is then HTTPS, or nobody's.
func (l *listener) streamFor(serverName string) (_ *exposure.PlannedStream, isHTTP bool) {
	hostOf := func(s *exposure.PlannedStream) string { return s.Host }
	if l.gateways == nil {
		stream := exposure.Closest(l.Passthrough, serverName, hostOf)
		if stream != nil && stream.Host != serverName && (stream.Host != exposure.Wildcard(serverName) || l.owners[serverName] != nil) {
			stream = nil
		}
		return stream, true
	}
	g := l.gatewayForTLS(serverName)
	if g == nil {
		return nil, false
	}
	return exposure.Closest(g.Streams, serverName, hostOf), g.IsHTTP
}

// sortByName is for a port on which some names are Streams.
func (s *Server) sortByName(c *callerConn, server *httpServer) {
	defer contain.Connection(c.reset)
	stop := context.AfterFunc(s.ctx, contain.Func(c.reset, nil))
	defer stop()
	name, isTLS := c.peekServerName(s.opts.HeaderTimeout)
	stop()
	table := s.table.Load()
	site := table.siteOf(&c.caller)
	l := site.listeners[c.caller.dialled.Port()]
	if !isTLS || l == nil {
		c.reset()
		return
	}
	c.caller.serverName = site.fullName(name)
	switch stream, isHTTP := l.streamFor(c.caller.serverName); {
	case stream != nil:
		s.stream(c, stream, table.pools)
	case isHTTP:
		server.give(tls.Server(c, s.tls))
	default:
		s.metrics.refuse(refusedNoRule)
		c.reset()
	}
}
