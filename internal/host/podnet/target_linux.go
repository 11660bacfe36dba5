package podnet

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/firewall"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// noTarget removes the rules of a target.
var noTarget = firewall.Ruleset{Table: "tsappliance-egress"}

// targetRules send all that reaches the host from elsewhere to the Plan's target, but for the node's own ports.
func targetRules(plan *exposure.Plan, wireguardPort uint16) firewall.Ruleset {
	if len(plan.Outbound.TargetAddrs) == 0 {
		return noTarget
	}
	arriving := []firewall.Rule{{In: deviceName}}
	keep := func(protocol exposure.Protocol, port uint16) {
		if port != 0 { // which would match every port
			arriving = append(arriving, firewall.Rule{Proto: protocol, Port: port})
		}
	}
	keep(exposure.TCP, plan.AdminPort)
	keep(exposure.UDP, wireguardPort)
	for _, e := range plan.Outbound.Sockets {
		if e.Socket.IsWildcard() && e.Socket.Protocol == exposure.TCP {
			keep(exposure.TCP, e.Socket.Addr.Port())
		}
	}
	passing := []firewall.Rule{{Out: deviceName}}
	var leaving []firewall.Rule
	for _, addr := range plan.Outbound.TargetAddrs {
		dst := firewall.Only(addr)
		arriving = append(arriving, firewall.Rule{Action: firewall.Translate, To: netip.AddrPortFrom(addr, 0)})
		passing = append(passing, firewall.Rule{Dst: dst, Action: firewall.Drop}) // never through the host's own network
		leaving = append(leaving, firewall.Rule{Out: deviceName, Dst: dst, Action: firewall.Masquerade})
	}
	return firewall.Ruleset{Table: noTarget.Table, Chains: []firewall.Chain{
		{Stage: firewall.NAT, Hook: firewall.Prerouting, Rules: arriving},
		{Stage: firewall.Filter, Hook: firewall.Forward, Rules: passing},
		{Stage: firewall.NAT, Hook: firewall.Postrouting, Rules: leaving},
	}}
}

// target keeps the rules of a target installed, and the host forwarding while there is one.
type target struct {
	link      netlink.Link
	switches  netdev.Forwarding
	installed firewall.Ruleset
}

func (t *target) apply(plan *exposure.Plan, wireguardPort uint16) error {
	want, to := targetRules(plan, wireguardPort), plan.Outbound.TargetAddrs
	if want.Equal(t.installed) {
		return nil
	}
	err := new(firewall.NFTables).Install(want)
	switch {
	case err != nil:
	case len(to) == 0:
		err = t.switches.Restore()
	case to[0].Is6():
		err = t.switches.TurnOn("ipv6/conf/all/forwarding")
	default:
		err = t.switches.TurnOnIPv4(t.link)
	}
	if err != nil {
		return fmt.Errorf("forward to the target: %w", err)
	}
	t.installed = want
	return nil
}
