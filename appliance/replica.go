package appliance

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/node"
	"github.com/tsappliance/tsappliance/internal/tsapi"
	"github.com/tsappliance/tsappliance/kubewatch"
)

// replica is the appliance's part in a group. Without a group, it leads and shares nothing.
type replica struct {
	group *kubewatch.Group
	// registrar is nil unless the group manages its Services.
	registrar *tsapi.Registrar
	// learnt is what this replica has learnt since it last took the Lease.
	learnt atomic.Pointer[tsapi.Learnt]
}

func newReplica(cfg Config, n *node.Node) *replica {
	r := &replica{group: cfg.Group}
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
		facts.Issued[name] = exposure.Issued{Pair: pair, Err: facts.Issued[name].Err}
	}
}

// certifies returns the names that this replica orders. A Service's is the leader's.
func certifies(plan *exposure.Plan, leading bool) []string {
	return slices.DeleteFunc(slices.Clone(plan.WantedCertificates), func(name string) bool { return !leading && name != plan.FQDN })
}

// register must not see a Spec that is incomplete: it would delete what that lacks.
func (r *replica) register(spec exposure.Spec, leading bool) []exposure.Problem {
	if r.registrar == nil {
		return nil
	} else if !leading || spec.Incomplete {
		return r.registrar.Pursue(tsapi.Goal{})
	}
	return r.registrar.Pursue(tsapi.Goal{Owner: r.group.Owner(), Services: spec.Services})
}
