package serve

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// greet notes the name that a TLS client asks for, and returns the virtual host for that, if any.
func (t *table) greet(hello *tls.ClientHelloInfo) (*caller, *virtualHost) {
	from := &hello.Conn.(*callerConn).caller
	site := t.siteOf(from)
	from.serverName = site.fullName(strings.ToLower(hello.ServerName))
	if l := site.listeners[from.dialled.Port()]; l != nil {
		return from, l.hostForTLS(from.serverName)
	}
	return from, nil
}

func (s *Server) certificateFor(hello *tls.ClientHelloInfo) (_ *tls.Certificate, err error) {
	defer contain.AsError(&err)
	table := s.table.Load()
	from, h := table.greet(hello)
	cert := table.certificate(from, hello.ServerName)
	if h != nil {
		return h.certificate(hello, cert), nil
	}
	return cert, nil
}

// configFor returns nil unless the client is to be asked for a certificate.
func (s *Server) configFor(hello *tls.ClientHelloInfo) (_ *tls.Config, err error) {
	defer contain.AsError(&err)
	table := s.table.Load()
	from, h := table.greet(hello)
	asked := table.siteOf(from).guardIndex.CertificatesFor(from.serverName)
	if h == nil || h.clientCAs == nil && !h.AsksForCertificate && asked == nil {
		return nil, nil
	}
	from.wasAskedForCertificate = true
	config := s.tls.Clone()
	config.SessionTicketsDisabled = true
	if h.clientCAs != nil {
		from.clientCA = h.ClientCA
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, h.clientCAs
		return config, nil
	}
	config.ClientAuth, config.ClientCAs = tls.RequestClientCert, issuersOf(asked) // each request is judged by its own policy
	return config, nil
}

// issuersOf names to a browser the authorities whose certificates it should offer. With nil, it may offer any.
func issuersOf(asked []*exposure.ClientCertificate) *x509.CertPool {
	if asked == nil || slices.ContainsFunc(asked, func(c *exposure.ClientCertificate) bool { return c.AnyIssuer }) {
		return nil
	}
	issuers, seen := x509.NewCertPool(), map[string]bool{}
	for _, c := range asked {
		if !seen[c.CA] {
			seen[c.CA] = true
			issuers.AppendCertsFromPEM([]byte(c.CA))
		}
	}
	return issuers
}

// sortByName is for a port on which some names are Streams.
func (s *Server) sortByName(c *callerConn) {
	defer contain.Connection(c.reset)
	stop := context.AfterFunc(s.ctx, contain.Func(c.reset, nil))
	defer stop()
	greeting := ReadGreeting(c, true, s.opts.HeaderTimeout)
	c.unread = append(greeting.read, c.unread...)
	stop()
	table := s.table.Load()
	site := table.siteOf(&c.caller)
	l := site.listeners[c.caller.dialled.Port()]
	if !greeting.isWhole || l == nil {
		c.reset()
		return
	}
	c.caller.serverName = site.fullName(greeting.Host)
	switch stream, isHTTP := site.streamFor(l, c.caller.serverName); {
	case stream != nil:
		s.stream(c, stream, table.pools)
	case isHTTP:
		s.httpConns.Add(1)
		s.serveTLS(c)
	default:
		s.metrics.refuse(refusedNoRule)
		c.reset()
	}
}
