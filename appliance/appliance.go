// Package appliance wires sources of Specs to a fleet of nodes, which is often a fleet of one.
// A node's loop compiles a Plan whenever its Spec, the tailnet or DNS changes, and
// installs it in the node's engine. The loop does only local work; whatever can be slow is a worker.
//
// An [Appliance] runs until the context of [Appliance.Run] ends, then drains.
package appliance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/dnat"
	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// Config is fixed for the life of an Appliance.
type Config struct {
	// Sources are in order of precedence.
	Sources   []Source
	Placement exposure.Placement
	// ReadsObjects is set if a source may have Objects. Who holds what is then stored.
	ReadsObjects bool
	// HoldRules, if set, is told how many rules each namespace holds, once that is known.
	HoldRules func(map[string]int)
	// Prepare, if set, may change each node's Spec before that is compiled.
	Prepare func(exposure.Spec) exposure.Spec
	// Recorders keep the record of the home node. Each one's Report has the Problems of those before it.
	Recorders []Recorder[exposure.Report]
	// StatusWriter, if set, keeps that of all nodes.
	StatusWriter Recorder[exposure.FleetReport]
	// Group, if set, makes the appliance one of several replicas.
	Group *group.Group
	// ManageServices lets the Group's leader define Tailscale Services, with the node's OAuth client.
	ManageServices bool
	// ForgetAfter is how long a node, or the Group's Service, outlasts its object.
	ForgetAfter time.Duration
	// Node is the home node's. Its state also has the list of the other nodes.
	Node node.Config
	// AdoptFrom has directories of other programs' nodes. An app with no identity takes a copy of the one that has its name.
	AdoptFrom []string
	// StoreOf is as in nodeset.Config. The Term is that in which this pod has the node.
	StoreOf func(id string, in placement.Term) nodeset.Store
	// Domain may be nil.
	Domain *Domain
	// Spread, if set, shares the nodes with other pods.
	Spread *Spread

	// Firewall, if set, chooses the kernel engine.
	Firewall        dnat.Firewall
	Limits          dataplane.Limits
	ResolveInterval time.Duration
	DrainTimeout    time.Duration
	HeaderTimeout   time.Duration
	// FlowLog logs each TCP connection and UDP session that a peer opens.
	AccessLog, FlowLog bool
	// HandoverDelay is how long Services are served after they are withdrawn, or a pod waits for another to take its apps.
	HandoverDelay time.Duration
	// MemoryLimit is how many bytes the process may use, the kernel's socket buffers included.
	// With zero, only Limits bound what flows hold.
	MemoryLimit int64
	// PodAddr is where rules for local callers listen. The zero value is every address.
	PodAddr netip.Addr
	// PodNetwork, if set, puts the node's addresses on the host. Run closes it.
	PodNetwork *podnet.Network
	// LocalAPI, if it has a Path, serves reads to Tailscale's command line.
	LocalAPI localapi.Config
	// AdminAddr may be empty if AdminSocket, the name of a Unix socket, is not.
	AdminAddr, AdminSocket string
	// PageAudience, if set, may see the page on the home node.
	PageAudience *exposure.Audience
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
type Recorder[R exposure.Report | exposure.FleetReport] interface {
	// Run works until ctx ends, and calls changed when its Problems have. An error
	// stops the appliance at once, with no drain.
	Run(ctx context.Context, changed func()) error
	// Record takes the latest Report, and returns the Recorder's own Problems. One
	// with the reason Starting keeps the appliance from becoming ready. It must not block.
	Record(R) []exposure.Problem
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
	*admin.Server
	fleet *fleet
}

// shared is what all nodes of a process use.
type shared struct {
	registry  *prometheus.Registry
	memory    *limit.Budget
	quotas    limit.Quotas
	paths     dataplane.Paths
	resolver  *backend.Resolver
	health    backend.Health
	book      tally.Book
	down      atomic.Pointer[map[netip.AddrPort]string]
	adminPort uint16
	// suspects are those of all Specs, since one node's Service may be another's ExternalName.
	suspects atomic.Pointer[[]exposure.Suspect]
	// sites says how the tailnet knows each Site of the Fleet, in whichever pod that is.
	sites atomic.Pointer[map[exposure.SiteID]exposure.SiteAddress]
	// closed holds the home node's ways into the tailnet. No node may lead a peer to one.
	closed    backend.ClosedSockets
	accessLog atomic.Bool
	local     *localPorts
	// tunnelBytes are counted into by every node.
	tunnelBytes *prometheus.CounterVec
}

// New opens the admin port. It stores nothing and contacts nothing. The caller must call Run, which releases what New took.
func New(cfg Config) (*Appliance, error) {
	cfg.Logger = cmp.Or(cfg.Logger, zap.NewNop())
	process := &shared{registry: prometheus.NewRegistry(), memory: limit.Unlimited(), tunnelBytes: newTunnelBytes()}
	if cfg.MemoryLimit > 0 {
		process.memory = limit.NewBudget(cfg.MemoryLimit)
	}
	process.local = newLocalPorts(cfg)
	process.registry.MustRegister(process.tunnelBytes)
	process.down.Store(new(map[netip.AddrPort]string))
	process.sites.Store(new(map[exposure.SiteID]exposure.SiteAddress))
	process.accessLog.Store(cfg.AccessLog)
	tailnetPage, err := openTailnetPage(&cfg)
	if err != nil {
		return nil, err
	}
	f := newFleet(cfg, process)
	if cfg.Spread != nil {
		if f.pods, err = newPods(cfg); err != nil {
			return nil, err
		}
	}
	server, err := admin.Listen(admin.Options{
		Addr: cfg.AdminAddr, Socket: cfg.AdminSocket, HideMetrics: cfg.HideMetrics, Version: cfg.Version, Logger: cfg.Logger,
		LogLevel: cfg.LogLevel, AccessLog: &process.accessLog, Registry: process.registry, Memory: process.memory, Snapshot: f.snapshot,
		Forget: f.forgetNow, Book: &process.book, Answered: process.health.HaveAnswered, MemoryLimit: cfg.MemoryLimit, TailnetPage: tailnetPage,
	})
	if err != nil && f.pods != nil {
		return nil, errors.Join(err, f.pods.listener.Close())
	} else if err != nil {
		return nil, err
	}
	process.adminPort = server.Addr().AddrPort().Port()
	lookup := backend.SystemLookup
	if cfg.PodNetwork != nil {
		lookup = cfg.PodNetwork.Lookup
	}
	process.resolver = backend.NewResolver(lookup, cfg.ResolveInterval, f.refresh)
	return &Appliance{server, f}, nil
}

// Format prints none of the credentials and keys that the appliance holds, whatever the verb.
func (*Appliance) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[appliance]") }

// Plan returns that of the home node.
func (a *Appliance) Plan() *exposure.Plan { return a.fleet.state.Load().home().Plan }

// Plans returns those of the nodes that run, the home node's first.
func (a *Appliance) Plans() (plans []*exposure.Plan) {
	for _, n := range a.fleet.snapshot().Nodes {
		plans = append(plans, n.Plan)
	}
	return plans
}

// Reload resolves the backends' names again.
func (a *Appliance) Reload() { a.fleet.resolver.Reload() }

// SkipDrain cuts the handover and the drain short, whether they have begun or not.
func (a *Appliance) SkipDrain() { a.fleet.skipDrain() }

// Run serves until ctx ends or a part fails for good. It then goes unready,
// drains, resets what is left, and leaves the tailnet.
func (a *Appliance) Run(ctx context.Context) error {
	f := a.fleet
	ctx, f.failure = watchForFailure(ctx, f.skipDrain)
	// The workers outlive ctx: a Spec that removes draining flows still applies.
	workers := startWorkers(ctx, f.failure)
	workers.start(a.Server.Run)
	if f.pods != nil {
		workers.start(func(ctx context.Context) error { return f.pods.serve(ctx, a.ForPods()) })
	}
	for i, source := range f.cfg.Sources {
		workers.start(func(ctx context.Context) error { return source(ctx, func(spec exposure.Spec) { f.publish(i, spec) }) })
	}
	workers.start(func(ctx context.Context) error {
		f.health.Follow(ctx, f.backends, f.noteDown)
		return nil
	})
	workers.start(f.pruneBook)
	f.run(ctx)
	workers.stop()
	f.local.accepting.Wait()
	f.resolver.Close()
	return f.failure.result()
}
