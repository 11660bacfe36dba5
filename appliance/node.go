package appliance

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/egress"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tally"
	"github.com/tsappliance/tsappliance/serve"
)

// nodeConfig is the Config as one node sees it.
type nodeConfig struct {
	Config
	// runsRecorders is set unless they outlast the node.
	runsRecorders bool
	// app is whose share all its traffic counts against. On the home node it is empty, and each namespace has its own.
	app string
	// tenure is nil unless pods share the nodes.
	tenure *placement.Tenure
}

// nodeLoop is one node, with the engine and the HTTP server that only its traffic reaches.
type nodeLoop struct {
	*shared
	cfg nodeConfig
	log *zap.Logger
	// turned is called after each turn of the loop. It must not block.
	turned   func()
	node     *node.Node
	engine   engine
	web      *serve.Server
	egress   *egress.Server
	replica  *replica
	tally    *tally.Flows
	flowLog  flowLog
	compiler exposure.Cache // belongs to the loop

	wake      chan struct{} // something that the Plan depends on has changed
	failed    chan error    // from the parts that were made before run
	spec      atomic.Pointer[exposure.Spec]
	state     atomic.Pointer[nodeState]
	traffic   atomic.Pointer[recentTraffic]
	draining  atomic.Bool
	withdrawn atomic.Bool
	// handingOver is set once the Services are withdrawn, which comes before the plain VIPs.
	handingOver atomic.Bool
	// lastHeld is when a packet last came for an address that was not granted, in Unix nanoseconds.
	lastHeld atomic.Int64
}

// newNodeLoop sets up the engine. The caller must call run, which releases it.
func newNodeLoop(cfg nodeConfig, process *shared, log *zap.Logger, turned func()) (*nodeLoop, error) {
	n := &nodeLoop{shared: process, cfg: cfg, log: log, turned: turned, wake: make(chan struct{}, 1)}
	n.failed = make(chan error, 1)
	n.state.Store(startingState())
	n.traffic.Store(new(recentTraffic))
	cfg.Node.ReadsRoutes = cfg.PodNetwork != nil
	n.node = node.New(cfg.Node, log, node.Hooks{
		Changed:  n.changed,
		Draining: n.draining.Load,
		Moving:   cfg.tenure.IsMoving, Displaced: cfg.tenure.IsLost, Unsure: cfg.tenure.IsUnsure, Rival: cfg.tenure.NoteRival,
		Waking: cfg.tenure.IsWaking,
		Funnel: func(conn net.Conn, src netip.AddrPort, port uint16) { n.web.ServeFunnel(conn, src, port) },
		Denied: func(flow exposure.Flow) { n.engine.Egress().Denied(flow) },
		TakeAnswer: func(flow exposure.Flow, packet []byte) bool {
			return n.engine.Egress().TakeAnswer(flow, packet)
		},
	})
	n.replica = newReplica(cfg.Config, n.node)
	n.tally = n.newTally()
	n.web = serve.New(serve.Options{
		Identify: n.node.Identify, Logger: log, Metrics: n.registry, AccessLog: &n.accessLog, HeaderTimeout: cfg.HeaderTimeout,
		App: cfg.app, PeerOf: n.node.PeerOf, Tally: n.tally,
		MaxRequests: cfg.Limits.Flows, MaxRequestsPerClient: cfg.Limits.FlowsPerPeer, Quotas: &n.quotas, Memory: n.memory,
		Dialer: &backend.Dialer{
			Timeout: cfg.Limits.DialTimeout, PeerTimeout: cfg.Limits.PeerTimeout, Memory: n.memory, OnFailure: n.resolver.Suspect,
			Shared: &n.health, Forbids: n.closed.Forbids,
		},
	})
	var err error
	n.engine, err = n.newEngine()
	if err != nil {
		n.web.Close()
		return nil, err
	}
	n.egress = n.newEgress()
	return n, nil
}

// Format prints none of the credentials and keys that the node holds, whatever the verb.
func (*nodeLoop) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[node]") }

func (n *nodeLoop) isHome() bool         { return n.cfg.app == "" }
func (n *nodeLoop) plan() *exposure.Plan { return n.state.Load().Plan }
func (n *nodeLoop) changed()             { retry.Wake(n.wake) }

// These are for the admin port.
func (n *nodeLoop) Peers(ctx context.Context) ([]exposure.Peer, error) { return n.node.Peers(ctx) }
func (n *nodeLoop) Metrics(ctx context.Context) ([]byte, error)        { return n.node.Metrics(ctx) }
func (n *nodeLoop) Traffic() []page.Sample                             { return n.traffic.Load().samples }

func (n *nodeLoop) AddWaiting(byApp map[string]tally.Waiting) { n.web.AddWaiting(byApp) }

func (n *nodeLoop) publish(spec exposure.Spec) {
	n.spec.Store(&spec)
	n.changed()
}

// fail stops the node. The first error is enough.
func (n *nodeLoop) fail(err error) {
	select {
	case n.failed <- err:
	default:
	}
}

func (n *nodeLoop) awaitFailure(ctx context.Context) error {
	select {
	case err := <-n.failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

// run stops the node at once when ctx ends.
func (n *nodeLoop) run(ctx context.Context) error {
	ctx, failure := watchForFailure(ctx, func() {})
	// The workers outlive ctx, since the resets of the last flows need the tunnel.
	workers := startWorkers(ctx, failure)
	device := n.device()
	workers.start(n.awaitFailure)
	workers.start(n.loop)
	workers.start(n.reviewPod)
	workers.start(n.followTraffic)
	workers.start(n.logFlows)
	workers.start(func(ctx context.Context) error { return n.replica.keeper.run(ctx, n.changed) })
	workers.start(n.serveLocalAPI)
	workers.start(func(ctx context.Context) error { return n.replica.run(ctx, n.changed) })
	workers.start(func(ctx context.Context) error { return n.node.Run(ctx, device) })
	// Recorders stop last, so that they save what the node writes as it stops.
	recorders := startWorkers(ctx, failure)
	if n.cfg.runsRecorders {
		recorders = startRecorders(ctx, failure, n.cfg.Recorders, n.changed)
	}

	<-ctx.Done()
	// A step that panics must not spare the others, or the node's state would stay open.
	for _, step := range []func(){n.engine.reset, workers.stop, n.egress.Close, recorders.stop, n.web.Close} {
		contain.Worker(ctx, step)()
	}
	return errors.Join(failure.result(), n.engine.release())
}
