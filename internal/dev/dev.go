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
	"sync"
	"time"

	"go.uber.org/zap"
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
	ca        *authority
	appliance *appliance.Appliance
	client    *embedded.Client
	status    exposure.Status
	greeted   func()
	// plans are those of the nodes, once all have joined.
	plans []*exposure.Plan

	mu sync.Mutex
	// specs has the latest of each node, by its name.
	specs map[string]exposure.Spec
}

// Run serves cfg.Sources, or the built-in sample.
func Run(ctx context.Context, opts Options, cfg appliance.Config) (err error) {
	d := &demo{Options: opts, specs: map[string]exposure.Spec{}}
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
	adminAddrs := []string{"127.0.0.1:9002", "127.0.0.1:0"}
	if cfg.AdminAddr != "" {
		adminAddrs = []string{cfg.AdminAddr}
	}
	for _, cfg.AdminAddr = range adminAddrs {
		if d.appliance, err = appliance.New(cfg); err == nil {
			break
		}
	}
	if err != nil {
		return err
	}
	d.appliance.SkipDrain()
	d.greeted = func() {}
	if level := cfg.LogLevel; level != nil && level.Level() == zap.WarnLevel { // the greeting comes first, and lists them
		level.SetLevel(zap.ErrorLevel)
		d.greeted = func() { level.SetLevel(zap.WarnLevel) }
	}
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
	d.mu.Lock()
	d.specs[spec.Hostname] = spec
	d.mu.Unlock()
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
	for _, plan := range d.plans {
		if err := d.reach(startCtx, network, plan); err != nil {
			return err
		}
	}
	if d.specOf(d.plans[0]).Outbound.Uses() {
		if err := d.serveOnClient(); err != nil {
			return err
		}
		d.awaitTargets(startCtx)
	}
	d.greet()
	if d.Once {
		return d.check(ctx)
	}
	return d.serveLocally(ctx)
}

// specOf goes by the name that the node asks for, of which one that has none is the home node.
func (d *demo) specOf(plan *exposure.Plan) exposure.Spec {
	d.mu.Lock()
	defer d.mu.Unlock()
	if spec, isNamed := d.specs[plan.Hostname]; isNamed {
		return spec
	}
	return d.specs[""]
}

// reach waits until the client can reach all that one node has.
func (d *demo) reach(ctx context.Context, network *embedded.Tailnet, plan *exposure.Plan) error {
	if slices.ContainsFunc(d.specOf(plan).Routes, func(r exposure.Route) bool { return r.Prefix.Bits() == 0 }) {
		if err := d.client.UseExitNode(ctx, network.Node(plan.Hostname).StableID); err != nil {
			return fmt.Errorf("choose the exit node: %w", err)
		}
	}
	for _, site := range plan.Sites() {
		if !site.IsVIP() || site.State.Active() {
			if err := d.client.Await(ctx, site.Addrs[0]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *demo) greet() {
	defer d.greeted()
	for _, plan := range d.plans {
		console.Fprintf(d.Out, "%s is up at %s, on a tailnet inside this process.\n\n", plan.FQDN, plan.Addrs[0])
		for _, e := range plan.Exposures() {
			console.Fprintf(d.Out, "  %s\n", e)
		}
		console.Fprintf(d.Out, "\n")
	}
	if d.Once { // its report has the Problems
		return
	}
	for _, p := range d.status.Problems {
		console.Fprintf(d.Out, "%s\n\n", p)
	}
}

// passing holds the Problems that this tailnet mends by itself.
var passing = []exposure.Reason{
	exposure.Starting, exposure.RouteNotApproved, exposure.VIPNotApproved, exposure.ServiceNotApproved, exposure.CertificatePending,
}

// awaitAppliance waits until the appliance has done all that it can.
func (d *demo) awaitAppliance(ctx context.Context) error {
	for {
		d.status = d.appliance.Status(ctx)
		d.plans = d.appliance.Plans()
		isPassing := func(p exposure.Problem) bool { return slices.Contains(passing, p.Reason) }
		isJoining := func(plan *exposure.Plan) bool { return len(plan.Addrs) == 0 }
		isSettled := !slices.ContainsFunc(d.status.Problems, isPassing) && !slices.ContainsFunc(d.plans, isJoining)
		if isSettled && len(d.plans) > 0 {
			return nil
		} else if isSettled && (d.status.Ready || len(d.status.Problems) > 0) {
			return fmt.Errorf("nothing is exposed: %v", d.status.Problems)
		}
		if !retry.Sleep(ctx, 10*time.Millisecond, nil) {
			return fmt.Errorf("the appliance did not start: %v", d.status.Problems)
		}
	}
}

func (d *demo) nodeAddr() netip.Addr { return d.plans[0].Addrs[0] }

// target is a destination on the tailnet that gets a local address and a check.
type target struct {
	proto exposure.Protocol
	dst   netip.AddrPort
	// web is set for a port that serves HTTP.
	web  *exposure.PlannedListener
	site *exposure.PlannedSite
}

func (t target) String() string { return fmt.Sprintf("%s %s", t.proto, t.dst) }

func (d *demo) targets() (all []target) {
	reach := d.Reach // of the first node
	for _, plan := range d.plans {
		all = append(all, targetsOf(plan, d.specOf(plan), reach)...)
		reach = nil
	}
	return all
}

func targetsOf(plan *exposure.Plan, spec exposure.Spec, reach []netip.AddrPort) (targets []target) {
	add := func(t target) {
		if !slices.ContainsFunc(targets, func(have target) bool { return have.proto == t.proto && have.dst == t.dst }) {
			targets = append(targets, t)
		}
	}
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
	portsOf := plan.Addrs[0]
	for _, site := range spec.Sites {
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
	for _, dst := range reach {
		if !dst.Addr().IsValid() {
			dst = netip.AddrPortFrom(portsOf, dst.Port())
		}
		add(target{proto: exposure.TCP, dst: dst})
	}
	return targets
}

// hasWildcard reports whether more is exposed than any list of ports can show.
func (d *demo) hasWildcard() bool {
	return slices.ContainsFunc(d.plans, func(plan *exposure.Plan) bool {
		spec := d.specOf(plan)
		return len(spec.Routes) > 0 || spec.HasListener(func(l exposure.Listener) bool { return l.Port == 0 })
	})
}
