package dnat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/firewall"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// checkInterval is how often the rules and routes are compared with what they should be.
	checkInterval = 2 * time.Second
	// applyWait is how long Apply waits for the firewall. iptables takes a process for each rule.
	applyWait = time.Second
)

// setting is a Plan, and the Host that its Ruleset was made for.
type setting struct {
	plan *exposure.Plan
	host Host
}

// Engine has the kernel forward what its Plan admits.
type Engine struct {
	opts     Options
	link     *link
	firewall installer
	web      *web
	device   *netdev.Joined
	flows    *table

	plan atomic.Pointer[exposure.Plan]
	// installed is what the firewall holds. Its Plan admits nothing while that is in doubt.
	installed atomic.Pointer[setting]
	failure   atomic.Pointer[exposure.Problem]
	wake      chan struct{}
	synced    chan struct{}

	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New sets up the TUN and the firewall, or says what the host lacks and how to give it.
func New(opts Options) (_ *Engine, err error) {
	e := &Engine{opts: opts, wake: make(chan struct{}, 1), synced: make(chan struct{}, 1)}
	if e.link, err = openLink(); err != nil {
		return nil, err
	}
	if e.web, err = listenWeb(e.link.addrs, opts.ServeConn); err != nil {
		return nil, errors.Join(err, e.link.close())
	}
	first := &setting{new(exposure.Plan), e.host()}
	rules := Compile(first.plan, first.host)
	if e.firewall, err = openFirewall(opts.Firewall, e.link, rules, opts.Logger); err != nil {
		e.web.close()
		return nil, errors.Join(err, e.link.close())
	}
	if err := forgetConnections(func(connection) bool { return true }); err != nil {
		opts.Logger.Warn("an earlier process's connections were not cleared", zap.Error(err))
	}
	e.plan.Store(first.plan)
	e.installed.Store(first)
	e.device = netdev.Join(e.link.tun, opts.Relay.Device)
	e.flows = newTable(&e.opts, e.device, e.targets)
	e.device.Sorter = e.flows

	var ctx context.Context
	ctx, e.stop = context.WithCancel(contain.WithNode(context.Background(), opts.Failed))
	e.workers.Go(contain.Worker(ctx, func() { e.keepInstalled(ctx, rules) }))
	e.workers.Go(contain.Worker(ctx, func() { e.flows.keepSwept(ctx) }))
	e.workers.Go(contain.Worker(ctx, e.device.Pump))
	return e, nil
}

// String names the firewall in use.
func (e *Engine) String() string { return e.firewall.String() }

// Device returns the device to hand to WireGuard.
func (e *Engine) Device() tun.Device { return e.device }

func (e *Engine) host() Host {
	return Host{Web: e.web.addrs(), ForwardsIPv6: e.link.forwardsIPv6, Local: e.link.localAddrs()}
}

// Apply installs a Plan. Give it to the relay first, which ends the flows that it no
// longer admits. Until the firewall has caught up, flows that would differ are relayed.
func (e *Engine) Apply(plan *exposure.Plan) {
	e.plan.Store(plan)
	retry.Wake(e.wake)
	ctx, cancel := context.WithTimeout(context.Background(), applyWait)
	defer cancel()
	for e.installed.Load().plan != plan && e.failure.Load() == nil && retry.Sleep(ctx, applyWait, e.synced) {
	}
}

// Problems returns what keeps the firewall from holding the Plan.
func (e *Engine) Problems() []exposure.Problem {
	if p := e.failure.Load(); p != nil {
		return []exposure.Problem{*p}
	}
	return nil
}

// targets says what the kernel would do with a new flow, if that is what the Plan wants.
func (e *Engine) targets(lookup func(*exposure.Plan) exposure.Verdict, dst exposure.Flow) (r routing) {
	plan, s := e.plan.Load(), e.installed.Load()
	verdict := lookup(plan)
	if verdict.Action == exposure.Pass && slices.Contains(s.host.Local, verdict.Dst) {
		// A sidecar's route reaches the host itself, as stock's does. The relay keeps it from our own ports.
		return routing{forbidden: !plan.Outbound.OnDevice || verdict.Dst == linkAddr6}
	}
	r.targets = s.host.targets(verdict, dst.Dst.Addr())
	if s.plan != plan && !slices.Equal(r.targets, s.host.targets(lookup(s.plan), dst.Dst.Addr())) {
		return routing{}
	}
	r.hasSpare = verdict.Pool != nil && len(verdict.Pool.Addrs) > 1
	return r
}

func (e *Engine) keepInstalled(ctx context.Context, rules firewall.Ruleset) {
	var stale bool
	for checked := time.Now(); retry.Sleep(ctx, checkInterval, e.wake); retry.Wake(e.synced) {
		// Rules that cannot be looked at are still there, and their flows have nowhere else to go.
		if outOfDescriptors() {
			e.flows.review()
			continue
		}
		next := &setting{e.plan.Load(), e.host()}
		var err error
		if time.Since(checked) >= checkInterval {
			checked, err = time.Now(), e.link.configure()
			if rules.Chains != nil && !e.firewall.Intact() {
				e.opts.Logger.Warn("something has changed the firewall rules; restoring them")
				rules = noRules
				e.installed.Store(&setting{new(exposure.Plan), next.host})
			}
		}
		want := Compile(next.plan, next.host)
		changed := !want.Equal(rules)
		if err == nil && changed {
			err = e.firewall.Install(want)
		}
		if err != nil {
			rules, next.plan = noRules, new(exposure.Plan)
		} else {
			rules = want
		}
		stale = stale || changed && e.flows.sawDatagrams()
		if stale {
			err := forgetConnections(next.isStale)
			stale = err != nil
			if stale {
				e.opts.Logger.Warn("stale conntrack entries were not cleared yet", zap.Error(err))
			}
		}
		e.installed.Store(next)
		if changed || err != nil {
			e.flows.review()
		}
		e.report(err)
	}
}

func outOfDescriptors() bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Close(fd)
	}
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

func (e *Engine) report(err error) {
	var problem *exposure.Problem
	if err != nil {
		problem = new(exposure.NewProblem(exposure.Origin{}, exposure.FirewallFailed,
			fmt.Sprintf("%s: %v, so new flows are relayed in userspace", e.firewall, err), "check what else manages this network namespace"))
	}
	if e.failure.Swap(problem) != problem {
		e.opts.Changed()
	}
}

// BeginDrain ends the connections that a drain should not wait for, from now on: those
// whose client is asleep, and those of which one side has gone unnoticed.
func (e *Engine) BeginDrain() { e.flows.draining.Store(true) }

// Work returns the UDP sessions. TCP connections are in the relay's tables.
func (e *Engine) Work() []exposure.Work { return e.flows.activeSessions() }

// ResetFlows ends every flow. Call it before the tunnel closes, so that the resets
// reach their clients.
func (e *Engine) ResetFlows() {
	// A tunnel that has stopped reading must not keep the rules from being removed.
	defer time.AfterFunc(2*time.Second, e.device.GiveUp).Stop()
	if e.flows.endAll() {
		e.device.Flush()
	}
}

// Close removes all that the engine has put on the host.
func (e *Engine) Close() error {
	e.stop()
	_ = e.device.Close() // the TUN's own error is the link's to report
	e.workers.Wait()
	e.web.close()
	return errors.Join(e.link.close(), e.firewall.Install(noRules), forgetConnections(func(connection) bool { return true }))
}
