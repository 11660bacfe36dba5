package appliance

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
)

// replica is the appliance's part in a group. Without a group, it leads and shares nothing.
type replica struct {
	group  *group.Group
	keeper *keeper
	// registrar is nil unless the group manages its Services.
	registrar *tsapi.Registrar
	// learnt is what this replica has learnt since it last took the Lease.
	learnt atomic.Pointer[tsapi.Learnt]
}

func newReplica(cfg Config, n *node.Node) *replica {
	r := &replica{group: cfg.Group, keeper: &keeper{group: cfg.Group, forgetAfter: cfg.ForgetAfter}}
	if cfg.Group != nil && cfg.ManageServices {
		r.registrar = tsapi.NewRegistrar(n.CallAPI)
	}
	return r
}

func (r *replica) run(ctx context.Context, changed func()) error {
	if r.registrar != nil {
		r.registrar.Run(ctx, func(learnt tsapi.Learnt) {
			if learnt.Owned != nil {
				r.learnt.Store(&learnt)
			}
			changed()
		})
	}
	return nil
}

func (r *replica) leading() bool { return r.group == nil || r.group.Leading() }

// inform adds what the other replicas know.
func (r *replica) inform(facts *exposure.Facts) {
	if r.group == nil {
		return
	}
	// On every turn, since a former leader's write may arrive late.
	if learnt := r.learnt.Load(); !r.group.Leading() {
		r.learnt.Store(nil)
	} else if learnt != nil {
		r.group.ShareServices(learnt.Owned, learnt.Tags)
	}
	facts.Shared = r.group.Shared()
	if r.registrar == nil {
		facts.Shared.Owned = nil
	}
	for name, pair := range r.group.Certificates() {
		issued := facts.Issued[name]
		issued.Pair = pair
		facts.Issued[name] = issued
	}
}

// certifies returns the names that this replica orders. A Service's is the leader's.
func certifies(plan *exposure.Plan, leading bool) []string {
	return slices.DeleteFunc(slices.Clone(plan.WantedCertificates), func(name string) bool { return !leading && name != plan.FQDN })
}

// register has the leader define the Spec's Services, and release those whose time is up.
func (r *replica) register(spec exposure.Spec, leading bool) []exposure.Problem {
	leading = leading && r.group != nil && !spec.Incomplete
	var goal tsapi.Goal
	var kept []exposure.Problem
	if leading {
		unwanted, listed := r.registrar.Unwanted()
		goal = tsapi.Goal{Owner: r.group.Owner(), Services: spec.Services}
		goal.Release, kept = r.keeper.review(time.Now(), spec, unwanted, listed)
	} else {
		r.keeper.rest()
	}
	if r.registrar == nil {
		return kept
	}
	return slices.Concat(r.registrar.Pursue(goal), kept)
}
