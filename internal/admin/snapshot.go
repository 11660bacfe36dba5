package admin

import (
	"context"
	"slices"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// Snapshot is a process at one moment. It is never changed.
type Snapshot struct {
	Ready bool
	// Leader is nil unless the process is one of several replicas.
	Leader *bool
	Engine string
	// NodePerObject is set if objects get nodes, even while none has one.
	NodePerObject bool
	// Nodes has the home node first, if that runs, and the others by their objects.
	Nodes []Node
	// Gone are the stored nodes whose objects are missing.
	Gone []exposure.NodeStatus
	// Problems holds those of the nodes too.
	Problems  []exposure.Problem
	Resources []exposure.Resource
	exposure.EndpointNews
	// Pods is empty unless several share the nodes, and has this one first. Elsewhere has the apps that do not run in it.
	Pods      []Pod
	Elsewhere []exposure.NodeStatus
	// PodOf has each object of those apps, with the name of its pod, or "" if none has it.
	PodOf map[string]string
}

// Pod is one of those that share the nodes.
type Pod struct {
	exposure.PodStatus
	// Ask gets a path of what that pod's ForPods serves. It is nil for this pod.
	Ask func(ctx context.Context, path string) ([]byte, error)
}

func (s Snapshot) podName() string {
	if len(s.Pods) == 0 {
		return ""
	}
	return s.Pods[0].Name
}

// Node is one node of a Snapshot.
type Node struct {
	// Object is the app's holder, or exposure.Home for the home node. Objects has all of the app's.
	Object  string
	Objects []string
	Plan    *exposure.Plan
	Ready   bool
	// LockedOut is set while the node has addresses that the Plan does not show.
	LockedOut bool
	// Firewall is that of the kernel engine.
	Firewall string
	Expiries Expiries
	// Live is nil unless the node runs.
	Live Live
}

// Live is what only a running node can say.
type Live interface {
	Peers(context.Context) ([]exposure.Peer, error)
	// Metrics returns tsnet's, as text.
	Metrics(context.Context) ([]byte, error)
	Traffic() []page.Sample
	// AddWaiting adds its requests to those of their apps.
	AddWaiting(map[string]tally.Waiting)
}

// hasAddress is true of a process that has no node to give one to.
func (s Snapshot) hasAddress() bool {
	// A restart would not mend a lockout, and would give an ephemeral node another key to sign.
	return len(s.Nodes) == 0 || slices.ContainsFunc(s.Nodes, func(n Node) bool { return len(n.Plan.Addrs) > 0 || n.LockedOut })
}
