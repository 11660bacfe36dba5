package appliance

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
)

// nodeState is the outcome of one turn of a node's loop. It is never changed.
type nodeState struct {
	admin.Node
	revision           uint64
	leading, withdrawn bool
	// heldBack is set while it serves nothing for want of its tags.
	heldBack bool
	// runsFromStore is set until it has heard from control, if it started from a stored map.
	runsFromStore bool
	problems      []exposure.Problem
	// peers is how many it sees.
	peers int
}

func startingState() *nodeState {
	return &nodeState{Node: admin.Node{Plan: new(exposure.Plan)}, problems: []exposure.Problem{exposure.Wait("starting")}}
}

// standing is empty until the node has joined.
func (s *nodeState) standing(id string) placement.Standing {
	if len(s.Plan.Addrs) == 0 {
		return placement.Standing{}
	}
	return placement.Standing{HasJoined: true, FQDN: s.Plan.FQDN, Tags: s.Plan.GivenTags, Addrs: s.Plan.Addrs, Cost: candidate{id: id, peers: s.peers}.cost(0)}
}

// fleetState is the outcome of one turn of the fleet's loop. It is never changed.
type fleetState struct {
	ready bool
	// nodes and their objects are by ID.
	nodes   map[string]*nodeState
	objects map[string][]string
	gone    []exposure.NodeStatus
	// problems are those that no node has.
	problems  []exposure.Problem
	resources []exposure.Resource

	// The rest is empty in a lone process. pods has this one first, and lead is empty unless another leads.
	pods []admin.Pod
	lead placement.Contact
	// jobs are those of the nodes, and elsewhere has the apps that do not run here.
	jobs      map[string]*job
	elsewhere []exposure.NodeStatus
	podOf     map[string]string
}

// home returns an idle state if that node does not run.
func (s *fleetState) home() *nodeState {
	if home := s.nodes[exposure.Home]; home != nil {
		return home
	}
	return &nodeState{Node: admin.Node{Plan: new(exposure.Plan)}, leading: true}
}

// snapshot returns the latest state, as a drain changes it.
func (f *fleet) snapshot() admin.Snapshot {
	state, draining := f.state.Load(), f.draining.Load()
	now := admin.Snapshot{
		Ready: state.ready && !draining, Engine: "userspace", NodePerObject: f.cfg.Placement.NodePerObject,
		Gone: state.gone, Problems: slices.Concat(state.home().problems, state.problems), Resources: state.resources, EndpointNews: exposure.EndpointNews{Down: *f.down.Load()},
		Pods: state.pods, Elsewhere: state.elsewhere, PodOf: state.podOf,
	}
	if f.cfg.Firewall != "" {
		now.Engine = "kernel"
	}
	if f.cfg.Group != nil {
		now.Leader = new(state.nodes[exposure.Home] != nil && state.home().leading)
	}
	if draining {
		now.Problems = append(now.Problems, exposure.NewProblem(exposure.Origin{}, exposure.Draining, "shutting down", "wait for the open flows to end"))
	}
	byObjects := func(a, b string) int { return slices.Compare(state.objects[a], state.objects[b]) }
	for _, id := range slices.SortedFunc(maps.Keys(state.nodes), byObjects) {
		node := state.nodes[id].Node
		if id == exposure.Home {
			node.Ready = node.Ready && !draining
		} else {
			node.Object, node.Objects = state.objects[id][0], state.objects[id]
			now.Problems = append(now.Problems, exposure.About(state.nodes[id].problems, node.Object)...)
		}
		now.Nodes = append(now.Nodes, node)
	}
	return now
}

func goneNode(object, fqdn string) exposure.NodeStatus {
	return exposure.NodeStatus{Object: object, FQDN: fqdn, Addresses: []netip.Addr{}, Peers: []exposure.Peer{}}
}

func isFault(p exposure.Problem) bool { return !p.Warning }

func isStarting(p exposure.Problem) bool { return p.Reason == exposure.Starting }

// record gives each Recorder the Report with the Problems of those before it, and returns them all.
func record(recorders []Recorder[exposure.Report], report exposure.Report) []exposure.Problem {
	for _, r := range recorders {
		report.Problems = slices.Clip(report.Problems)
		report.Problems = append(report.Problems, r.Record(report)...)
	}
	return slices.Clip(report.Problems)
}
