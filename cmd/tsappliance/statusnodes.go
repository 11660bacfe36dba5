package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

func homeNode(s exposure.Status) exposure.NodeStatus {
	home := exposure.NodeStatus{Object: exposure.Home, Hostname: s.Hostname, FQDN: s.FQDN, Addresses: s.Addresses, Ready: s.Ready, Peers: s.Peers}
	for _, pod := range s.Pods {
		if pod.Leads {
			home.Pod, home.Ready = pod.Name, pod.Ready
		}
	}
	return home
}

// nodesOfObjects returns a function that gives exposure.Home for what has no node of its own.
func nodesOfObjects(s exposure.Status) func(exposure.Origin) string {
	nodes := map[string]string{}
	for _, n := range s.Nodes {
		for _, object := range n.Objects {
			nodes[object] = n.Object
		}
	}
	return func(origin exposure.Origin) string { return nodes[origin.Object] }
}

// statusOfNode returns the status that one node would have alone.
func statusOfNode(all exposure.Status, name string) (exposure.Status, error) {
	nodes, nodeOf := append(slices.Clip(all.Nodes), homeNode(all)), nodesOfObjects(all)
	i := slices.IndexFunc(nodes, func(n exposure.NodeStatus) bool {
		return n.Object == name || slices.Contains(n.Objects, name) || n.FQDN == name || n.Hostname == name
	})
	if i < 0 || all.Nodes == nil {
		return all, fmt.Errorf("--node: no object has the node %q; `tsappliance status` lists them, if it runs with --node-per-object", name)
	}
	node, one := nodes[i], all
	one.Nodes = nil
	one.Pods = slices.DeleteFunc(one.Pods, func(pod exposure.PodStatus) bool { return pod.Name != node.Pod })
	if node.Object != exposure.Home {
		one.VIPs, one.Leader = []exposure.VIPStatus{}, nil
	}
	one.Ready, one.Hostname, one.FQDN, one.Addresses, one.Peers = node.Ready, node.Hostname, node.FQDN, node.Addresses, node.Peers
	one.Exposures = slices.DeleteFunc(one.Exposures, func(e exposure.Exposure) bool { return nodeOf(e.Origin) != node.Object })
	one.Apps = slices.DeleteFunc(one.Apps, func(app exposure.AppStatus) bool { return nodeOf(exposure.Origin{Object: app.App}) != node.Object })
	one.Problems = slices.DeleteFunc(one.Problems, func(p exposure.Problem) bool { return nodeOf(p.Origin) != node.Object && p.Object != "" })
	return one, nil
}

// statesOfNodes has the state of each node's worst app. The reason of a fault says more than "refused", or the like.
func statesOfNodes(s exposure.Status) map[string]string {
	nodeOf, states, isAtHome := nodesOfObjects(s), map[string]string{}, map[string]bool{}
	for _, e := range s.Exposures {
		isAtHome[e.App] = nodeOf(e.Origin) == exposure.Home
	}
	for _, app := range slices.Backward(s.Apps) {
		if node := nodeOf(exposure.Origin{Object: app.App}); node != exposure.Home || isAtHome[app.App] {
			states[node] = describeState(app.State)
		}
	}
	for _, p := range slices.Backward(s.Problems) {
		if !p.Warning && (p.Object == "" || nodeOf(p.Origin) != exposure.Home) {
			states[nodeOf(p.Origin)] = string(p.Reason)
		}
	}
	return states
}

// printNodes gives each node one line.
func printNodes(out io.Writer, s exposure.Status) error {
	states := statesOfNodes(s)
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	console.Fprintf(w, "Ready:\t%s\n", yesOrNo(s.Ready))
	// A row is a node, its addresses, its object, its pod and its state.
	row := "%[1]s\t%[2]s\t%[3]s\t%[5]s\n"
	if s.Pods != nil {
		row = "%s\t%s\t%s\t%s\t%s\n"
	}
	if len(s.Pods) > 1 {
		console.Fprintf(w, "\nPOD\tREADY\n")
		for _, pod := range s.Pods {
			console.Fprintf(w, "%s\t%s\n", pod.Name, yesOrNo(pod.Ready))
		}
	}
	nodes := s.Nodes
	if s.Hostname != "" {
		nodes = slices.Insert(nodes, 0, homeNode(s))
	}
	if len(nodes) > 0 {
		console.Fprintf(w, "\n"+row, "NODE", "ADDRESSES", "OBJECT", "POD", "STATE")
	}
	for _, n := range nodes {
		state := cmp.Or(states[n.Object], string(exposure.Serving))
		if !n.ForgetAt.IsZero() {
			state = "gone, and kept until " + n.ForgetAt.UTC().Format(time.RFC3339)
		} else if n.Kept != "" {
			state = "kept: " + n.Kept
		}
		console.Fprintf(w, row, cmp.Or(n.FQDN, n.Hostname, "-"), cmp.Or(joinAddrs(n.Addresses), "-"), cmp.Or(n.Object, "(home)"), cmp.Or(n.Pod, "-"), state)
	}
	if err := w.Flush(); err != nil {
		return err
	}
	printProblems(out, exposure.JoinRepeated(s.Problems))
	return nil
}
