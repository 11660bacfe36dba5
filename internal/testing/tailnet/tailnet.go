// Package tailnet is the control plane of the tests. It adds to the embedded one what
// Tailscale's source says of hosted control: it approves no route and no host of a
// Service unasked, elects one router for each route, and moves clients late. A test can also take its servers away.
package tailnet

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/dev/embedded"
)

// Domain is the tailnet's MagicDNS suffix.
const Domain = embedded.Domain

// Client is a plain tsnet node that accepts routes.
type Client = embedded.Client

// HostedMoveDelay is the longest that hosted control takes to move clients, according
// to kube/services in Tailscale's source.
const HostedMoveDelay = 15 * time.Second

// Options configure a Tailnet.
type Options struct {
	// Addr is where the servers listen. The default is 127.0.0.1.
	Addr netip.Addr
	// AutoApprove stands for a policy whose autoApprovers cover every route and
	// Service. Without it, they wait for Approve and ApproveHost.
	AutoApprove bool
	// MoveDelay is how late clients learn that a Service has another host, or that
	// a route is withdrawn. The default is HostedMoveDelay.
	MoveDelay time.Duration
	// Configure may change the control server before it starts.
	Configure func(*testcontrol.Server)
}

// Tailnet is a running control plane.
type Tailnet struct {
	embedded.Servers
	// ControlGate and RelayGate are the ways in to the control server and to DERP.
	ControlGate, RelayGate *Gate

	wg sync.WaitGroup
	// silencings counts the calls of SilenceOpenStreams.
	apart      atomic.Pointer[string]
	silencings atomic.Int64

	// ctx ends with Close.
	ctx         context.Context
	cancel      context.CancelFunc
	autoApprove bool

	// mu guards what follows, and is held while the control server is told of it.
	mu        sync.Mutex
	members   map[key.NodePublic]*member
	services  map[tailcfg.ServiceName]*service
	defined   int // how many Services there have been
	domains   []string
	moveDelay time.Duration

	primaries       map[netip.Prefix]*member
	preferredRouter string
}

// Start opens every socket before it returns, on the calling thread, so a
// caller that has entered a network namespace gets a tailnet inside it.
func Start(opts Options) (*Tailnet, error) {
	ctx, cancel := context.WithCancel(context.Background())
	t := &Tailnet{
		ctx: ctx, cancel: cancel, autoApprove: opts.AutoApprove, moveDelay: cmp.Or(opts.MoveDelay, HostedMoveDelay),
		members: map[key.NodePublic]*member{}, services: map[tailcfg.ServiceName]*service{},
	}
	err := t.Start(embedded.Options{
		Addr: opts.Addr,
		Configure: func(control *testcontrol.Server) error {
			control.HoldMapRequest = t.onMapRequest
			if opts.Configure != nil {
				opts.Configure(control)
			}
			return t.editMaps(control)
		},
		WrapControl: func(ln net.Listener) net.Listener {
			t.ControlGate = newGate(ln)
			return t.ControlGate
		},
		WrapRelay: func(ln net.Listener) net.Listener {
			t.RelayGate = newGate(ln)
			return t.RelayGate
		},
	})
	if err != nil {
		cancel()
		return nil, err
	}
	return t, nil
}

// Approve makes routes, and no others, the approved routes of a node.
func (t *Tailnet) Approve(node *tailcfg.Node, routes ...netip.Prefix) {
	t.change(func() { t.member(node.Key).approved = slices.Clone(routes) })
}

// SetMoveDelay changes Options.MoveDelay for the moves that have not begun.
func (t *Tailnet) SetMoveDelay(delay time.Duration) {
	t.change(func() { t.moveDelay = delay })
}

// Close stops the servers. Close the nodes first.
func (t *Tailnet) Close() error {
	// Under the lock, so that nothing is added to wg from here on.
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	err := t.Servers.Close()
	t.wg.Wait()
	return err
}
