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
	"github.com/tsappliance/tsappliance/internal/retry"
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
	// PeerOf returns one address for all the source addresses of a peer, so
	// that they share its limits. It runs on the packet path and must not block.
	PeerOf func(netip.Addr) netip.Addr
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
	draining  bool
	paused    bool
	pending   map[tuple]*flow // flows whose handshake has not finished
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

// PauseVIPs makes the engine ignore new connections to VIPs, or take them again.
// Their clients retry, and by then may have another replica to go to.
func (e *Engine) PauseVIPs(paused bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.paused = paused
}

// VIPFlows returns the TCP connections that are open on VIPs, but for those of silent clients.
func (e *Engine) VIPFlows() []exposure.Flow {
	e.mu.Lock()
	defer e.mu.Unlock()
	var flows []exposure.Flow
	for f := range e.flows {
		if e.plan.Load().IsVIP(f.dst.Addr()) && !e.silence.has(f) {
			flows = append(flows, f.flow())
		}
	}
	return flows
}

// Drain refuses new flows from peers and waits for the open ones to end, or for ctx. A UDP
// session has no end, so it counts as over once it has been quiet for a second.
// So does the flow of a silent client.
func (e *Engine) Drain(ctx context.Context) error {
	e.mu.Lock()
	e.draining = true
	e.mu.Unlock()
	for {
		e.silence.endServed()
		if !e.busy() {
			return nil
		}
		if !retry.Sleep(ctx, 20*time.Millisecond, nil) {
			return ctx.Err()
		}
	}
}

func (e *Engine) busy() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.sessions {
		if s.idleFor() < time.Second {
			return true
		}
	}
	for _, c := range e.calls {
		if c.idleFor() < time.Second {
			return true
		}
	}
	return len(e.flows) > e.silence.count()
}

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
	e.draining, e.closed = true, true
	for _, s := range e.sessions {
		contain.Run(s.endLocked, nil)
	}
	for _, c := range e.calls {
		contain.Run(c.endLocked, nil)
	}
}
