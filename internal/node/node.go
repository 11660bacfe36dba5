// Package node is the appliance's membership of a tailnet. It runs tsnet on a
// device that the caller supplies, logs in when it must, advertises what it is
// told to, and reports what the tailnet grants. It forwards nothing.
//
// A [Node] runs until the context of [Node.Run] ends.
package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/tsnet"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Config is what a Node needs for its whole life.
type Config struct {
	ControlURL string
	// StateDir holds the identity. An Ephemeral node keeps that in memory, and
	// uses the directory only as a last resort for scratch files.
	StateDir    string
	Ephemeral   bool
	Port        uint16
	Credentials Credentials
}

// Adverts is what the node tells the tailnet about itself.
type Adverts struct {
	Hostname string
	// Tags are requested at login. Changing them later would expire the node's key.
	Tags   []string
	Routes []netip.Prefix
}

// State is what the node knows of its place on the tailnet.
type State struct {
	// Grants is empty unless the node is logged in and running.
	Grants   exposure.Grants
	FQDN     string
	Problems []exposure.Problem
	// Advertised is set while the tailnet has been told the latest Adverts.
	Advertised bool
}

// Node is one machine on a tailnet.
type Node struct {
	cfg     Config
	log     *zap.Logger
	changed func()
	secrets redactor
	client  atomic.Pointer[local.Client] // nil while tsnet is not running
	guts    atomic.Pointer[guts]

	advertsChanged chan struct{}
	sightChanged   chan struct{}

	mu         sync.Mutex
	want, told *Adverts
	advertErr  string
	sight      sight
}

// New returns a Node that calls changed, which must not block, whenever its
// State may have changed.
func New(cfg Config, log *zap.Logger, changed func()) *Node {
	return &Node{
		cfg: cfg, log: log, changed: changed,
		advertsChanged: make(chan struct{}, 1), sightChanged: make(chan struct{}, 1),
	}
}

// Run joins the tailnet through device, once Advertise has given it a name.
// It fails only for what no retry can mend.
func (n *Node) Run(ctx context.Context, device tun.Device) (err error) {
	state, err := openState(n.cfg, n.logf)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, state.close()) }()
	select {
	case <-n.advertsChanged:
		retry.Wake(n.advertsChanged)
	case <-ctx.Done():
		return nil
	}
	var key string
	if !state.hasIdentity() {
		if key, err = n.firstKey(ctx); err != nil || ctx.Err() != nil {
			return err
		}
	}
	adverts := n.adverts()
	server := &tsnet.Server{
		Dir: state.dir, Store: state.store, Ephemeral: n.cfg.Ephemeral, Port: state.port(n.cfg.Port),
		ControlURL: n.cfg.ControlURL, Hostname: adverts.Hostname, AdvertiseTags: adverts.Tags, AuthKey: key,
		Tun: &ownedDevice{device, n}, Logf: n.logf, UserLogf: n.logf,
	}
	client, err := server.LocalClient()
	if err != nil {
		return fmt.Errorf("start tsnet: %s", n.secrets.redact(err.Error()))
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	n.client.Store(client)
	defer n.client.Store(nil)

	var workers sync.WaitGroup
	workers.Go(func() { n.watch(ctx, client) })
	workers.Go(func() { n.keepAdvertised(ctx, client) })
	workers.Go(func() { n.keepLoggedIn(ctx, client, key != "") })
	workers.Wait()
	return nil
}

// State returns the node's present state.
func (n *Node) State() State {
	n.mu.Lock()
	defer n.mu.Unlock()
	state := State{FQDN: n.sight.fqdn, Problems: n.sight.problems(), Advertised: n.want != nil && n.told == n.want}
	if n.sight.backend == ipn.Running.String() {
		state.Grants = n.sight.grants
	}
	if n.advertErr != "" {
		state.Problems = append(state.Problems, exposure.Problem{
			Reason: exposure.AdvertiseFailed, Message: n.advertErr, Cure: "check that the state store can be written",
		})
	}
	return state
}

// Metrics returns tsnet's own metrics in the Prometheus text format, or nothing
// before tsnet has started.
func (n *Node) Metrics(ctx context.Context) ([]byte, error) {
	client := n.client.Load()
	if client == nil {
		return nil, nil
	}
	return client.UserMetrics(ctx)
}

// logf is tsnet's log, which is chatty and of use only for debugging.
func (n *Node) logf(format string, args ...any) {
	if n.log.Core().Enabled(zap.DebugLevel) {
		n.log.Named("tsnet").Debug(n.secrets.redact(fmt.Sprintf(format, args...)))
	}
}
