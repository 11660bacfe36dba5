package exposure

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
)

// ObjectNode is the node of one object.
type ObjectNode struct {
	Node
	// Object is as in Origin. The node's identity is stored under it.
	Object string
	// File is where the object is written, if it is from one.
	File string
	// Refused is set if the object gets no node for now. What is stored for it is kept.
	Refused bool
	// Problems are the object's own. Those of a refused one are in the Spec's.
	Problems []Problem
}

// Of returns the Spec of one of the Nodes. It has only the Pools that the node names.
func (s Spec) Of(n ObjectNode) Spec {
	own := Spec{Node: n.Node, Pools: Pools{}, Supplied: s.Supplied, Revision: s.Revision, Problems: n.Problems}
	take := func(backends []Backend) {
		for _, b := range backends {
			own.Pools[b.Pool] = s.Pools[b.Pool]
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

// Serves reports whether the node has a route, egress, or a Listener that does more than deny.
func (n Node) Serves() bool {
	return len(n.Routes) > 0 || n.Outbound.Uses() || n.HasListener(Listener.Serves)
}

// About returns problems, with those that name no object made about this one.
func About(object string, problems []Problem) []Problem {
	problems = slices.Clone(problems)
	for i := range problems {
		problems[i].Object = cmp.Or(problems[i].Object, object)
	}
	return problems
}

// NodeStatus describes the node of one object.
type NodeStatus struct {
	Object    string       `json:"object"`
	Hostname  string       `json:"hostname"`
	FQDN      string       `json:"fqdn"`
	Addresses []netip.Addr `json:"addresses"`
	Ready     bool         `json:"ready"`
	Peers     []Peer       `json:"peers"`
	// ForgetAt is set once the object has gone. The node is removed then, if all runs well meanwhile.
	ForgetAt time.Time `json:"forgetAt,omitzero"`
	// Kept is set instead while the object only seems to have gone, and says why.
	Kept string `json:"kept,omitempty"`
}

// AllProblems returns the Spec's own, and those of its Nodes.
func (s Spec) AllProblems() []Problem {
	all := slices.Clone(s.Problems)
	for _, n := range s.Nodes {
		all = append(all, n.Problems...)
	}
	return all
}
