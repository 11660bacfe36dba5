package serve

import (
	"context"
	"crypto/tls"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// stream carries a connection that is not HTTP: one whose TLS ends here, or one from Funnel.
func (s *Server) stream(c *callerConn, stream *exposure.PlannedStream) {
	ctx, cancel := context.WithCancelCause(s.ctx)
	defer cancel(nil)
	defer c.Close()
	defer context.AfterFunc(ctx, c.reset)()
	x := &exchange{caller: &c.caller, stream: stream, cancel: cancel}
	table := s.table.Load()
	if !table.siteOf(x.caller).streams(x) {
		s.metrics.refuse(refusedNotPublished)
		return
	} else if !s.inFlight.add(x) {
		s.metrics.refuse(refusedRequestLimit)
		return
	}
	defer s.inFlight.remove(x)
	if err := s.carry(ctx, c, stream, table.addrs(stream.Backends)); err != nil {
		s.log.Debug("stream", zap.Stringer("client", c.caller.addr), zap.Stringer("rule", stream.Origin), zap.Error(err))
	}
}

// streams reports whether the site has the stream of x, and lets its caller in.
func (s *site) streams(x *exchange) bool {
	l := s.listeners[x.caller.dialled.Port()]
	return l != nil && slices.ContainsFunc(l.Streams, func(now exposure.PlannedStream) bool {
		reaches := x.caller.via == viaTailnet || x.caller.via == viaFunnel && len(now.Reach.Funnel) > 0
		return now.StreamID == x.stream.StreamID && now.TerminateTLS == x.stream.TerminateTLS && reaches && now.Admits(x.caller.addr.Addr())
	})
}

func (s *Server) carry(ctx context.Context, c *callerConn, stream *exposure.PlannedStream, addrs []netip.AddrPort) error {
	client := side{c, c}
	if stream.TerminateTLS {
		secure := tls.Server(c, &tls.Config{MinVersion: s.tls.MinVersion, GetCertificate: s.tls.GetCertificate})
		handshake, cancel := context.WithTimeout(ctx, s.opts.HeaderTimeout)
		defer cancel()
		if err := secure.HandshakeContext(handshake); err != nil {
			return err
		}
		client = side{secure, secure}
	}
	server, err := s.opts.Dialer.DialTCP(ctx, addrs)
	if err != nil {
		s.metrics.failures.Inc()
		return err
	}
	err = server.Introduce(stream.ProxyProtocol, exposure.Flow{Src: c.caller.addr, Dst: s.frontend(&c.caller)})
	if err != nil {
		server.Reset()
		c.reset()
		return err
	}
	return s.splice(ctx, client, c, side{server, server}, server)
}

// frontend gives a Funnel client the node's address of its own family.
func (s *Server) frontend(c *caller) netip.AddrPort {
	for _, addr := range s.table.Load().plan.Addrs {
		if c.via == viaFunnel && addr.Is4() == c.addr.Addr().Is4() {
			return netip.AddrPortFrom(addr, c.dialled.Port())
		}
	}
	return c.dialled
}
