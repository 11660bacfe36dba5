package node

import (
	"net/netip"
	"strings"
	"testing"

	"tailscale.com/tailcfg"
	"tailscale.com/types/views"
)

func prefixesIn(list string) (prefixes []netip.Prefix) {
	for text := range strings.FieldsSeq(list) {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	return prefixes
}

func TestWhatEachControlServerSaysOfRoutes(t *testing.T) {
	const a, b, vip, public, exit = "10.1.0.0/16 ", "10.2.0.0/16 ", "100.64.9.1/32 ", "203.0.113.0/24 ", "0.0.0.0/0 "
	hosted := tailcfg.Node{ID: 7, StableID: "n7CNTRL", Addresses: prefixesIn("100.64.0.1/32")}
	old := hosted
	old.StableID = "7"
	via := old
	via.CapMap = tailcfg.NodeCapMap{tailcfg.NodeAttrDefaultAutoUpdate: nil}
	noIPv4, withdrawing := via, via
	noIPv4.Addresses = prefixesIn("fd7a:115c:a1e0::1/128")
	withdrawing.Hostinfo = (&tailcfg.Hostinfo{RoutableIPs: prefixesIn(a + b)}).View()
	for name, c := range map[string]struct {
		self                                 tailcfg.Node
		offered, own, primary, rules, routed string
		allowed, backup, unapproved          string
	}{
		"hosted": {
			self: hosted, offered: a + b + vip + exit, own: a + b + exit, primary: a, allowed: a + b + exit, backup: b, unapproved: vip,
		},
		"hosted rules grant nothing": {self: hosted, offered: a, rules: a, unapproved: a},
		"0.28 rules grant nothing":   {self: old, offered: a + b, own: b, primary: b, rules: a + b, routed: a, allowed: b},
		"0.29 via":                   {self: via, offered: a + b, rules: a, allowed: a, unapproved: b},
		"0.29 standby":               {self: via, offered: vip, rules: "100.64.9.1", routed: vip, allowed: vip, backup: vip},
		"narrower rule":              {self: via, offered: a + b, rules: "10.1.2.3-10.1.2.9", allowed: a, unapproved: b},
		"wider rule":                 {self: via, offered: a, rules: "10.0.0.0/8", allowed: a},
		"IPv6":                       {self: via, offered: a + "fd00:1::/64", rules: "fd00::/16", allowed: "fd00:1::/64", unapproved: a},
		"a route that is not named":  {self: via, offered: a, rules: b, unapproved: a},
		"a rule for either route":    {self: via, offered: a + b, rules: "10.0.0.0/8"},
		"or for a withdrawn one":     {self: withdrawing, offered: a, rules: "10.0.0.0/8"},
		"or for the route around":    {self: via, offered: a + "10.1.0.1/32", rules: "10.1.0.1"},
		"or for the node itself":     {self: via, offered: vip, rules: "* 100.64.0.0/10 100.64.0.0-100.115.91.255"},
		"or for its hidden address":  {self: noIPv4, offered: vip, rules: "100.64.0.0/10"},
		"or for the exit node":       {self: via, offered: a + public + exit, rules: a + "200.0.0.0/5", allowed: a},
		"unreadable rules":           {self: via, offered: a, rules: "cap:x 10.1.0.0-::1", unapproved: a},
	} {
		c.self.AllowedIPs, c.self.PrimaryRoutes = prefixesIn(c.own), prefixesIn(c.primary)
		var rule tailcfg.FilterRule
		for dst := range strings.FieldsSeq(c.rules) {
			rule.DstPorts = append(rule.DstPorts, tailcfg.NetPortRange{IP: dst, Ports: tailcfg.PortRangeAny})
		}
		rules := func() accessRules { return views.SliceOf([]tailcfg.FilterRule{rule}) }
		got := readRouting(c.self.View(), rules, prefixesIn(c.offered), prefixesIn(c.routed))
		if want := (routing{prefixesIn(c.allowed), prefixesIn(c.backup), prefixesIn(c.unapproved)}); !got.equal(want) {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}
