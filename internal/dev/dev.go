// Package dev is `tsappliance dev`. It runs the real appliance on an embedded
// tailnet, beside a client node, and opens local ports that lead into that
// client, so that ordinary programs can send traffic across the tunnel.
//
// It is a part of the command, and the one internal package that imports
// appliance. [Run] returns when its context ends, or after one check.
package dev

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/dev/embedded"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

const startTimeout = time.Minute

// Options configure Run.
type Options struct {
	// ServesSample is set if nothing else is exposed.
	ServesSample bool
	// Listen is the first local address.
	Listen string
	// Reach lists further TCP destinations. One without an address is on the node.
	Reach []netip.AddrPort
	Once  bool
	Out   io.Writer
}

type demo struct {
	Options
	sample    *sample // nil if the user said what to expose
	spec      atomic.Pointer[exposure.Spec]
	ca        *authority
	appliance *appliance.Appliance
	client    *embedded.Client
	status    exposure.Status
}

// Run serves cfg.Sources, or the built-in sample.
func Run(ctx context.Context, opts Options, cfg appliance.Config) (err error) {
	d := &demo{Options: opts}
	if opts.ServesSample {
		if d.sample, err = startSample(); err != nil {
			return err
		}
		defer d.sample.close()
		cfg.Sources, cfg.Placement = []appliance.Source{appliance.Fixed(d.sample.spec())}, exposure.Placement{}
	}
	if d.ca, err = newAuthority(); err != nil {
		return err
	}
	defer d.ca.close()
	network, err := embedded.Start()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, network.Close()) }()

	cfg.Node = node.Config{ControlURL: network.URL, Ephemeral: true, Issuer: d.ca.issue}
	cfg.Prepare = func(spec exposure.Spec) exposure.Spec { return d.prepare(spec, network) }
	// The usual port comes first, so that a plain `tsappliance status` finds it.
	for _, cfg.AdminAddr = range []string{"127.0.0.1:9002", "127.0.0.1:0"} {
		if d.appliance, err = appliance.New(cfg); err == nil {
			break
		}
	}
	if err != nil {
		return err
	}
	d.appliance.SkipDrain()
	runCtx, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() {
		stopped <- d.appliance.Run(runCtx)
		stop()
	}()
	err = d.run(runCtx, network)
	interrupted := runCtx.Err() != nil
	stop()
	if runErr := <-stopped; runErr != nil || interrupted && !d.Once {
		return runErr
	}
	return err
}

// prepare makes up the certificates that the node's Spec lacks, and defines its Services.
func (d *demo) prepare(spec exposure.Spec, network *embedded.Tailnet) exposure.Spec {
	spec = d.ca.fillIn(spec)
	d.spec.Store(&spec)
	for _, site := range exposure.Compile(spec, exposure.Facts{}).VIPs {
		if name := site.VIP.Service; name != "" {
			network.DefineService(tailcfg.ServiceName(name))
		}
	}
	return spec
}

func (d *demo) run(ctx context.Context, network *embedded.Tailnet) (err error) {
	startCtx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	if err := d.awaitAppliance(startCtx); err != nil {
		return err
	}
	if d.client, err = network.Join(startCtx, clientName); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.client.Close()) }()
	if slices.ContainsFunc(d.spec.Load().Routes, func(r exposure.Route) bool { return r.Prefix.Bits() == 0 }) {
		if err := d.client.UseExitNode(startCtx, network.Node(d.status.Hostname).StableID); err != nil {
			return fmt.Errorf("choose the exit node: %w", err)
		}
	}
	for _, site := range d.appliance.Plan().Sites() {
		if !site.IsVIP() || site.State.Active() {
			if err := d.client.Await(startCtx, site.Addrs[0]); err != nil {
				return err
			}
		}
	}
	if d.spec.Load().Outbound.Uses() {
		if err := d.serveOnClient(); err != nil {
			return err
		}
		d.awaitTargets(startCtx)
	}
	console.Fprintf(d.Out, "%s is up at %s, on a tailnet inside this process.\n\n", d.status.FQDN, d.nodeAddr())
	for _, e := range d.status.Exposures {
		console.Fprintf(d.Out, "  %s\n", e)
	}
	console.Fprintf(d.Out, "\n")
	if d.Once {
		return d.check(ctx)
	}
	return d.serveLocally(ctx)
}

// passing holds the Problems that this tailnet mends by itself.
var passing = []exposure.Reason{
	exposure.Starting, exposure.RouteNotApproved, exposure.VIPNotApproved, exposure.ServiceNotApproved, exposure.CertificatePending,
}

// awaitAppliance waits until the appliance has done all that it can.
func (d *demo) awaitAppliance(ctx context.Context) error {
	for {
		d.status = d.appliance.Status(ctx)
		if len(d.status.Addresses) > 0 && !slices.ContainsFunc(d.status.Problems, func(p exposure.Problem) bool {
			return slices.Contains(passing, p.Reason)
		}) {
			return nil
		}
		if !retry.Sleep(ctx, 10*time.Millisecond, nil) {
			return fmt.Errorf("the appliance did not start: %v", d.status.Problems)
		}
	}
}

func (d *demo) nodeAddr() netip.Addr { return d.status.Addresses[0] }

// target is a destination on the tailnet that gets a local address and a check.
type target struct {
	proto exposure.Protocol
	dst   netip.AddrPort
	// web is set for a port that serves HTTP.
	web  *exposure.PlannedListener
	site *exposure.PlannedSite
}

func (t target) String() string { return fmt.Sprintf("%s %s", t.proto, t.dst) }

func (d *demo) targets() []target {
	var targets []target
	add := func(t target) {
		if !slices.ContainsFunc(targets, func(have target) bool { return have.proto == t.proto && have.dst == t.dst }) {
			targets = append(targets, t)
		}
	}
	plan := d.appliance.Plan()
	addrs := map[exposure.VIP]netip.Addr{}
	for _, site := range plan.Sites() {
		if len(site.Addrs) == 0 {
			continue
		}
		addrs[site.VIP] = site.Addrs[0]
		for i, l := range site.Listeners {
			add(target{exposure.TCP, netip.AddrPortFrom(site.Addrs[0], l.Port), &site.Listeners[i], site})
		}
	}
	portsOf := d.nodeAddr()
	for _, site := range d.spec.Load().Sites {
		for _, l := range site.Listeners { // in the order in which they were given
			addr, planned := addrs[site.VIP]
			switch {
			case !planned || l.Kind != exposure.KindTCP && l.Kind != exposure.KindUDP:
			case l.Port == 0:
				portsOf = addr
			default:
				add(target{proto: exposure.Protocol(l.Kind), dst: netip.AddrPortFrom(addr, l.Port)})
			}
		}
	}
	for _, dst := range d.Reach {
		if !dst.Addr().IsValid() {
			dst = netip.AddrPortFrom(portsOf, dst.Port())
		}
		add(target{proto: exposure.TCP, dst: dst})
	}
	return targets
}

// hasWildcard reports whether more is exposed than any list of ports can show.
func (d *demo) hasWildcard() bool {
	spec := d.spec.Load()
	return len(spec.Routes) > 0 || spec.HasListener(func(l exposure.Listener) bool { return l.Port == 0 })
}
