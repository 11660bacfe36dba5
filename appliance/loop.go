package appliance

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

func (n *nodeLoop) loop(ctx context.Context) error {
	defer n.local.apply(n, new(exposure.Plan))
	for {
		var due <-chan time.Time
		if recheck := n.state.Load().Expiries.Recheck; !recheck.IsZero() {
			due = time.After(min(time.Until(recheck), time.Hour)) // the clock may be set meanwhile
		}
		if slices.ContainsFunc(n.state.Load().problems, func(p exposure.Problem) bool { return p.Reason == exposure.ListenFailed }) {
			due = time.After(listenRetry)
		}
		select {
		case <-n.wake:
		case <-due:
		case <-ctx.Done():
			return nil
		}
		if spec := n.spec.Load(); spec != nil {
			last := n.state.Load()
			next := n.turn(*spec, last)
			n.state.Store(next)
			n.logChanges(last, next)
			n.turned()
		}
	}
}

// turn installs the Plan before it advertises it, so that a peer which hears of
// a route finds it served, and records it only after both.
func (n *nodeLoop) turn(spec exposure.Spec, last *nodeState) *nodeState {
	state := n.node.State()
	if state.HeldBack {
		spec.Sites, spec.Routes = nil, nil
	}
	state.Problems = withoutRepeatedTagsProblem(state.Problems, spec)
	spec = spec.WithAudiences(func(a exposure.Audience) []netip.Prefix { return n.node.Members(a, state.Grants.Addrs) })
	names := spec.Pools.Names()
	facts := exposure.Facts{
		Hostname: n.cfg.Placement.Hostname, Grants: state.Grants, Issued: state.Issued, Told: state.Active, StoredRoutes: state.StoredRoutes,
		DNS: n.resolver.Answers(names), AdminPort: n.adminPort, Withdrawn: n.withdrawn.Load(),
		HandingOver: n.handingOver.Load(), RoutedToPeers: n.node.RoutedToPeers(), Down: *n.down.Load(), Egress: n.egress.Facts(spec.Outbound),
	}
	facts.AdminAddrs = exposure.AdminAddrs(*n.suspects.Load(), facts.DNS, backend.IsLocal)
	facts.Sites = n.sitesOf(spec.Logins)
	n.replica.inform(&facts)
	next := &nodeState{
		Node:     admin.Node{Plan: n.compiler.Compile(spec, facts), LockedOut: state.LockedOut, Firewall: n.engine.firewall(), Live: n},
		revision: spec.Revision, leading: n.replica.leading(), withdrawn: facts.Withdrawn, heldBack: state.HeldBack,
		peers: n.node.PeerCount(), runsFromStore: state.RunsFromStore,
	}
	if next.Plan != last.Plan {
		n.web.Apply(next.Plan)
		n.engine.apply(next.Plan)
	}
	podProblems := n.applyToPod(next.Plan, state) // first, since egress may listen on the addresses that it adds
	if next.Plan != last.Plan {
		n.egress.Apply(next.Plan)
	}
	next.problems = slices.Concat(state.Problems, n.engine.problems(), podProblems, next.Plan.Problems,
		n.local.apply(n, next.Plan), n.replica.register(spec, next.leading), n.traffic.Load().problems)
	next.Expiries = admin.FindExpiries(time.Now(), state.KeyExpiry, spec, next.Plan, last.Expiries)
	next.problems = append(next.problems, next.Expiries.Problems...)
	if !spec.Incomplete {
		n.node.Certify(certifies(next.Plan, next.leading))
		n.node.Advertise(n.adverts(spec, next.Plan, facts.Egress.ExitNode))
	}

	joined := len(state.Grants.Addrs) > 0
	// Once ready, a new name or route is no reason to take the rest out of service.
	starting := joined && !last.Ready
	told := n.node.State()
	for _, step := range []struct {
		pending bool
		what    string
	}{
		{spec.Incomplete, "reading what to expose"},
		{!joined && !slices.ContainsFunc(state.Problems, isFault), "joining the tailnet"},
		{starting && len(facts.DNS) < len(names), "resolving backends"},
		{starting && !told.Advertised, "advertising"},
		{starting && len(next.Plan.VIPs) > 0 && !told.Announced, "waiting for control to tell peers how to reach this replica"},
	} {
		if step.pending {
			next.problems = append(next.problems, exposure.Wait(step.what))
			break
		}
	}
	next.problems = record(n.cfg.Recorders, exposure.Report{
		Revision: spec.Revision, Plan: next.Plan, NodeID: state.ID, Problems: next.problems,
		Incomplete: spec.Incomplete, Follower: !next.leading, Draining: n.draining.Load(),
	})
	next.Ready = joined && !state.HeldBack && !slices.ContainsFunc(next.problems, isStarting) &&
		(last.Ready || !awaitsApproval(next.Plan) && !next.Plan.CannotTakeOver && next.Plan.Outbound.Settled())
	if next.Ready && servesNothing(spec, next.Plan) {
		next.Ready = false
		next.problems = append(next.problems, nothingServed())
	}
	return next
}

// withoutRepeatedTagsProblem drops the node's word on tags that an object asks for, since the Plan refuses that object by name.
func withoutRepeatedTagsProblem(problems []exposure.Problem, spec exposure.Spec) []exposure.Problem {
	return slices.DeleteFunc(problems, func(p exposure.Problem) bool {
		if p.Reason != exposure.TagsDiffer {
			return false
		}
		_, isAsked := spec.ObjectAsking(spec.Tags)
		return isAsked
	})
}

func nothingServed() exposure.Problem {
	return exposure.NewProblem(exposure.Origin{}, exposure.NothingServed, "nothing that is exposed can be served", "mend the other problems")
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
	isAskedFor := func(l exposure.Listener) bool { return len(l.Streams) == 0 || !l.Streams[0].IsIncidental }
	return !plan.Serves() && !plan.AwaitsPods() && (spec.HasListener(isAskedFor) || slices.ContainsFunc(plan.Problems, isFault))
}

func (n *nodeLoop) adverts(spec exposure.Spec, plan *exposure.Plan, exitNode string) node.Adverts {
	adverts := node.Adverts{
		Hostname: cmp.Or(n.cfg.Placement.Hostname, spec.Hostname), DefaultHostname: plan.Hostname, Routes: plan.Prefixes(),
		Tags: spec.Tags, DefaultTags: spec.DefaultTags, Provisional: spec.Provisional,
		AcceptRoutes: spec.Outbound.AcceptRoutes, ShieldsUp: spec.Outbound.ShieldsUp, ExitNode: exitNode,
	}
	if len(plan.Addrs) > 0 { // the Plan then knows the name that the node has
		adverts.Hostname = plan.Hostname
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
