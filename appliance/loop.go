package appliance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/node"
)

// view is the outcome of one turn of the loop. It is never changed.
type view struct {
	plan                      *exposure.Plan
	resources                 []exposure.Resource
	ready, leading, withdrawn bool
	problems                  []exposure.Problem
	// lockedOut is set while the node has addresses that the Plan does not show.
	lockedOut bool
	expiries  expiries
}

func isFault(p exposure.Problem) bool { return !p.Warning }

func isStarting(p exposure.Problem) bool { return p.Reason == exposure.Starting }

func (a *Appliance) loop(ctx context.Context) error {
	defer a.local.close()
	for {
		var due <-chan time.Time
		if recheck := a.view.Load().expiries.recheck; !recheck.IsZero() {
			due = time.After(min(time.Until(recheck), time.Hour)) // the clock may be set meanwhile
		}
		select {
		case <-a.wake:
		case <-due:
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
// a route finds it served, and records it only after both.
func (a *Appliance) turn(spec exposure.Spec, last *view) *view {
	state := a.node.State()
	names := spec.Pools.Names()
	facts := exposure.Facts{
		Hostname: a.cfg.Hostname, Grants: state.Grants, Issued: state.Issued, Told: state.Active, StoredRoutes: state.StoredRoutes,
		DNS: a.resolver.Answers(names), AdminPort: a.AdminAddr().AddrPort().Port(), Withdrawn: a.withdrawn.Load(),
		HandingOver: a.handingOver.Load(), RoutedToPeers: a.node.RoutedToPeers(), Down: *a.down.Load(),
	}
	a.replica.inform(&facts)
	next := &view{plan: a.compiler.Compile(spec, facts), resources: spec.Resources, leading: a.replica.leading(), withdrawn: facts.Withdrawn}
	if next.plan != last.plan {
		a.web.Apply(next.plan)
		a.engine.apply(next.plan)
	}
	next.problems = slices.Concat(state.Problems, a.engine.problems(), next.plan.Problems, a.local.apply(next.plan, a.draining.Load()), a.replica.register(spec, next.leading))
	next.lockedOut = state.LockedOut
	next.expiries = findExpiries(time.Now(), state.KeyExpiry, spec, next.plan, last.expiries)
	next.problems = append(next.problems, next.expiries.problems...)
	if !spec.Incomplete {
		a.node.Certify(certifies(next.plan, next.leading))
		a.node.Advertise(a.adverts(spec, next.plan))
	}

	joined := len(state.Grants.Addrs) > 0
	// Once ready, a new name or route is no reason to take the rest out of service.
	starting := joined && !last.ready
	told := a.node.State()
	for _, step := range []struct {
		pending bool
		what    string
	}{
		{spec.Incomplete, "reading what to expose"},
		{!joined && !slices.ContainsFunc(state.Problems, isFault), "joining the tailnet"},
		{starting && len(facts.DNS) < len(names), "resolving backends"},
		{starting && !told.Advertised, "advertising"},
		{starting && len(next.plan.VIPs) > 0 && !told.Announced, "waiting for control to tell peers how to reach this replica"},
	} {
		if step.pending {
			next.problems = append(next.problems, exposure.Wait(step.what))
			break
		}
	}
	for _, r := range a.cfg.Recorders {
		report := exposure.Report{
			Revision: spec.Revision, Plan: next.plan, NodeID: state.ID, Problems: slices.Clip(next.problems),
			Incomplete: spec.Incomplete, Follower: !next.leading, Draining: a.draining.Load(),
		}
		next.problems = append(next.problems, r.Record(report)...)
	}
	next.ready = joined && !slices.ContainsFunc(next.problems, isStarting) && (last.ready || !awaitsApproval(next.plan))
	if next.ready && servesNothing(spec, next.plan) {
		next.ready = false
		next.problems = append(next.problems,
			exposure.NewProblem(exposure.Origin{}, exposure.NothingServed, "nothing that is exposed can be served", "mend the other problems"))
	}
	return next
}

// awaitsApproval reports whether the node offers Services and may host none. They have
// no standby, so a rollout must not count on such a replica.
func awaitsApproval(plan *exposure.Plan) (awaits bool) {
	for _, site := range plan.VIPs {
		if site.VIP.Service != "" && site.State.Active() {
			return false
		}
		awaits = awaits || site.VIP.Service != "" && site.Serves()
	}
	return awaits
}

// servesNothing is false if nothing was asked for. Nor is the appliance at fault while a Service has no pods.
func servesNothing(spec exposure.Spec, plan *exposure.Plan) bool {
	return !plan.Serves() && !plan.AwaitsPods() && (spec.Listens() || slices.ContainsFunc(plan.Problems, isFault))
}

func (a *Appliance) adverts(spec exposure.Spec, plan *exposure.Plan) node.Adverts {
	adverts := node.Adverts{
		Hostname: cmp.Or(a.cfg.Hostname, spec.Hostname), DefaultHostname: plan.Hostname, Routes: plan.Prefixes(),
		Tags: a.cfg.Tags, DefaultTags: spec.DefaultTags, Provisional: spec.Provisional,
	}
	if len(plan.Addrs) > 0 { // the Plan then knows the name that the node has
		adverts.Hostname = plan.Hostname
	}
	if len(adverts.Tags) == 0 {
		adverts.Tags = spec.Tags
	}
	for _, site := range plan.VIPs {
		if site.VIP.Service != "" && site.State.Hosted() {
			adverts.Hosted = append(adverts.Hosted, site.VIP.Service)
		}
		if site.VIP.Service != "" && site.State.Advertised() {
			adverts.Active = append(adverts.Active, site.VIP.Service)
		}
	}
	for _, port := range plan.FunnelPorts() {
		adverts.Funnel = append(adverts.Funnel, fmt.Sprintf("%s:%d", plan.FQDN, port))
	}
	return adverts
}
