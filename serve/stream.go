package serve

import (
	"context"
	"crypto/tls"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/tally"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// stream carries a connection that is not HTTP: one whose TLS ends here, or one from Funnel.
// pools must be of the table that has the stream, since a later one may lack its Pool.
func (s *Server) stream(c *callerConn, stream *exposure.PlannedStream, pools map[exposure.PoolID]*exposure.PlannedPool) {
	ctx, cancel := context.WithCancelCause(s.ctx)
	defer cancel(nil)
	defer c.Close()
	defer contain.Connection(c.reset)
	defer context.AfterFunc(ctx, contain.Func(c.reset, nil))()
	x := &exchange{caller: &c.caller, conn: c, stream: stream, owner: s.ownerOf(&c.caller, stream.Origin), out: recorder{started: time.Now()}}
	c.countAgainst(x.owner.App)
	x.upgraded.Store(&cancel)
	if !s.inFlight.add(x) {
		s.metrics.refuse(refusedRequestLimit)
		return
	}
	defer s.inFlight.remove(x)
	// Once it is in flight, it cannot be missed by a Plan that comes after this check.
	if !s.table.Load().siteOf(x.caller).streams(x) {
		s.metrics.refuse(refusedNotPublished)
		return
	}
	chosen := stream.Backends[exposure.Weighted(stream.Backends, rand.Uint64())]
	if err := s.carry(ctx, c, stream, pools[chosen.Pool]); err != nil {
		s.log.Debug("stream", zap.Stringer("client", c.caller.addr), zap.Stringer("rule", stream.Origin), zap.Error(err))
	}
}

// streams reports whether the site has the stream of x, and lets its caller in.
func (s *site) streams(x *exchange) bool {
	l := s.listeners[x.caller.dialled.Port()]
	if l == nil {
		return false
	}
	candidates := l.Streams
	if named, _ := s.streamFor(l, x.stream.Host); named != nil {
		candidates = []exposure.PlannedStream{*named}
	}
	return slices.ContainsFunc(candidates, func(now exposure.PlannedStream) bool {
		reaches := x.caller.via == viaTailnet || x.caller.via == viaFunnel && len(now.Reach.Funnel) > 0
		return now.StreamID == x.stream.StreamID && now.TerminateTLS == x.stream.TerminateTLS && reaches && now.Admits(x.caller.addr.Addr())
	})
}

func (s *Server) carry(ctx context.Context, c *callerConn, stream *exposure.PlannedStream, pool *exposure.PlannedPool) error {
	client := side{c, c}
	dial := func() (*backend.Conn, error) { return s.dialStream(ctx, c, stream, pool) }
	if stream.TerminateTLS {
		secure := tls.Server(c, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			config := &tls.Config{MinVersion: s.tls.MinVersion, GetCertificate: s.tls.GetCertificate}
			if slices.Contains(hello.SupportedProtos, http2.NextProtoTLS) && s.http2Backends.speaks(pool.ID, dial) {
				config.NextProtos = []string{http2.NextProtoTLS}
			}
			return config, nil
		}})
		handshake, cancel := context.WithTimeout(ctx, s.opts.HeaderTimeout)
		defer cancel()
		if err := secure.HandshakeContext(handshake); err != nil {
			return err
		}
		client = side{secure, secure}
	}
	server, err := dial()
	if err != nil {
		s.metrics.failures.Inc()
		s.opts.Tally.Refuse(stream.App(), "backend_unreachable")
		if stream.Host != "" {
			c.reset()
		}
		return err
	}
	var flow tally.Flow
	s.opts.Tally.Open(&flow, stream.App(), exposure.TCP, exposure.Flow{Src: c.caller.addr, Dst: c.caller.dialled})
	defer flow.Close()
	return s.splice(ctx, client, c, side{server, server}, server, flow.Carried)
}

func (s *Server) dialStream(ctx context.Context, c *callerConn, stream *exposure.PlannedStream, pool *exposure.PlannedPool) (*backend.Conn, error) {
	if err := backend.CheckAdminPort(pool, pool.Addrs...); err != nil {
		return nil, err
	}
	dialer := s.opts.Dialer
	server, err := dialer.DialTCPWithin(ctx, c.charge.Budget(), dialer.Order(pool, pool.Addrs, c.caller.addr.Addr()))
	if err != nil {
		return nil, err
	}
	if err := server.Introduce(stream.ProxyProtocol, exposure.Flow{Src: c.caller.addr, Dst: s.frontend(&c.caller)}); err != nil {
		server.Reset()
		return nil, err
	}
	return server, nil
}

// http2Backends remembers which backends of streams speak HTTP/2. One is asked only when a client offers that.
type http2Backends struct {
	mu    sync.Mutex
	since time.Time
	known map[exposure.PoolID]bool
}

func (b *http2Backends) speaks(id exposure.PoolID, dial func() (*backend.Conn, error)) bool {
	b.mu.Lock()
	if time.Since(b.since) > time.Minute {
		b.since, b.known = time.Now(), map[exposure.PoolID]bool{}
	}
	speaks, known := b.known[id]
	b.mu.Unlock()
	if known {
		return speaks
	}
	conn, err := dial()
	if err != nil {
		return false
	}
	defer conn.Close()
	speaks = httpclient.SpeaksHTTP2(conn)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.known[id] = speaks
	return speaks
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
