package appliance

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/node"
)

// view is the outcome of one turn of the loop. It is never changed.
type view struct {
	plan     *exposure.Plan
	ready    bool
	problems []exposure.Problem
}

func isFault(p exposure.Problem) bool { return !p.Warning }

func starting(message string) exposure.Problem {
	return exposure.Problem{Reason: exposure.Starting, Message: message, Cure: "wait"}
}

func (a *Appliance) loop(ctx context.Context) error {
	for {
		select {
		case <-a.wake:
		case <-ctx.Done():
			return nil
		}
		if spec := a.spec.Load(); spec != nil {
			last := a.view.Load()
			next := a.turn(*spec, last)
			a.view.Store(next)
			a.logChanges(last, next)
		}
	}
}

// turn installs the Plan before it advertises it, so that a peer which hears of
// a route finds it served.
func (a *Appliance) turn(spec exposure.Spec, last *view) *view {
	state := a.node.State()
	names := spec.Names()
	facts := exposure.Facts{
		Hostname: a.cfg.Hostname, Grants: state.Grants, Issued: state.Issued,
		DNS: a.resolver.Answers(names), AdminPort: a.AdminAddr().AddrPort().Port(),
	}
	next := &view{plan: exposure.Compile(spec, facts)}
	if next.plan.Equal(last.plan) {
		next.plan = last.plan
	} else {
		a.web.Apply(next.plan)
		a.engine.Apply(next.plan)
	}
	a.node.Certify(next.plan.WantedCertificates)
	a.node.Advertise(a.adverts(spec, next.plan))

	next.problems = slices.Concat(state.Problems, next.plan.Problems)
	switch {
	case len(state.Grants.Addrs) == 0:
		if len(state.Problems) == 0 {
			next.problems = append(next.problems, starting("joining the tailnet"))
		}
	// Once ready, a new name or route is no reason to take the rest out of service.
	case !last.ready && len(facts.DNS) < len(names):
		next.problems = append(next.problems, starting("resolving backends"))
	case !last.ready && !a.node.State().Advertised:
		next.problems = append(next.problems, starting("advertising"))
	case !next.plan.Serves() && (len(spec.Forwards)+len(spec.Rules) > 0 || slices.ContainsFunc(next.plan.Problems, isFault)):
		next.problems = append(next.problems, exposure.Problem{
			Reason: exposure.NothingServed, Message: "nothing that is exposed can be served", Cure: "mend the other problems",
		})
	default:
		next.ready = true
	}
	return next
}

func (a *Appliance) adverts(spec exposure.Spec, plan *exposure.Plan) node.Adverts {
	adverts := node.Adverts{Hostname: plan.Hostname, Tags: a.cfg.Tags, DefaultTags: spec.DefaultTags, Routes: plan.Advertised()}
	if len(adverts.Tags) == 0 {
		adverts.Tags = spec.Tags
	}
	for _, port := range plan.FunnelPorts() {
		adverts.Funnel = append(adverts.Funnel, fmt.Sprintf("%s:%d", plan.FQDN, port))
	}
	return adverts
}

func (a *Appliance) logChanges(last, next *view) {
	for _, p := range added(last.problems, next.problems) {
		if p.Reason != exposure.Starting {
			a.log.Warn(p.Message, zap.String("reason", string(p.Reason)), originField(p.Origin), zap.String("cure", p.Cure))
		}
	}
	for _, p := range added(next.problems, last.problems) {
		if p.Reason != exposure.Starting {
			a.log.Info("problem cleared", zap.String("reason", string(p.Reason)), originField(p.Origin))
		}
	}
	if next.plan != last.plan && len(next.plan.Addrs) > 0 {
		for _, line := range added(exposureLines(last.plan), exposureLines(next.plan)) {
			a.log.Info("exposing " + line)
		}
	}
	if next.ready && !last.ready {
		a.log.Info("ready", zap.String("fqdn", next.plan.FQDN), zap.Stringers("addresses", next.plan.Addrs))
	}
}

func originField(origin exposure.Origin) zap.Field {
	if origin == (exposure.Origin{}) {
		return zap.Skip()
	}
	return zap.Stringer("origin", origin)
}

func exposureLines(plan *exposure.Plan) []string {
	var lines []string
	for _, e := range plan.Exposures() {
		lines = append(lines, e.String())
	}
	return lines
}

// added returns the elements of after that before lacks.
func added[T comparable](before, after []T) []T {
	had := make(map[T]bool, len(before))
	for _, v := range before {
		had[v] = true
	}
	return slices.DeleteFunc(slices.Clone(after), func(v T) bool { return had[v] })
}

// readiness returns the latest view, as a drain changes it.
func (a *Appliance) readiness() view {
	v := *a.view.Load()
	if a.draining.Load() {
		v.ready = false
		v.problems = append(slices.Clip(v.problems), exposure.Problem{
			Reason: exposure.Draining, Message: "shutting down", Cure: "wait for the open flows to end",
		})
	}
	return v
}

// Status reports what the appliance is doing.
func (a *Appliance) Status(ctx context.Context) exposure.Status {
	v := a.readiness()
	peers, err := a.node.Peers(ctx)
	if err != nil {
		a.log.Debug("list peers", zap.Error(err))
	}
	var fqdn string
	if len(v.plan.Addrs) > 0 {
		fqdn = v.plan.FQDN
	}
	return exposure.Status{
		Version: a.cfg.Version, Ready: v.ready, Engine: "userspace", Hostname: v.plan.Hostname, FQDN: fqdn,
		Addresses: append([]netip.Addr{}, v.plan.Addrs...), Exposures: v.plan.Exposures(), Peers: peers,
		Problems: append([]exposure.Problem{}, v.problems...),
	}
}
