package exposure

import (
	"slices"
)

// Home is the ID of the home node. That is the process's own:
// it has the flags' exposures, egress, the proxy group's Services, and each object that gets no node.
const Home = ""

// Fleet is the nodes of a process, and what each serves.
type Fleet struct {
	// Nodes has the home node first, if that runs, and then those that have run longest.
	Nodes []FleetNode
	// Holdings are to be stored for the next assignment.
	Holdings []Holding
	// Shared is what belongs to no one node. Its Problems are those that no running node has.
	Shared Spec
	// Addresses has the VIPs of each object.
	Addresses map[string][]VIP
	// Copies has the Problem of each object of the cluster that is left out for a file's.
	Copies map[string]Problem
}

// FleetNode is the home node, or that of one app.
type FleetNode struct {
	Node
	// ID names the node's stored identity, or is Home.
	ID string
	// Objects are the app's, the holder first. The home node lists none.
	Objects []string
	// File is where the holder is written, if it is from one.
	File string
	// Refused is set if the app gets no node for now. What is stored for it is kept.
	Refused  bool
	Problems []Problem

	listsNoMore bool
}

// Object returns the holder, or Home.
func (n FleetNode) Object() string {
	if len(n.Objects) == 0 {
		return Home
	}
	return n.Objects[0]
}

// AllObjects also has those that have only added rules or streams, as routes do. One may come several times.
func (n FleetNode) AllObjects() []string {
	objects := slices.Clone(n.Objects)
	for _, site := range n.Sites {
		for _, l := range site.Listeners {
			for _, r := range l.Rules {
				objects = append(objects, r.Origin.Object)
			}
			for _, stream := range l.Streams {
				objects = append(objects, stream.Origin.Object)
			}
		}
	}
	return slices.Compact(objects)
}

// Stored returns what is to be stored for a node that runs. It keeps what control has given last.
func (n FleetNode) Stored(last StoredNode) StoredNode {
	stored := StoredNode{FQDN: last.FQDN, Name: n.Hostname, Tags: TagSet(n.Tags), Alias: n.Alias, Objects: n.listed(last)}
	stored.GivenTags, stored.FormerTags = last.GivenTags, last.formerTags(stored.Tags)
	if slices.Equal(stored.Objects, []string{n.ID}) {
		stored.Objects = nil
	}
	return stored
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
	if len(f.Nodes) == 0 || f.Nodes[0].ID != Home {
		return Spec{}
	}
	return f.SpecOf(f.Nodes[0])
}

// SpecOf returns what Compile takes for one of the Nodes. An app's node gets only the Pools that it names.
func (f Fleet) SpecOf(n FleetNode) Spec {
	if n.ID == Home {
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
	for _, login := range n.Logins {
		take([]Backend{login.Backend})
	}
	for _, site := range n.Sites {
		for _, g := range site.Guards {
			take(g.Policy.backends())
		}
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

// About returns problems, with each that names no object repeated for each of these. With no objects, they stay as they are.
func About(problems []Problem, objects ...string) (about []Problem) {
	for _, p := range problems {
		if p.Object != "" || len(objects) == 0 {
			about = append(about, p)
			continue
		}
		for _, p.Object = range objects {
			about = append(about, p)
		}
	}
	return about
}

// FleetReport is what became of a Fleet.
type FleetReport struct {
	// Nodes is by ID. The entry for Home is always there, and has the Problems of the process too.
	// Its Plan is empty if that node does not run.
	Nodes map[string]Report
	// Addresses and Copies are the Fleet's.
	Addresses map[string][]VIP
	Copies    map[string]Problem
	// StoredNames has the FQDN of each object's last node, running or not.
	StoredNames map[string]string
	// Pod and Speakers are empty unless pods share the nodes. Pod is this one's name, and Speakers says for
	// each object that is on an app's node whether this pod records it.
	Pod      string
	Speakers map[string]bool
}

// SpeaksFor reports whether this process is the one to record an object.
func (r FleetReport) SpeaksFor(object string) bool {
	if speaks, isOnApp := r.Speakers[object]; isOnApp {
		return speaks
	}
	return !r.Nodes[Home].Follower
}
