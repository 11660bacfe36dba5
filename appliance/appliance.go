// Package appliance wires a source of Specs to one node, or to a node for each object.
// A node's loop compiles a Plan whenever the Spec, the tailnet or DNS changes, and
// installs it in the node's engine. The loop does only local work; whatever can be slow is a worker.
//
// An [Appliance] runs until the context of [Appliance.Run] ends, then drains.
package appliance

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/dnat"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// Config is fixed for the life of an Appliance.
type Config struct {
	Source Source
	// Each Recorder's Report has the Problems of those before it.
	Recorders []Recorder
	// Group, if set, makes the appliance one of several replicas.
	Group *group.Group
	// ManageServices lets the Group's leader define Tailscale Services, with the node's OAuth client.
	ManageServices bool
	// ForgetAfter is how long the Group keeps a Service, and its certificate, that no object asks for.
	ForgetAfter time.Duration
	Node        node.Config
	// PerObject, if set, runs the Spec's Nodes. Node then says where the list of them is kept.
	PerObject *nodeset.Config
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
	// PodNetwork, if set, puts the node's addresses on the host. Run closes it.
	PodNetwork *podnet.Network
	// LocalAPI, if it has a Path, serves reads to Tailscale's command line.
	LocalAPI localapi.Config
	// AdminAddr may be empty if AdminSocket, the name of a Unix socket, is not.
	AdminAddr, AdminSocket string
	// HideMetrics keeps them to loopback.
	HideMetrics bool
	Version     string
	Logger      *zap.Logger
	// LogLevel, if set, is the Logger's, and the admin port may change it.
	LogLevel *zap.AtomicLevel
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

// Appliance is a process's nodes, and all that they expose.
type Appliance struct {
	*shared
	cfg   Config
	log   *zap.Logger
	admin []net.Listener
	nodes nodes
}

// shared is what all nodes of a process use.
type shared struct {
	registry  *prometheus.Registry
	memory    *limit.Budget
	quotas    limit.Quotas
	resolver  *backend.Resolver
	health    backend.Health
	down      atomic.Pointer[map[netip.AddrPort]string]
	adminPort uint16
	// suspects are those of the whole Spec, since one node's Service may be another's ExternalName.
	suspects  atomic.Pointer[[]exposure.Suspect]
	accessLog atomic.Bool
	// tunnelBytes are counted into by every node.
	tunnelBytes struct{ direct, relayed prometheus.Counter }
}

// nodes is a nodeLoop, or a fleet of them.
type nodes interface {
	// run serves until ctx ends or a part fails for good, and then drains.
	run(ctx context.Context) error
	publish(exposure.Spec)
	// refresh says that DNS or the health of backends has changed.
	refresh()
	skipDrain()
	// readiness returns the latest view, as a drain changes it.
	readiness() view
}

// New opens the admin port and sets up the engine. It stores nothing and contacts
// nothing. The caller must call Run, which releases what New took.
func New(cfg Config) (*Appliance, error) {
	a := &Appliance{
		cfg: cfg, log: cmp.Or(cfg.Logger, zap.NewNop()),
		shared: &shared{registry: prometheus.NewRegistry(), memory: limit.Unlimited()},
	}
	if cfg.MemoryLimit > 0 {
		a.memory = limit.NewBudget(cfg.MemoryLimit)
	}
	a.down.Store(new(map[netip.AddrPort]string))
	a.suspects.Store(new([]exposure.Suspect))
	a.accessLog.Store(cfg.AccessLog)
	err := a.listenAdmin()
	if err != nil {
		return nil, err
	}
	a.adminPort = a.AdminAddr().AddrPort().Port()
	lookup := backend.SystemLookup
	if cfg.PodNetwork != nil {
		lookup = cfg.PodNetwork.Lookup
	}
	a.resolver = backend.NewResolver(lookup, cfg.ResolveInterval, func() { a.nodes.refresh() })
	if cfg.PerObject != nil {
		a.nodes = newFleet(cfg, a.shared, a.log)
	} else {
		a.nodes, err = newNodeLoop(cfg, a.shared, a.log, func() {})
	}
	if err != nil {
		for _, ln := range a.admin {
			err = errors.Join(err, ln.Close())
		}
		return nil, err
	}
	a.registerMetrics()
	return a, nil
}

// Plan returns the Plan in force. It is empty where each object has a node.
func (a *Appliance) Plan() *exposure.Plan { return a.nodes.readiness().plan }

// SkipDrain cuts the handover and the drain short, whether they have begun or not.
func (a *Appliance) SkipDrain() { a.nodes.skipDrain() }

// Run serves until ctx ends or a part fails for good. It then goes unready,
// drains, resets what is left, and leaves the tailnet.
func (a *Appliance) Run(ctx context.Context) error {
	ctx, failure := watchForFailure(ctx, a.SkipDrain)
	// The workers outlive ctx: a Spec that removes draining flows still applies.
	workers := startWorkers(ctx, failure)
	for _, ln := range a.admin {
		workers.start(func(ctx context.Context) error { return a.serveAdmin(ctx, ln) })
	}
	workers.start(func(ctx context.Context) error { return a.cfg.Source(ctx, a.publish) })
	workers.start(func(ctx context.Context) error {
		a.health.Follow(ctx, a.noteDown)
		return nil
	})
	failure.note(a.nodes.run(ctx))
	workers.stop()
	a.resolver.Close()
	return failure.result()
}

func (a *Appliance) publish(spec exposure.Spec) {
	a.suspects.Store(new(spec.Pools.Suspects(a.adminPort)))
	a.nodes.publish(spec)
	a.resolver.Follow(spec.Pools.Names())
}

func (a *Appliance) noteDown(down map[netip.AddrPort]string) {
	a.down.Store(&down)
	a.nodes.refresh()
}
