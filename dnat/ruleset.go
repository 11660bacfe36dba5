package dnat

import (
	"net/netip"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/firewall"
)

const (
	tableName  = "tsappliance"
	deviceName = "tsappliance0"
	// mark is set on the connections that came from the tailnet, and on their packets.
	// It is what routes a reply back, so no address range needs to belong to the TUN.
	mark = firewall.Mark
)

type rule = firewall.Rule

// noRules leaves nothing behind when it is installed.
var noRules = firewall.Ruleset{Table: tableName}

// Compile returns all that the firewall must hold for a Plan. The rules touch only packets
// that come from the TUN, go to it, or answer one that came from it.
func Compile(plan *exposure.Plan, host Host) firewall.Ruleset {
	clamp := func(r rule) []rule {
		r.Proto, r.Action = exposure.TCP, firewall.ClampMSS
		v4, v6 := r, r
		v4.Family, v6.Family = firewall.IPv4, firewall.IPv6
		return []rule{v4, v6}
	}
	var web []rule
	for _, listener := range host.Web {
		dst := firewall.Only(listener.Addr())
		web = append(web, rule{In: deviceName, Dst: dst, Proto: exposure.TCP, Port: listener.Port(), Translated: true})
	}
	remark := rule{Marked: true, Action: firewall.MarkPacket}
	answers := []rule{{Out: deviceName, Marked: true, Established: true}, {Out: deviceName, Action: firewall.Drop}}
	fromTUN, dropFromTUN := rule{In: deviceName}, rule{In: deviceName, Action: firewall.Drop}
	marks := []rule{{In: deviceName, Action: firewall.MarkConnection}, remark}
	toHost := append(web, rule{In: deviceName, Translated: true, Established: true}, dropFromTUN)
	forwarded := slices.Concat(answers, []rule{{In: deviceName, Translated: true}}, routes(plan), []rule{dropFromTUN})
	return firewall.Ruleset{Table: tableName, Chains: []firewall.Chain{
		{Stage: firewall.Mangle, Hook: firewall.Prerouting, Rules: append(clamp(fromTUN), marks...)},
		{Stage: firewall.Mangle, Hook: firewall.Output, Rules: []rule{remark}},
		{Stage: firewall.Mangle, Hook: firewall.Postrouting, Rules: clamp(rule{Out: deviceName})},
		{Stage: firewall.NAT, Hook: firewall.Prerouting, Rules: translations(plan, host)},
		{Stage: firewall.NAT, Hook: firewall.Postrouting, Rules: []rule{{Marked: true, Action: firewall.Masquerade}}},
		{Stage: firewall.Filter, Hook: firewall.Input, Rules: toHost},
		{Stage: firewall.Filter, Hook: firewall.Forward, Rules: forwarded},
	}}
}

func translations(plan *exposure.Plan, host Host) (rules []rule) {
	// With no backend, the rule keeps a wider one from taking what is the relay's.
	spread := func(r rule, backends []netip.AddrPort) {
		r.In = deviceName
		if len(backends) == 0 {
			rules = append(rules, r)
		}
		for i, backend := range backends {
			r.Action, r.To, r.OneIn = firewall.Translate, backend, uint32(len(backends)-i)
			if r.OneIn == 1 {
				r.OneIn = 0
			}
			rules = append(rules, r)
		}
	}
	for _, site := range plan.Sites() {
		for _, addr := range site.Addrs {
			if !site.State.Granted() {
				continue
			}
			for _, l := range site.Listeners {
				if r := (rule{Dst: firewall.Only(addr), Proto: exposure.TCP, Port: l.Port}); l.Open {
					spread(r, host.web(addr))
				} else {
					spread(r, nil)
				}
			}
			for _, run := range slices.Backward(site.Runs()) { // a protocol's wildcard is its first
				r := rule{Dst: firewall.Only(addr), Proto: run.Protocol, Port: run.Port, MorePorts: run.LastPort - run.Port}
				spread(r, host.backends(run.PlannedStream, plan.PoolOf(run.PlannedStream), addr))
			}
			if whole := site.Whole(); whole != nil {
				spread(rule{Dst: firewall.Only(addr)}, host.backends(whole, plan.PoolOf(whole), addr))
			}
		}
	}
	return rules
}

// routes follows Plan.Lookup: Sites, then what is never routed, then the longest prefix.
func routes(plan *exposure.Plan) (rules []rule) {
	add := func(a firewall.Action, prefixes ...netip.Prefix) {
		for _, p := range prefixes {
			rules = append(rules, rule{In: deviceName, Dst: p, Action: a})
		}
	}
	granted := func(addr netip.Addr) bool {
		return slices.ContainsFunc(plan.Routes, func(r exposure.PlannedRoute) bool { return r.Granted && r.Prefix.Contains(addr) })
	}
	if !slices.ContainsFunc(plan.Routes, func(r exposure.PlannedRoute) bool { return r.Granted }) {
		return nil
	}
	for _, site := range plan.Sites() {
		for _, addr := range site.Addrs {
			if granted(addr) {
				add(firewall.Drop, firewall.Only(addr))
			}
		}
	}
	add(firewall.Drop, exposure.NeverRouted()...)
	var exits, held []netip.Prefix
	for _, r := range plan.Routes {
		switch {
		case r.Prefix.Bits() > 0 && r.Granted:
			add(firewall.Accept, r.Prefix)
		case r.Prefix.Bits() > 0:
			held = append(held, r.Prefix)
		case r.Granted:
			exits = append(exits, r.Prefix)
		}
	}
	if len(exits) > 0 {
		add(firewall.Drop, append(held, exposure.NotInternet()...)...)
		add(firewall.Accept, exits...)
	}
	return rules
}
