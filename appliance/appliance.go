// Package appliance wires a source of Specs, a node and an engine together. One
// loop compiles a Plan whenever the Spec, the tailnet or DNS changes, and
// installs it. The loop does only local work; whatever can be slow is a worker.
//
// An [Appliance] runs until the context of [Appliance.Run] ends, then drains.
package appliance

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/dnat"
	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/budget"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/node"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/kubewatch"
	"github.com/tsappliance/tsappliance/serve"
)

// Config is fixed for the life of an Appliance.
type Config struct {
	Source Source
	// Each Recorder's Report has the Problems of those before it.
	Recorders []Recorder
	// Group, if set, makes the appliance one of several replicas.
	Group *kubewatch.Group
	// ManageServices lets the Group's leader define Tailscale Services, with the node's OAuth client.
	ManageServices bool
	Node           node.Config
	// Hostname and Tags, if set, override the Spec's.
	Hostname string
	Tags     []string

	// Firewall, if set, chooses the kernel engine.
	Firewall        dnat.Firewall
	Limits          dataplane.Limits
	ResolveInterval time.Duration
	DrainTimeout    time.Duration
	HeaderTimeout   time.Duration
	AccessLog       bool
	// HandoverDelay is how long Services are served after they are withdrawn, before the drain.
	HandoverDelay time.Duration
	// MemoryLimit is how many bytes the process may use, the kernel's socket buffers included.
	// With zero, only Limits bound what flows hold.
	MemoryLimit int64
	// PodAddr is where rules for in-cluster callers listen. The zero value is every address.
	PodAddr netip.Addr
	// AdminAddr may be empty if AdminSocket, the name of a Unix socket, is not.
	AdminAddr, AdminSocket string
	// HideMetrics keeps them to loopback.
	HideMetrics bool
	Version     string
	Logger      *zap.Logger
}

// Source says what to expose. It calls publish with each new Spec until ctx
// ends, and returns an error only if it cannot go on.
type Source func(ctx context.Context, publish func(exposure.Spec)) error

// Recorder keeps a record of the appliance somewhere else, such as an API server.
type Recorder interface {
	// Run works until ctx ends, and calls changed when its Problems have. An error
	// stops the appliance at once, with no drain.
	Run(ctx context.Context, changed func()) error
	// Record takes the latest Report, and returns the Recorder's own Problems. One
	// with the reason Starting keeps the appliance from becoming ready. It must not block.
	Record(exposure.Report) []exposure.Problem
}

// Fixed returns a Source whose Spec never changes.
func Fixed(spec exposure.Spec) Source {
	return func(_ context.Context, publish func(exposure.Spec)) error {
		publish(spec)
		return nil
	}
}

// Appliance is one node and all that it exposes.
type Appliance struct {
	cfg      Config
	log      *zap.Logger
	registry *prometheus.Registry
	memory   *budget.Budget
	admin    []net.Listener
	node     *node.Node
	engine   engine
	web      *serve.Server
	local    *localPorts
	resolver *backend.Resolver
	health   backend.Health
	replica  *replica
	compiler exposure.Cache // belongs to the loop

	wake      chan struct{} // something that the Plan depends on has changed
	hurry     chan struct{}
	spec      atomic.Pointer[exposure.Spec]
	view      atomic.Pointer[view]
	down      atomic.Pointer[map[netip.AddrPort]string]
	draining  atomic.Bool
	withdrawn atomic.Bool
	// handingOver is set once the Services are withdrawn, which comes before the plain VIPs.
	handingOver atomic.Bool
	// lastHeld is when a packet last came for an address that was not granted, in Unix nanoseconds.
	lastHeld atomic.Int64
}

// New opens the admin port and sets up the engine. It stores nothing and contacts
// nothing. The caller must call Run, which releases what New took.
func New(cfg Config) (*Appliance, error) {
	a := &Appliance{
		cfg: cfg, log: cmp.Or(cfg.Logger, zap.NewNop()), registry: prometheus.NewRegistry(),
		wake: make(chan struct{}, 1), hurry: make(chan struct{}, 1),
	}
	a.memory = budget.Unlimited()
	if cfg.MemoryLimit > 0 {
		a.memory = budget.New(cfg.MemoryLimit)
	}
	a.down.Store(new(map[netip.AddrPort]string))
	a.view.Store(&view{plan: &exposure.Plan{}, problems: []exposure.Problem{exposure.Wait("starting")}})
	var err error
	if err = a.listenAdmin(); err != nil {
		return nil, err
	}
	if cfg.Group != nil {
		cfg.Node.Vault = cfg.Group
		a.cfg.Recorders = slices.Concat([]Recorder{cfg.Group}, cfg.Recorders)
	}
	a.node = node.New(cfg.Node, a.log, node.Hooks{
		Changed: a.changed,
		Funnel:  func(conn net.Conn, src netip.AddrPort, port uint16) { a.web.ServeFunnel(conn, src, port) },
	})
	a.replica = newReplica(cfg, a.node)
	a.resolver = backend.NewResolver(backend.SystemLookup, cfg.ResolveInterval, a.changed)
	a.web = serve.New(serve.Options{
		Identify: a.node.Identify, Logger: a.log, Metrics: a.registry, AccessLog: cfg.AccessLog, HeaderTimeout: cfg.HeaderTimeout,
		MaxRequests: cfg.Limits.Flows, MaxRequestsPerClient: cfg.Limits.FlowsPerPeer, Memory: a.memory,
		Dialer: &backend.Dialer{
			Timeout: cfg.Limits.DialTimeout, PeerTimeout: cfg.Limits.PeerTimeout, Memory: a.memory, OnFailure: a.resolver.Suspect,
			Shared: &a.health,
		},
	})
	if a.engine, err = a.newEngine(); err != nil {
		a.web.Close()
		for _, ln := range a.admin {
			err = errors.Join(err, ln.Close())
		}
		return nil, err
	}
	a.local = &localPorts{addr: cfg.PodAddr, serve: a.engine.sparingReserve(a.web.ServeCluster), retry: a.changed}
	a.registerMetrics()
	return a, nil
}

// Plan returns the Plan in force.
func (a *Appliance) Plan() *exposure.Plan { return a.view.Load().plan }

// SkipDrain cuts the handover and the drain short, whether they have begun or not.
func (a *Appliance) SkipDrain() { retry.Wake(a.hurry) }

func (a *Appliance) changed() { retry.Wake(a.wake) }

// Run serves until ctx ends or a part fails for good. It then goes unready,
// drains, resets what is left, and leaves the tailnet.
func (a *Appliance) Run(ctx context.Context) error {
	// The workers outlive ctx: draining flows need the tunnel, and a Plan that
	// removes them still applies.
	workCtx, stopWork := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWork()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var workers sync.WaitGroup
	var mu sync.Mutex
	var failure error
	fail := func(err error) {
		if err != nil {
			mu.Lock()
			failure = errors.Join(failure, err)
			mu.Unlock()
			a.SkipDrain()
			stop()
		}
	}
	work := func(run func(context.Context) error) { workers.Go(func() { fail(run(workCtx)) }) }
	for _, ln := range a.admin {
		work(func(ctx context.Context) error { return a.serveAdmin(ctx, ln) })
	}
	work(a.loop)
	workers.Go(func() { a.health.Follow(workCtx, a.noteDown) })
	work(func(ctx context.Context) error { return a.replica.run(ctx, a.changed) })
	work(func(ctx context.Context) error { return a.node.Run(ctx, a.engine.device()) })
	work(func(ctx context.Context) error { return a.cfg.Source(ctx, a.publish) })
	// Recorders stop last, so that they save what the node writes as it stops.
	recordCtx, stopRecording := context.WithCancel(context.WithoutCancel(ctx))
	defer stopRecording()
	var recorders sync.WaitGroup
	for _, r := range a.cfg.Recorders {
		recorders.Go(func() { fail(r.Run(recordCtx, a.changed)) })
	}

	<-ctx.Done()
	a.drain(workCtx)
	a.engine.reset()
	stopWork()
	workers.Wait()
	stopRecording()
	recorders.Wait()
	a.web.Close()
	a.resolver.Close()
	return errors.Join(failure, a.engine.release())
}

func (a *Appliance) publish(spec exposure.Spec) {
	a.spec.Store(&spec)
	a.changed()
}

func (a *Appliance) noteDown(down map[netip.AddrPort]string) {
	a.down.Store(&down)
	a.changed()
}
