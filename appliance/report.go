package appliance

import (
	"maps"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
)

func (f *fleet) collect(next *fleetState) {
	next.problems = append(next.problems, f.unlisted...)
	for n := range f.assigned.Running {
		if j := f.jobs[n.ID]; j != nil && j.serves() {
			next.nodes[n.ID], next.objects[n.ID] = j.state(), n.Objects
		} else if problem, isRefused := f.room.refused[n.ID]; isRefused {
			next.problems = append(next.problems, exposure.About([]exposure.Problem{problem}, n.Objects...)...)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(f.jobs)) {
		if j := f.jobs[id]; j.task != runs && !j.stopped {
			next.problems = append(next.problems, j.problems()...)
		}
	}
}

// record tells the StatusWriter, and also the Recorders if there is no home node to do that.
func (f *fleet) record(next *fleetState, names map[string]string) {
	shared, home := f.assigned.Shared, next.home()
	process := exposure.Report{Revision: shared.Revision, Plan: home.Plan, Incomplete: shared.Incomplete, Draining: f.draining.Load()}
	if next.nodes[exposure.Home] == nil {
		process.Problems = next.problems
		next.problems = record(f.cfg.Recorders, process)
	} else {
		process.Revision = home.revision
		process.Follower = !home.leading && !f.cfg.Placement.NodePerObject // no other pod speaks for the nodes of objects
	}
	if f.cfg.StatusWriter == nil {
		return
	}
	report := exposure.FleetReport{Nodes: make(map[string]exposure.Report, len(next.nodes)), StoredNames: names}
	report.Addresses, report.Copies = f.assigned.Addresses, f.assigned.Copies
	if f.pods != nil {
		report.Pod, report.Speakers = f.pods.ID().Name(), f.speakers(next)
		process.Follower = !f.leads() || f.wantsHome() && next.nodes[exposure.Home] == nil
	}
	for id, node := range next.nodes {
		own := exposure.Report{Revision: node.revision, Plan: node.Plan, Objects: next.objects[id], Problems: node.problems}
		if len(node.Plan.Addrs) == 0 || node.heldBack { // what ails the node is then why its objects are not served
			own.Problems = exposure.About(node.problems, own.Objects...)
		}
		report.Nodes[id] = own
	}
	process.Problems = slices.Concat(home.problems, next.problems)
	report.Nodes[exposure.Home] = process
	next.problems = append(next.problems, f.cfg.StatusWriter.Record(report)...)
}

// judge makes the process ready once each node serves or has a fault, unless none serves. Once it is
// ready, a node that starts is no reason to take that back. A process of one node is as ready as that is.
func (f *fleet) judge(last, next *fleetState) {
	serving, starting, asked := 0, 0, len(next.resources)+len(next.nodes)
	for id, node := range next.nodes {
		switch {
		case node.Ready && id == exposure.Home && f.cfg.PageAudience != nil && f.cfg.Placement.NodePerObject && !node.Plan.Serves():
			asked-- // it runs only for the page
		case node.Ready:
			serving++
		case !slices.ContainsFunc(node.problems, func(p exposure.Problem) bool { return isFault(p) && !isStarting(p) }):
			starting++
		}
	}
	switch home := next.nodes[exposure.Home]; {
	case home != nil && !home.Ready && !f.cfg.Placement.NodePerObject, slices.ContainsFunc(next.problems, isStarting):
	case f.pods != nil:
		next.ready = f.part.view.Announced == placement.Taking
	case starting > 0 && last.ready:
		next.ready = true
	case starting > 0 && (serving == 0 || time.Since(f.began) < startLimit):
	case serving == 0 && asked > 0 && !f.draining.Load():
		next.problems = append(next.problems, nothingServed())
	default:
		next.ready = true
	}
}
