package appliance

import (
	"context"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// forgetDue starts to remove the nodes whose time is up, and returns how soon it must be called again.
func (f *fleet) forgetDue(ctx context.Context, spec *exposure.Spec, set *nodeset.Set, next *view) (wait time.Duration) {
	now := time.Now()
	fates, wait, err := set.Review(now, spec)
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	for object, j := range f.jobs {
		if j.forgets && !fates[object].Due {
			j.stopAtOnce()
		}
	}
	next.gone = make(map[string]goneNode, len(fates))
	for object, fate := range fates {
		if fate.Kept != "" {
			next.gone[object] = goneNode{kept: fate.Kept}
			continue
		}
		next.gone[object] = goneNode{forgetAt: now.Add(fate.Left).UTC().Round(time.Second)}
		if fate.Due && f.jobs[object] == nil && ctx.Err() == nil {
			f.jobs[object] = f.startForgetting(ctx, object, set)
		}
	}
	return wait
}

// goneNode is a stored node that the Spec lacks. One of its fields is set.
type goneNode struct {
	forgetAt time.Time
	kept     string
}

func listNotSaved(err error) exposure.Problem {
	return exposure.ProblemFrom(exposure.Origin{}, exposure.StateNotSaved, err).AsWarning()
}
