// Package dataplane is the userspace engine. It is a [tun.Device] that leads to a
// gVisor network stack, and relays the TCP connections and UDP sessions that a
// Plan admits to ordinary sockets. It needs no privilege.
//
// The tunnel, its access rules and the making of Plans belong to others.
// An [Engine] runs from [New] until [Engine.Close].
package dataplane

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// Options configure an Engine. Only Limits is required.
type Options struct {
	Limits Limits
	// Quotas, if set, makes Limits count the flows of other Engines too.
	Quotas *limit.Quotas
	// App, if set, is whose share every flow counts against. Otherwise each namespace has its own.
	App string
	// Memory bounds what flows may hold. Without it, only Limits do.
	Memory *limit.Budget
	Logger *zap.Logger
	// Metrics receives the engine's collectors.
	Metrics prometheus.Registerer
	// Tally, if set, counts the flows that peers open, but for those to an HTTP listener.
	Tally *tally.Flows
	// PeerOf returns one address for all the source addresses of a peer, so
	// that they share its limits. It runs on the packet path and must not block.
	PeerOf func(netip.Addr) netip.Addr
	// Paths, if set, is shared with other Engines. WayTo returns where the tunnel sends a client's packets at present.
	Paths *Paths
	WayTo func(netip.Addr) netip.AddrPort
	// ServeConn takes over each connection to an HTTP listener of the Plan.
	ServeConn func(net.Conn)
	// OnDialFailure hears of each backend address that failed. It must not block.
	OnDialFailure func(netip.AddrPort)
	// Health, if set, is told which backend addresses answer.
	Health *backend.Health
	// OnHeld hears of each packet for an address that is not granted. It must not block.
	OnHeld func()
	// Guard, if set, has the sockets to which no flow may be sent.
	Guard *backend.ClosedSockets
	// MayOpen, if set, says whether the access rules let a peer open a UDP flow. It must not block.
	MayOpen func(exposure.Flow) bool
}

// Engine forwards what its Plan admits.
type Engine struct {
	limits    Limits
	app       string
	memory    *limit.Budget
	log       *zap.Logger
	metrics   *metrics
	tally     *tally.Flows
	peerOf    func(netip.Addr) netip.Addr
	serveConn func(net.Conn)
	onHeld    func()
	guard     *backend.ClosedSockets
	mayOpen   func(exposure.Flow) bool
	dialer    *backend.Dialer
	icmpLimit *rate.Limiter

	link       *link
	device     *device
	stack      *stack.Stack
	forwarders [len(handshakeBuffers)]*tcp.Forwarder
	held       heldSYNs
	silence    silentFlows

	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	wg     sync.WaitGroup // counts flows, sessions and probes; added to under mu

	// mu guards the tables. A flow is looked up and entered under one hold of
	// it, so Apply cannot miss a flow that an older Plan admitted.
	mu        sync.Mutex
	plan      atomic.Pointer[exposure.Plan] // written under mu
	paused    func(netip.Addr) bool         // nil unless some address is
	pending   map[tuple]*flow               // flows whose handshake has not finished
	flows     map[*flow]struct{}
	sessions  map[tuple]*session
	mappings  mappings
	quotas    quotas
	evictions limit.Evictions
	// The rest is for the flows that the node opens.
	calls            map[tuple]*udpCall
	lastPort         uint16
	hasSentDatagrams bool
	closed           bool
}

// tuple names a flow as the client sent it.
type tuple struct{ src, dst netip.AddrPort }

func (t tuple) flow() exposure.Flow { return exposure.Flow{Src: t.src, Dst: t.dst} }

// New returns an Engine that refuses everything until it is given a Plan.
func New(opts Options) (*Engine, error) {
	if err := opts.Limits.validate(); err != nil {
		return nil, err
	}
	e := &Engine{
		limits: opts.Limits, app: opts.App, log: opts.Logger, peerOf: opts.PeerOf, serveConn: opts.ServeConn, onHeld: opts.OnHeld,
		guard: cmp.Or(opts.Guard, new(backend.ClosedSockets)), mayOpen: opts.MayOpen,
		calls: map[tuple]*udpCall{}, lastPort: uint16(rand.Uint32()),
		memory:    opts.Memory,
		tally:     opts.Tally,
		metrics:   newMetrics(opts.Metrics),
		icmpLimit: rate.NewLimiter(icmpErrorsPerSecond, icmpErrorsPerSecond),
		link:      newLink(),
		pending:   map[tuple]*flow{},
		flows:     map[*flow]struct{}{},
		sessions:  map[tuple]*session{},
		mappings:  newMappings(),
		quotas:    newQuotas(opts.Limits, opts.Quotas),
	}
	if e.log == nil {
		e.log = zap.NewNop()
	}
	if e.memory == nil {
		e.memory = limit.Unlimited()
	}
	if e.peerOf == nil {
		e.peerOf = func(addr netip.Addr) netip.Addr { return addr }
	}
	e.dialer = &backend.Dialer{
		Timeout: e.limits.DialTimeout, PeerTimeout: e.limits.PeerTimeout,
		Memory: e.memory, OnFailure: opts.OnDialFailure, Shared: opts.Health,
	}
	e.link.findPath = cmp.Or(opts.Paths, new(Paths)).finder(opts.WayTo)
	e.link.sendHalves.fitTo(e.memory)
	e.plan.Store(&exposure.Plan{})
	e.device = newDevice(e.link, e.screen)
	if err := e.startStack(); err != nil {
		return nil, err
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	context.AfterFunc(e.ctx, e.memory.ReclaimWith(e.silence.evictFor))
	return e, nil
}

// Device returns the device to hand to WireGuard.
func (e *Engine) Device() tun.Device { return e.device }

// Apply installs a Plan. Flows whose exposure has gone are reset, even if another has
// taken over their port. The others stay on their backends, except UDP sessions whose
// backend has gone: those end, and their next datagram starts a new one.
func (e *Engine) Apply(plan *exposure.Plan) {
	defer e.held.release(plan, e.link)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.plan.Store(plan)
	for f := range e.flows {
		if !f.dialled && !plan.Keeps(f.flow(), f.admission) {
			f.cancel()
		}
	}
	for _, s := range e.sessions {
		verdict := plan.Lookup(exposure.UDP, s.flow())
		if !s.leadsTo(candidates(verdict, s.dst)) {
			s.endLocked()
		}
	}
}

// Pause makes the engine ignore new connections to some addresses, or with nil take all again.
// Their clients retry, and by then may have another process to go to.
func (e *Engine) Pause(paused func(netip.Addr) bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.paused = paused
}

// Work returns what a stop would cut, but for the connections of silent clients.
func (e *Engine) Work() (work []exposure.Work) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for f := range e.flows {
		kind := exposure.Lasting
		if f.admission.Action == exposure.Serve {
			kind = exposure.WebConnection
		}
		if !e.silence.has(f) {
			work = append(work, exposure.Work{Kind: kind, Began: f.began, At: f.dst.Addr()})
		}
	}
	addActive := func(f *udpFlow) {
		if f.idleFor() < exposure.DatagramsRest {
			work = append(work, exposure.Work{Kind: exposure.Datagrams, Began: f.began})
		}
	}
	for _, s := range e.sessions {
		addActive(&s.udpFlow)
	}
	for _, c := range e.calls {
		addActive(&c.udpFlow)
	}
	return work
}

// EndSilentWebFlows resets the silent clients' connections to an HTTP server, which would wait for them.
func (e *Engine) EndSilentWebFlows() { e.silence.endServed() }

// Close resets every flow and stops the engine. Call it before the tunnel
// closes, so that the resets reach their clients. The device is the tunnel's to close.
func (e *Engine) Close() {
	e.endSessions()
	// A tunnel that has stopped reading must not hold the flows' goroutines.
	stuck := time.AfterFunc(2*time.Second, e.link.Close)
	defer stuck.Stop()
	e.cancel()
	e.wg.Wait()
	e.link.flush()
	e.link.Close()
	e.stack.Destroy()
}

// endSessions also refuses all that comes later.
func (e *Engine) endSessions() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	for _, s := range e.sessions {
		contain.Run(s.endLocked, nil)
	}
	for _, c := range e.calls {
		contain.Run(c.endLocked, nil)
	}
}
