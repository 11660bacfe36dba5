package appliance

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Format prints none of the credentials and keys that the appliance holds, whatever the verb.
func (*Appliance) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[appliance]") }

// Status reports what the appliance is doing.
func (a *Appliance) Status(ctx context.Context) exposure.Status {
	v := a.nodes.readiness()
	own := v.nodeStatus(ctx, "")
	status := exposure.Status{
		Version: a.cfg.Version, Ready: v.ready, Engine: "userspace", Hostname: own.Hostname, FQDN: own.FQDN, Addresses: own.Addresses,
		VIPs: []exposure.VIPStatus{}, Exposures: []exposure.Exposure{}, Peers: own.Peers, Problems: v.allProblems(),
	}
	if single, ok := a.nodes.(*nodeLoop); ok {
		status.Engine, status.Firewall = single.engine.describe()
	} else {
		status.Nodes = v.nodeStatuses(ctx)
	}
	if a.cfg.Group != nil {
		status.Leader = &v.leading
	}
	for _, node := range v.eachNode {
		status.VIPs = append(status.VIPs, node.plan.VIPStatuses()...)
		status.Exposures = append(status.Exposures, node.plan.Exposures()...)
	}
	return status
}

// nodeStatuses lists the nodes that run, and then those that wait to be forgotten.
func (v *view) nodeStatuses(ctx context.Context) []exposure.NodeStatus {
	all := []exposure.NodeStatus{}
	for _, object := range slices.Sorted(maps.Keys(v.nodes)) {
		all = append(all, v.nodes[object].nodeStatus(ctx, object))
	}
	return append(all, v.goneNodes(ctx)...)
}

func (v *view) goneNodes(ctx context.Context) (all []exposure.NodeStatus) {
	for _, object := range slices.Sorted(maps.Keys(v.gone)) {
		gone := startingView().nodeStatus(ctx, object)
		gone.FQDN, gone.ForgetAt, gone.Kept = v.names[object], v.gone[object].forgetAt, v.gone[object].kept
		all = append(all, gone)
	}
	return all
}

func (v *view) nodeStatus(ctx context.Context, object string) exposure.NodeStatus {
	status := exposure.NodeStatus{
		Object: object, Hostname: v.plan.Hostname, Addresses: append([]netip.Addr{}, v.plan.Addrs...), Ready: v.ready, Peers: []exposure.Peer{},
	}
	if len(v.plan.Addrs) > 0 {
		status.FQDN = v.plan.FQDN
	}
	if v.from == nil {
		return status
	}
	var err error
	status.Peers, err = v.from.node.Peers(ctx)
	if err != nil {
		v.from.log.Debug("list peers", zap.Error(err))
	}
	return status
}
