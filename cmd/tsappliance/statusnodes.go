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

// statusOfNode returns the status that one object's node would have alone.
func statusOfNode(all exposure.Status, name string) (exposure.Status, error) {
	i := slices.IndexFunc(all.Nodes, func(n exposure.NodeStatus) bool { return n.Object == name || n.FQDN == name || n.Hostname == name })
	if i < 0 {
		return all, fmt.Errorf("--node: no object has the node %q; `tsappliance status` lists them, if it runs with --node-per-object", name)
	}
	node, one := all.Nodes[i], all
	one.Nodes, one.VIPs = nil, []exposure.VIPStatus{}
	one.Ready, one.Hostname, one.FQDN, one.Addresses, one.Peers = node.Ready, node.Hostname, node.FQDN, node.Addresses, node.Peers
	one.Exposures = slices.DeleteFunc(one.Exposures, func(e exposure.Exposure) bool { return e.Origin.Object != node.Object })
	one.Problems = slices.DeleteFunc(one.Problems, func(p exposure.Problem) bool { return p.Object != node.Object && p.Object != "" })
	return one, nil
}

// printNodes gives each node one line.
func printNodes(out io.Writer, s exposure.Status) error {
	lacks := map[string]string{} // by object
	for _, e := range s.Exposures {
		if e.State != exposure.Serving {
			lacks[e.Origin.Object] = string(e.State)
		}
	}
	for _, p := range slices.Backward(s.Problems) {
		if !p.Warning {
			lacks[p.Object] = string(p.Reason)
		}
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	console.Fprintf(w, "Ready:\t%s\n", yesOrNo(s.Ready))
	if len(s.Nodes) > 0 {
		console.Fprintf(w, "\nNODE\tADDRESS\tOBJECT\tSTATE\n")
	}
	for _, n := range s.Nodes {
		state := cmp.Or(lacks[n.Object], string(exposure.Serving))
		if !n.ForgetAt.IsZero() {
			state = "gone, and kept until " + n.ForgetAt.UTC().Format(time.RFC3339)
		} else if n.Kept != "" {
			state = "kept: " + n.Kept
		}
		console.Fprintf(w, "%s\t%s\t%s\t%s\n", cmp.Or(n.FQDN, n.Hostname, "-"), cmp.Or(joinAddrs(n.Addresses[:min(1, len(n.Addresses))]), "-"), n.Object, state)
	}
	if err := w.Flush(); err != nil {
		return err
	}
	printProblems(out, exposure.JoinRepeated(s.Problems))
	return nil
}
