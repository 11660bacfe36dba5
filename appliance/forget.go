package appliance

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// keepNames stores the name of each object's node that has joined, and returns all that are stored.
func (f *fleet) keepNames(set *nodeset.Set, next *fleetState) map[string]string {
	names := map[string]string{}
	err := set.Update(func(entries map[string]nodeset.Entry) {
		for object, entry := range entries {
			if node := next.nodes[object]; node != nil && len(node.Plan.Addrs) > 0 {
				entry.FQDN = node.Plan.FQDN
			}
			entries[object], names[object] = entry, entry.FQDN
		}
	})
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	next.problems = append(next.problems, added(next.home().problems, set.Problems())...)
	return names
}

// forgetDue starts to remove the nodes whose time is up, and returns how soon it must be called again.
func (f *fleet) forgetDue(ctx context.Context, set *nodeset.Set, names map[string]string, next *fleetState) (wait time.Duration) {
	now := time.Now()
	fates, wait, err := set.Review(now, f.assigned)
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	for object, j := range f.jobs {
		if j.forgets && !fates[object].Due {
			j.stopAtOnce()
		}
	}
	for _, object := range slices.Sorted(maps.Keys(fates)) {
		fate, gone := fates[object], goneNode(object, names[object])
		gone.Kept = fate.Kept
		if fate.Kept == "" {
			gone.ForgetAt = now.Add(fate.Left).UTC().Round(time.Second)
		}
		next.gone = append(next.gone, gone)
		if fate.Kept == "" && fate.Due && f.jobs[object] == nil && ctx.Err() == nil {
			f.jobs[object] = f.startForgetting(ctx, object, set)
		}
	}
	return wait
}

func listNotSaved(err error) exposure.Problem {
	return exposure.ProblemFrom(exposure.Origin{}, exposure.StateNotSaved, err).AsWarning()
}
