package appliance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// maxForgetRequests bounds those that wait for the fleet's loop.
const maxForgetRequests = 16

// forgetRequest asks for a node to be forgotten now. It gets one answer.
type forgetRequest struct {
	name   string
	answer chan error
}

// forgetNow removes a stored node that does not run, given its name or one of its objects.
func (f *fleet) forgetNow(ctx context.Context, name string) error {
	if f.set.Load() == nil {
		return errors.New("it has no nodes of apps; to remove its one node, stop it and run `tsappliance cleanup`")
	}
	if state := f.state.Load(); state.lead.Pod != "" {
		return f.pods.askToForget(ctx, state.lead, name)
	} else if len(state.pods) > 0 && !state.pods[0].Leads {
		return errors.New("no pod leads at this moment; try again")
	}
	request := forgetRequest{name, make(chan error, 1)}
	select {
	case f.forgetRequests <- request:
		f.changed()
	default:
		return errors.New("too many nodes are being forgotten; try again")
	}
	select {
	case err := <-request.answer:
		return err
	case <-ctx.Done():
		return errors.New("the node is still being removed; see `tsappliance status`")
	}
}

func (f *fleet) takeForgetRequests(ctx context.Context, set *nodeset.Set) {
	for len(f.forgetRequests) > 0 {
		request, nodes := <-f.forgetRequests, set.Stored()
		id, err := f.findIdleNode(nodes, request.name)
		if err != nil {
			request.answer <- err
			continue
		}
		f.release(id, nodes[id])
		f.jobs[id] = f.startChore(ctx, id, forgetsNow, f.jobs[id], func(ctx context.Context, log *zap.Logger) error {
			err := set.Forget(ctx, id, log)
			select {
			case request.answer <- err:
			default: // an earlier attempt has answered
			}
			return err
		})
	}
}

// findIdleNode returns the ID of the one stored node that goes by name and does not run.
func (f *fleet) findIdleNode(nodes map[string]exposure.StoredNode, name string) (string, error) {
	var idle []string
	problem := fmt.Errorf("no stored node is called %q; `tsappliance status` lists them", name)
	for id, n := range nodes {
		if name == "" || !slices.Contains(append([]string{n.FQDN, n.Label(), n.Name}, n.ObjectsOf(id)...), name) {
			continue
		}
		if j := f.jobs[id]; j != nil && j.serves() || !f.mayDoChore(id) {
			problem = fmt.Errorf("%s is serving %s; delete its objects first", cmp.Or(n.FQDN, name), n.ObjectsOf(id)[0])
		} else {
			idle = append(idle, id)
		}
	}
	if len(idle) > 1 {
		problem = fmt.Errorf("%d stored nodes go by %q; give the full name or the object of one", len(idle), name)
	}
	if len(idle) != 1 {
		return "", problem
	}
	return idle[0], nil
}

// release takes from a node's objects the name and the place that are kept for them.
func (f *fleet) release(id string, n exposure.StoredNode) {
	holders := &f.assigner.Stored.Holders
	holders.Holdings = slices.DeleteFunc(slices.Clone(holders.Holdings), func(h exposure.Holding) bool { return h.IsFor(id, n) })
}

// forgetDue starts to remove the nodes whose time is up, and returns how soon it must be called again.
func (f *fleet) forgetDue(ctx context.Context, set *nodeset.Set, next *fleetState) (wait time.Duration) {
	f.takeForgetRequests(ctx, set)
	now := time.Now()
	fates, wait, err := set.Review(now, f.assigned)
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	for id, j := range f.jobs {
		if j.task == forgets && !fates[id].Due {
			j.stopAtOnce()
		}
	}
	if len(fates) == 0 {
		return wait
	}
	nodes := set.Stored()
	for _, id := range slices.Sorted(maps.Keys(fates)) {
		fate, gone := fates[id], goneNode(nodes[id].ObjectsOf(id)[0], nodes[id].FQDN)
		gone.Kept = fate.Kept
		if fate.Kept == "" {
			gone.ForgetAt = now.Add(fate.Left).UTC().Round(time.Second)
		}
		next.gone = append(next.gone, gone)
		if last := f.jobs[id]; fate.Kept == "" && fate.Due && (last == nil || last.task == freesName) && ctx.Err() == nil && f.mayDoChore(id) {
			f.jobs[id] = f.startChore(ctx, id, forgets, last, func(ctx context.Context, log *zap.Logger) error { return set.Forget(ctx, id, log) })
		}
	}
	return wait
}

func listNotSaved(err error) exposure.Problem {
	return exposure.ProblemFrom(exposure.Origin{}, exposure.StateNotSaved, err).AsWarning()
}
