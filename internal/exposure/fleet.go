package exposure

import (
	"cmp"
	"slices"
)

// Home stands for the home node where other nodes are named by their objects. That is the process's own:
// it has the flags' exposures, egress, the proxy group's Services, and each object that gets no node.
const Home = ""

// Fleet is the nodes of a process, and what each serves.
type Fleet struct {
	// Nodes has the home node first, if that runs.
	Nodes []FleetNode
	// Shared is what belongs to no one node. Its Problems are those that no running node has.
	Shared Spec
	// Addresses has the VIPs of each object.
	Addresses map[string][]VIP
	// Copies has the Problem of each object of the cluster that is left out for a file's.
	Copies map[string]Problem
}

// FleetNode is the home node, or that of one object.
type FleetNode struct {
	Node
	// Object is as in Origin, or is Home. The node's identity is stored under it.
	Object string
	// File is where the object is written, if it is from one.
	File string
	// Refused is set if the object gets no node for now. What is stored for it is kept.
	Refused  bool
	Problems []Problem
}

func (f *Fleet) add(n FleetNode) {
	if n.Refused {
		f.Shared.Problems = append(f.Shared.Problems, n.Problems...)
		n.Problems = nil
	}
	f.Nodes = append(f.Nodes, n)
}

// HomeSpec returns the Spec of the home node, which is empty if that does not run.
func (f Fleet) HomeSpec() Spec {
	if len(f.Nodes) == 0 || f.Nodes[0].Object != Home {
		return Spec{}
	}
	return f.SpecOf(f.Nodes[0])
}

// SpecOf returns what Compile takes for one of the Nodes. An object's node gets only the Pools that it names.
func (f Fleet) SpecOf(n FleetNode) Spec {
	if n.Object == Home {
		own := f.Shared
		own.Node, own.Problems = n.Node, n.Problems
		return own
	}
	own := Spec{Node: n.Node, Pools: Pools{}, Supplied: f.Shared.Supplied, Revision: f.Shared.Revision, Problems: n.Problems}
	take := func(backends []Backend) {
		for _, b := range backends {
			own.Pools[b.Pool] = f.Shared.Pools[b.Pool]
		}
	}
	for _, site := range n.Sites {
		for _, l := range site.Listeners {
			for _, r := range l.Rules {
				take(r.AllBackends())
			}
			for _, stream := range l.Streams {
				take(stream.Backends)
			}
		}
	}
	return own
}

// Running yields the nodes that are not refused.
func (f Fleet) Running(yield func(FleetNode) bool) {
	for _, n := range f.Nodes {
		if !n.Refused && !yield(n) {
			return
		}
	}
}

// About returns problems, with those that name no object made about this one.
func About(object string, problems []Problem) []Problem {
	problems = slices.Clone(problems)
	for i := range problems {
		problems[i].Object = cmp.Or(problems[i].Object, object)
	}
	return problems
}

// FleetReport is what became of a Fleet.
type FleetReport struct {
	// Nodes is by object. The entry for Home is always there, and has the Problems of the process too.
	// Its Plan is empty if that node does not run.
	Nodes map[string]Report
	// Addresses and Copies are the Fleet's.
	Addresses map[string][]VIP
	Copies    map[string]Problem
	// StoredNames has the FQDN of each object's node, running or not.
	StoredNames map[string]string
}
