package appliance

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/kube/spread"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// Spread makes a process one of several pods that share its nodes.
type Spread struct {
	ID    placement.PodID
	Store *spread.Store
	// State is the process's own. It must also be among the Recorders, and be what the home node opens.
	State *secrets.Shared
	// Addr is where the other pods call this one.
	Addr string
}

// pods is the process's part among them.
type pods struct {
	*placement.Pod
	Store    *spread.Store
	State    *secrets.Shared
	listener net.Listener
}

// podsPart is what the fleet's loop knows of the pods in one turn. In a lone process it is empty.
type podsPart struct {
	view placement.View
	// lead is nil unless this pod has the Lead. leads is set while it has also taken the shared state, and is to keep it.
	lead  *job
	leads bool
	// isPrepared is set once the pod could first run an app with no wait.
	isPrepared bool
}

func newPods(cfg Config) (*pods, error) {
	ln, err := net.Listen("tcp", cfg.Spread.Addr)
	if err != nil {
		return nil, fmt.Errorf("--replica-addr: %w; choose another address", err)
	}
	self, own := placement.Contact{Pod: cfg.Spread.ID}, ln.Addr().(*net.TCPAddr).AddrPort()
	if own.Addr().IsUnspecified() {
		own = netip.AddrPortFrom(cfg.PodAddr, own.Port())
	}
	if own.IsValid() {
		self.Addr = own.String()
	}
	p := &pods{Store: cfg.Spread.Store, State: cfg.Spread.State, listener: ln}
	p.Pod = placement.New(self, p.Store, p.tell, cfg.Logger)
	return p, nil
}

func (f *fleet) joinPods(ctx context.Context) error {
	f.pods.Run(ctx, f.changed)
	return nil
}

// storesOfNodes returns nil if the nodes are in directories or in memory.
func (f *fleet) storesOfNodes() func(id string) nodeset.Store {
	if f.cfg.StoreOf == nil {
		return nil
	}
	return func(id string) nodeset.Store {
		if f.pods == nil {
			return f.cfg.StoreOf(id, placement.Term{})
		}
		return f.cfg.StoreOf(id, f.pods.Term(id))
	}
}

// leads reports whether this process keeps the list of nodes and the Holders.
func (f *fleet) leads() bool { return f.pods == nil || f.part.leads }

// has reports whether a node is this process's to run.
func (f *fleet) has(id string) bool { return f.pods == nil || f.part.view.Apps[id].Pod == f.pods.ID() }

// mayDoChore reports whether this process may start a node that is not to serve.
func (f *fleet) mayDoChore(id string) bool {
	_, isPlaced := f.part.view.Apps[id]
	return f.leads() && !isPlaced
}

func (f *fleet) leadTenure() *placement.Tenure {
	if f.part.lead == nil {
		return nil
	}
	return f.part.lead.tenure
}

// followPods takes the Lead or lets go of it, and reads what another pod has stored. It reports whether that has changed.
func (f *fleet) followPods(ctx context.Context, set *nodeset.Set) (changed bool) {
	if f.pods == nil {
		return false
	}
	if f.draining.Load() {
		f.pods.SetMood(placement.Leaving)
	}
	part := &f.part
	part.view = f.pods.View()
	if part.lead != nil && part.lead.isDone() {
		part.lead = nil
	}
	if part.lead == nil {
		part.lead = f.startLead(ctx)
	} else if f.drained.Load() && !part.lead.tenure.IsEnding() {
		f.pods.Give(placement.Lead)
	}
	isEnding := f.leadTenure().IsEnding()
	if isEnding && !f.borrowsLead() {
		part.lead.stopAtOnce()
	}
	led := part.leads
	part.leads = part.lead != nil && !isEnding && f.pods.State.IsHeld()
	if set == nil || !f.stateChanged.Swap(false) && part.leads == led {
		return false
	}
	if part.leads && !led {
		_, _ = set.Account() // the other pods cannot store one; an order reports a failure
	}
	f.holders.isStale = true
	return set.Reload()
}

// borrowsLead reports whether the home node or a chore still writes the shared state.
func (f *fleet) borrowsLead() bool {
	for _, j := range f.jobs {
		if j.isBorrowed {
			return true
		}
	}
	return false
}

// startLead returns nil unless the Lead is this pod's.
func (f *fleet) startLead(ctx context.Context) *job {
	tenure := f.pods.Begin(placement.Lead)
	if tenure == nil {
		return nil
	}
	j := &job{log: f.cfg.Logger, task: leads, tenure: tenure}
	backoff := retry.Backoff{Min: 2 * time.Second, Max: time.Minute}
	return f.startJob(context.WithoutCancel(ctx), j, nil, backoff, func(ctx context.Context) []exposure.Problem {
		if err := f.pods.State.Hold(ctx, f.pods.Term(placement.Lead), f.recorderChanged); err != nil {
			tenure.NoteFailure(err)
			problem := exposure.ProblemFrom(exposure.Origin{}, exposure.StateNotSaved, err).AsWarning()
			if tenure.IsLost() {
				problem.Cure = "wait a moment: that pod leads now"
			}
			return []exposure.Problem{problem}
		}
		return nil
	})
}

// beginTenure reports whether this process may start a node now. A pod also waits until the stored list
// says whose the node is, since its own view of the objects may not be that of the lead.
func (f *fleet) beginTenure(n exposure.FleetNode, set *nodeset.Set, stored map[string]exposure.StoredNode) (_ *placement.Tenure, mayRun bool) {
	if f.pods == nil || n.ID == exposure.Home {
		return f.leadTenure(), f.leads()
	}
	if last := f.jobs[n.ID]; last != nil && last.task != runs {
		last.stopAtOnce() // the node is wanted again, and is placed once that has ended
		return nil, false
	}
	listed, isListed := stored[n.ID]
	if agrees := isListed && slices.Contains(n.Objects, listed.ObjectsOf(n.ID)[0]); !agrees && !set.IsDamaged() {
		return nil, false
	}
	tenure := f.pods.Begin(n.ID)
	return tenure, tenure != nil
}

func (f *fleet) wantsHome() bool {
	return len(f.assigned.Nodes) > 0 && f.assigned.Nodes[0].ID == exposure.Home
}

// informPods tells the placement how this pod and its nodes stand, and next how the pods do.
func (f *fleet) informPods(set *nodeset.Set, next *fleetState) {
	if f.pods == nil {
		return
	}
	for id, state := range next.nodes {
		f.jobs[id].tenure.Report(state.standing(id))
	}
	isComplete := set != nil && !f.assigned.Shared.Incomplete
	f.pods.Want(f.wanted(set, isComplete))

	names := f.assigned.Shared.Pools.Names()
	f.part.isPrepared = f.part.isPrepared || isComplete && len(f.resolver.Answers(names)) == len(names)
	mood := placement.Unfit
	if f.part.isPrepared && f.failsItsApps(next) {
		mood = placement.Failing
	} else if f.part.isPrepared {
		mood = placement.Taking
	}
	f.pods.SetMood(mood)
	f.describePods(next, mood)
}

// wanted returns nil unless this pod is the one to say which nodes run.
func (f *fleet) wanted(set *nodeset.Set, isComplete bool) []string {
	if !isComplete || !f.part.leads {
		return nil
	}
	ids, stored := []string{}, set.Stored()
	for n := range f.assigned.Running {
		_, isListed := stored[n.ID]
		if j := f.jobs[n.ID]; isListed && (j == nil || j.task == runs) {
			ids = append(ids, n.ID)
		}
	}
	return ids
}

// failsItsApps reports whether no node of this pod has joined, though one worked in its last pod and has a fault here.
// A rollout of a broken version then stops, while an app that was broken already stops none.
func (f *fleet) failsItsApps(next *fleetState) (fails bool) {
	for id, state := range next.nodes {
		if len(state.Plan.Addrs) > 0 && !state.runsFromStore {
			return false
		}
		hasFault := slices.ContainsFunc(state.problems, func(p exposure.Problem) bool { return isFault(p) && !isStarting(p) })
		fails = fails || hasFault && f.part.view.Apps[id].HadJoined
	}
	return fails
}
