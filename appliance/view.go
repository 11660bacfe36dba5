package appliance

import (
	"maps"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// view is the outcome of one turn of a loop. It is never changed.
type view struct {
	// from is the node that it is a view of. It is nil for a fleet, and for a node that is not running.
	from                      *nodeLoop
	revision                  uint64
	plan                      *exposure.Plan
	resources                 []exposure.Resource
	ready, leading, withdrawn bool
	problems                  []exposure.Problem
	// lockedOut is set while the node has addresses that the Plan does not show.
	lockedOut bool
	// heldBack is set while it serves nothing for want of its tags.
	heldBack bool
	expiries expiries

	// The rest is a fleet's, by object. Its own Plan is empty.
	nodes map[string]*view
	gone  map[string]goneNode
	names map[string]string
}

func startingView() *view {
	return &view{plan: &exposure.Plan{}, problems: []exposure.Problem{exposure.Wait("starting")}}
}

func isFault(p exposure.Problem) bool { return !p.Warning }

func isStarting(p exposure.Problem) bool { return p.Reason == exposure.Starting }

// during returns v as a drain changes it.
func (v view) during(draining bool) view {
	if draining {
		v.ready = false
		v.problems = append(slices.Clip(v.problems), exposure.Problem{
			Reason: exposure.Draining, Message: "shutting down", Cure: "wait for the open flows to end",
		})
	}
	return v
}

// eachNode yields the views of a fleet's nodes by object, or else v itself under "".
func (v *view) eachNode(yield func(object string, node *view) bool) {
	if v.nodes == nil {
		yield("", v)
		return
	}
	for _, object := range slices.Sorted(maps.Keys(v.nodes)) {
		if !yield(object, v.nodes[object]) {
			return
		}
	}
}

// allProblems returns its own, and then those of its nodes.
func (v *view) allProblems() []exposure.Problem {
	all := append([]exposure.Problem{}, v.problems...)
	for _, object := range slices.Sorted(maps.Keys(v.nodes)) {
		all = append(all, exposure.About(object, v.nodes[object].problems)...)
	}
	return all
}

// hasAddress is true of a fleet that has no node to give one to.
func (v *view) hasAddress() bool {
	for _, node := range v.eachNode {
		// A restart would not mend a lockout, and would give an ephemeral node another key to sign.
		if len(node.plan.Addrs) > 0 || node.lockedOut {
			return true
		}
	}
	return v.nodes != nil && len(v.nodes) == 0
}

// record gives each Recorder the Report with the Problems of those before it, and returns them all.
func record(recorders []Recorder, report exposure.Report) []exposure.Problem {
	for _, r := range recorders {
		report.Problems = slices.Clip(report.Problems)
		report.Problems = append(report.Problems, r.Record(report)...)
	}
	return slices.Clip(report.Problems)
}
