// Package serve answers HTTP on the connections that an engine hands it. It
// chooses a certificate, routes by host and path, says who the caller is, and
// proxies to the backend.
//
// It opens no listener and decides nothing that the Plan has not. A [Server]
// runs from [New] until [Server.Close].
package serve

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
	"github.com/tsappliance/tsappliance/internal/web/auth"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

const (
	maxHeaderBytes = 64 << 10
	idleTimeout    = 2 * time.Minute
	// maxPublicConns bounds the connections from Funnel, and apart from them those from the
	// cluster. No engine has counted either.
	maxPublicConns = 4096
)

// Options configure a Server.
type Options struct {
	// Identify says who is at src, with those of the named capabilities that the
	// tailnet grants it at dst. It returns false for a peer that the tailnet has dropped.
	// It is called for every request.
	Identify func(src, dst netip.Addr, caps []string) (exposure.Identity, bool)
	// PeerOf, if set, returns one address for all the source addresses of a peer.
	PeerOf func(netip.Addr) netip.Addr
	// App, if set, is whose share everything counts against. Otherwise each namespace has its own.
	App    string
	Dialer *backend.Dialer
	// Memory, if set, is charged for connections and requests. Past it they are refused.
	Memory *limit.Budget
	// HeaderTimeout bounds a TLS handshake, and the reading of a request's headers.
	HeaderTimeout time.Duration
	// MaxRequests and MaxRequestsPerClient bound the requests in flight.
	MaxRequests, MaxRequestsPerClient int
	// Quotas, if set, makes those two count the requests of other Servers too.
	Quotas *limit.Quotas
	// Tally, if set, counts by app.
	Tally *tally.Flows
	// AccessLog, if set, says for each request whether it is logged.
	AccessLog *atomic.Bool
	Logger    *zap.Logger
	Metrics   prometheus.Registerer
}

// Server is the HTTP side of an appliance.
type Server struct {
	opts    Options
	log     *zap.Logger
	metrics *metrics
	memory  *limit.Budget
	client  *httpclient.Client
	tls     *tls.Config
	// failureLog spaces the lines about backends.
	failureLog    rate.Sometimes
	http2Backends http2Backends
	// taking gets the new connections. From Retire to Resume it is parting.
	taking  atomic.Pointer[httpServer]
	parting *httpServer
	// pauseEnds is nil unless Funnel and the cluster have to wait.
	pauseEnds atomic.Pointer[chan struct{}]
	// httpConns counts the connections that the HTTP servers have.
	httpConns atomic.Int32
	// lastAccepted is when the latest connection came, in Unix nanoseconds.
	lastAccepted atomic.Int64
	// These count open connections. They are apart so that the internet cannot starve the cluster.
	funnelConns, clusterConns *limit.Quota
	closing                   atomic.Int32 // kernel sockets that still have something to deliver
	inFlight                  inFlight
	mirrored                  atomic.Int32
	passwords                 *auth.Passwords

	applyMu sync.Mutex
	table   atomic.Pointer[table]

	ctx  context.Context // ends with Close
	stop context.CancelFunc
	wg   sync.WaitGroup
}

// New returns a Server that has no routes until it is given a Plan.
func New(opts Options) *Server {
	s := &Server{opts: opts, log: cmp.Or(opts.Logger, zap.NewNop()), failureLog: rate.Sometimes{Interval: 10 * time.Second}}
	s.metrics, s.passwords = newMetrics(opts.Metrics), auth.NewPasswords()
	s.opts.Tally = cmp.Or(opts.Tally, new(tally.Flows))
	s.metrics.book = s.opts.Tally.Book // after the series of requests with no route have been opened
	s.opts.AccessLog = cmp.Or(opts.AccessLog, new(atomic.Bool))
	s.memory = cmp.Or(opts.Memory, limit.Unlimited())
	s.funnelConns, s.clusterConns = limit.NewQuota(maxPublicConns, maxPublicConns), limit.NewQuota(maxPublicConns, maxPublicConns)
	s.inFlight = newInFlight(opts, s.metrics.inFlight)
	s.client = httpclient.New(opts.Dialer, s.memory)
	s.table.Store(s.build(&exposure.Plan{}, &table{}))
	s.tls = &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"},
		GetCertificate: s.certificateFor, GetConfigForClient: s.configFor,
	}
	ctx, stop := context.WithCancel(context.Background())
	s.ctx, s.stop = ctx, stop
	s.parting = s.startHTTPServer(true)
	s.taking.Store(s.startHTTPServer(false))
	s.wg.Go(func() { s.keepChecking(ctx) })
	s.wg.Go(func() { s.client.Run(ctx) })
	return s
}

// Apply installs a Plan. A request in flight ends only if the Plan would now
// refuse it; one whose backend has changed stays on the old one.
func (s *Server) Apply(plan *exposure.Plan) {
	s.applyMu.Lock()
	defer s.applyMu.Unlock()
	old := s.table.Load()
	if plan.SameButForPools(old.plan) {
		next := *old
		next.pools = plan.Pools
		s.table.Store(&next)
		s.client.Follow(plan.Pools)
		return
	}
	next := s.build(plan, old)
	s.table.Store(next)
	s.recheck()
	s.client.Keep(next.groups)
	old.retire(next)
}

// ServeConn takes over a connection from a peer. Its local address gives the site and the port.
func (s *Server) ServeConn(conn net.Conn) {
	from := caller{addr: addrPort(conn.RemoteAddr()), dialled: addrPort(conn.LocalAddr()), via: viaTailnet}
	from.peer = from.addr.Addr()
	if s.opts.PeerOf != nil {
		from.peer = s.opts.PeerOf(from.peer)
	}
	s.accept(s.newCallerConn(conn, from))
}

// ServeFunnel takes over a connection from the internet client at src.
func (s *Server) ServeFunnel(conn net.Conn, src netip.AddrPort, port uint16) {
	s.acceptPublic(s.newCallerConn(conn, caller{addr: src, dialled: netip.AddrPortFrom(netip.Addr{}, port), via: viaFunnel}), s.funnelConns)
}

// ServeCluster takes over a connection to the host's own address. If its Greeting has been read, it is served for that host alone.
func (s *Server) ServeCluster(conn net.Conn, greeting Greeting) {
	dialled := netip.AddrPortFrom(netip.Addr{}, addrPort(conn.LocalAddr()).Port())
	src := addrPort(conn.RemoteAddr())
	c := s.newCallerConn(conn, caller{addr: src, peer: src.Addr(), dialled: dialled, via: viaCluster, onlyHost: greeting.Host})
	c.unread = greeting.read
	s.acceptPublic(c, s.clusterConns)
}

func (s *Server) acceptPublic(c *callerConn, room *limit.Quota) {
	// Among themselves, Funnel's visitors each have a share.
	if room.Take(&c.slot, limit.Owner{App: c.app, Peer: c.caller.addr.Addr()}, c) != limit.Taken {
		s.metrics.refuse(refusedConnLimit)
		_ = c.Close()
		return
	}
	pauseEnds := s.pauseEnds.Load()
	if pauseEnds == nil {
		s.accept(c)
		return
	}
	go func() { // Close ends it
		select {
		case <-*pauseEnds:
			s.accept(c)
		case <-s.ctx.Done():
			_ = c.Close()
		}
	}()
}

// Pause keeps the new connections of Funnel and the cluster waiting, unread, or lets them in. No engine sees those.
func (s *Server) Pause(paused bool) {
	if paused {
		s.pauseEnds.CompareAndSwap(nil, new(make(chan struct{})))
	} else if pauseEnds := s.pauseEnds.Swap(nil); pauseEnds != nil {
		close(*pauseEnds)
	}
}

func (s *Server) accept(c *callerConn) {
	defer contain.Connection(c.reset)
	s.lastAccepted.Store(time.Now().UnixNano())
	table := s.table.Load()
	l := table.siteOf(&c.caller).listeners[c.caller.dialled.Port()]
	if l == nil {
		_ = c.Close()
		return
	}
	cost := connCost
	if l.TLS {
		cost += tlsCost
	}
	if !s.admit(&c.charge, &c.caller, limit.Owner{App: c.app, Peer: c.caller.peer}, c, cost) {
		s.metrics.refuse(refusedMemoryLimit)
		c.reset()
		return
	}
	c.boundBuffers()
	switch {
	case len(l.Streams) > 0:
		go s.stream(c, &l.Streams[0], table.pools) // inFlight counts it, and Close ends it
	case l.hasNames:
		go s.sortByName(c) // the header timeout bounds it
	case l.TLS:
		s.httpConns.Add(1)
		go s.serveTLS(c) // the header timeout bounds it
	default:
		s.servePlain(c)
	}
}

// Retire tells every client to reconnect once its request is answered, and closes
// idle connections. New ones are still served, for one request each.
func (s *Server) Retire() {
	if last := s.taking.Swap(s.parting); last != s.parting {
		go last.shut(s.ctx) // Close ends it
	}
}

// Resume lets new connections last again.
func (s *Server) Resume() {
	if s.taking.Load() == s.parting {
		s.taking.Store(s.startHTTPServer(false))
	}
}

// Work returns the requests that are with a backend. One more entry stands for all connections, and began with the latest.
func (s *Server) Work() (work []exposure.Work) {
	for _, x := range s.inFlight.list() {
		work = append(work, exposure.Work{Kind: exposure.Lasting, Began: x.out.started})
	}
	if s.httpConns.Load()+s.closing.Load() > 0 {
		work = append(work, exposure.Work{Kind: exposure.WebConnection, Began: time.Unix(0, s.lastAccepted.Load())})
	}
	return work
}

// AddWaiting adds the requests that are with a backend to those of their apps.
func (s *Server) AddWaiting(byApp map[string]tally.Waiting) {
	for _, x := range s.inFlight.list() {
		if x.stream != nil {
			continue
		}
		app := x.route.Origin.App()
		waiting := byApp[app]
		waiting.InFlight++
		if x.call.AwaitsAnswer() && (waiting.Since.IsZero() || x.out.started.Before(waiting.Since)) {
			waiting.Since = x.out.started
		}
		byApp[app] = waiting
	}
}

// Close ends every request and connection.
func (s *Server) Close() {
	s.stop()
	_, _ = s.taking.Load().http.Close(), s.parting.http.Close() // their errors are the listeners', which have none
	s.wg.Wait()
	s.Apply(&exposure.Plan{})
}

func addrPort(addr net.Addr) netip.AddrPort {
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}
