package appliance

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// readiness returns the latest view, as a drain changes it.
func (a *Appliance) readiness() view {
	v := *a.view.Load()
	if a.draining.Load() {
		v.ready = false
		v.problems = append(slices.Clip(v.problems), exposure.Problem{
			Reason: exposure.Draining, Message: "shutting down", Cure: "wait for the open flows to end",
		})
	}
	return v
}

// Format prints none of the credentials and keys that the appliance holds, whatever the verb.
func (*Appliance) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[appliance]") }

// Status reports what the appliance is doing.
func (a *Appliance) Status(ctx context.Context) exposure.Status {
	v := a.readiness()
	peers, err := a.node.Peers(ctx)
	if err != nil {
		a.log.Debug("list peers", zap.Error(err))
	}
	var fqdn string
	if len(v.plan.Addrs) > 0 {
		fqdn = v.plan.FQDN
	}
	engine, firewall := a.engine.describe()
	var leader *bool
	if a.cfg.Group != nil {
		leader = &v.leading
	}
	return exposure.Status{
		Leader: leader, VIPs: v.plan.VIPStatuses(),
		Version: a.cfg.Version, Ready: v.ready, Engine: engine, Firewall: firewall, Hostname: v.plan.Hostname, FQDN: fqdn,
		Addresses: append([]netip.Addr{}, v.plan.Addrs...), Exposures: v.plan.Exposures(), Peers: peers,
		Problems: append([]exposure.Problem{}, v.problems...),
	}
}
