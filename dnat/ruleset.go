package dnat

import (
	"net/netip"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	tableName  = "tsappliance"
	deviceName = "tsappliance0"
	// mark is set on the connections that came from the tailnet, and on their packets.
	// It is what routes a reply back, so no address range needs to belong to the TUN.
	mark = 0x2000
	// tunnelMTU is what every Tailscale peer uses.
	tunnelMTU = 1280
)

type family uint8

const (
	bothFamilies family = iota
	ipv4
	ipv6
)

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

// mss is the largest segment that fits the tunnel.
func (f family) mss() uint16 {
	if f == ipv4 {
		return tunnelMTU - 40
	}
	return tunnelMTU - 60
}

type action uint8

const (
	accept action = iota
	drop
	markConnection
	markPacket
	clampMSS
	translate
	masquerade
)

// rule matches the packets that meet every field which is set.
type rule struct {
	family         family
	fromTUN, toTUN bool
	dst            netip.Prefix
	proto          exposure.Protocol
	// morePorts is how many that follow port match too.
	port, morePorts uint16
	// These are about the packet's connection.
	marked, translated, established bool
	// oneIn matches that share of the packets, at random.
	oneIn uint32

	action action
	to     netip.AddrPort // for translate; port 0 keeps the packet's
}

type hook string

const (
	prerouting  hook = "prerouting"
	input       hook = "input"
	forward     hook = "forward"
	output      hook = "output"
	postrouting hook = "postrouting"
)

// stage is a chain's place within its hook, named as the table of iptables.
type stage string

const (
	mangle stage = "mangle"
	nat    stage = "nat"
	filter stage = "filter"
)

type chain struct {
	stage stage
	hook  hook
	rules []rule
}

func (c chain) name() string { return string(c.stage) + "-" + string(c.hook) }

// nftType returns the type and priority that nftables has for the chain's stage.
func (c chain) nftType() (kind string, priority int32) {
	switch {
	case c.stage == nat && c.hook == prerouting:
		return "nat", -100
	case c.stage == nat:
		return "nat", 100
	case c.stage == mangle && c.hook == output:
		return "route", -150
	case c.stage == mangle:
		return "filter", -150
	}
	return "filter", 0
}

// Ruleset is all that the firewall must hold for a Plan. It touches only packets that
// come from the TUN, go to it, or answer one that came from it.
type Ruleset struct{ chains []chain }

func (r Ruleset) equal(other Ruleset) bool {
	return slices.EqualFunc(r.chains, other.chains, func(a, b chain) bool { return slices.Equal(a.rules, b.rules) })
}

// Compile returns the Ruleset for a Plan.
func Compile(plan *exposure.Plan, host Host) Ruleset {
	clamp := func(r rule) []rule {
		r.proto, r.action = exposure.TCP, clampMSS
		v4, v6 := r, r
		v4.family, v6.family = ipv4, ipv6
		return []rule{v4, v6}
	}
	var web []rule
	for _, listener := range host.Web {
		web = append(web, rule{fromTUN: true, dst: single(listener.Addr()), proto: exposure.TCP, port: listener.Port(), translated: true})
	}
	remark := rule{marked: true, action: markPacket}
	answers := []rule{{toTUN: true, marked: true, established: true}, {toTUN: true, action: drop}}
	r := Ruleset{[]chain{
		{mangle, prerouting, append(clamp(rule{fromTUN: true}), rule{fromTUN: true, action: markConnection}, remark)},
		{mangle, output, []rule{remark}},
		{mangle, postrouting, clamp(rule{toTUN: true})},
		{nat, prerouting, translations(plan, host)},
		{nat, postrouting, []rule{{marked: true, action: masquerade}}},
		{filter, input, append(web, rule{fromTUN: true, translated: true, established: true}, rule{fromTUN: true, action: drop})},
		{filter, forward, slices.Concat(answers, []rule{{fromTUN: true, translated: true}}, routes(plan), []rule{{fromTUN: true, action: drop}})},
	}}
	for _, c := range r.chains {
		for i, rule := range c.rules {
			if rule.dst.IsValid() {
				c.rules[i].family = familyOf(rule.dst.Addr())
			}
		}
	}
	return r
}

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func translations(plan *exposure.Plan, host Host) (rules []rule) {
	// With no backend, the rule keeps a wider one from taking what is the relay's.
	spread := func(r rule, backends []netip.AddrPort) {
		r.fromTUN = true
		if len(backends) == 0 {
			rules = append(rules, r)
		}
		for i, backend := range backends {
			r.action, r.to, r.oneIn = translate, backend, uint32(len(backends)-i)
			if r.oneIn == 1 {
				r.oneIn = 0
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
				if r := (rule{dst: single(addr), proto: exposure.TCP, port: l.Port}); l.Open {
					spread(r, host.web(addr))
				} else {
					spread(r, nil)
				}
			}
			for _, run := range slices.Backward(site.Runs()) { // a protocol's wildcard is its first
				r := rule{dst: single(addr), proto: run.Protocol, port: run.Port, morePorts: run.LastPort - run.Port}
				spread(r, host.backends(run.PlannedStream, plan.PoolOf(run.PlannedStream), addr))
			}
			if whole := site.Whole(); whole != nil {
				spread(rule{dst: single(addr)}, host.backends(whole, plan.PoolOf(whole), addr))
			}
		}
	}
	return rules
}

// routes follows Plan.Lookup: Sites, then what is never routed, then the longest prefix.
func routes(plan *exposure.Plan) (rules []rule) {
	add := func(a action, prefixes ...netip.Prefix) {
		for _, p := range prefixes {
			rules = append(rules, rule{fromTUN: true, dst: p, action: a})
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
				add(drop, single(addr))
			}
		}
	}
	add(drop, exposure.NeverRouted()...)
	var exits, held []netip.Prefix
	for _, r := range plan.Routes {
		switch {
		case r.Prefix.Bits() > 0 && r.Granted:
			add(accept, r.Prefix)
		case r.Prefix.Bits() > 0:
			held = append(held, r.Prefix)
		case r.Granted:
			exits = append(exits, r.Prefix)
		}
	}
	if len(exits) > 0 {
		add(drop, append(held, exposure.NotInternet()...)...)
		add(accept, exits...)
	}
	return rules
}
