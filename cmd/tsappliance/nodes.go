package main

import (
	"cmp"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// mostNodes keeps the list of nodes well within one Secret.
const mostNodes = 2000

// perObjectFlags are shared by run, check and cleanup.
type perObjectFlags struct {
	NodePerObject bool          `help:"Make each Ingress, Service and Connector a node of its own, with the operator's name and tags."`
	MaxNodes      int           `placeholder:"N" default:"200" help:"With --node-per-object, the most nodes (default ${default})."`
	ForgetAfter   time.Duration `default:"24h" help:"How long an object must be gone, in running time, before its node or its Tailscale Service is removed."`
}

func (f perObjectFlags) applyTo(opts *manifest.Options, tags []string) error {
	opts.NodePerObject, opts.MaxNodes, opts.Tags = f.NodePerObject, f.MaxNodes, tags
	switch {
	case f.MaxNodes > mostNodes:
		return usagef("--max-nodes: %d is too large; use up to %d", f.MaxNodes, mostNodes)
	case f.NodePerObject && strings.TrimSpace(opts.Hostname) != "":
		return usagef("--hostname or TS_HOSTNAME names one node, and with --node-per-object each object names its own; leave it out")
	}
	return cmp.Or(atLeast("--max-nodes", f.MaxNodes, 1), atLeast("--forget-after", f.ForgetAfter, 0))
}

// refuseWhatNeedsOneNode is for a run with --node-per-object.
func (c *runCommand) refuseWhatNeedsOneNode(cfg appliance.Config) error {
	switch {
	case c.sidecar != nil || len(c.Expose.Files.File)+len(c.Cluster.Watch) == 0:
		return usagef("--node-per-object needs objects; use `tsappliance run` with -f or --watch")
	case cfg.Firewall != "":
		return usagef("--node-per-object runs its nodes in the userspace engine; leave out --engine kernel")
	case c.Cluster.Lease != "":
		return usagef("--node-per-object excludes --lease, since a node cannot be replicated; for replicas use --proxy-group with --service-per-object")
	case c.Endpoints.isSet():
		return usagef("an endpoint leads to one port, and with --node-per-object each node has its own; leave out --advertise-endpoint and --endpoint-service")
	case cfg.Node.Port != 0:
		return usagef("--wireguard-port is one port, and with --node-per-object each node chooses and keeps its own; leave it out")
	}
	return nil
}
