package manifest

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAnAppIsNotServedUnderATagThatItMayNotHave(t *testing.T) {
	const settings = `[{namespaces: ["*"], tags: [tag:shop]}]`
	k8s, prod, both := []string{"tag:k8s"}, []string{"tag:prod"}, []string{"tag:k8s", "tag:prod"}
	for name, c := range map[string]struct {
		placement exposure.Placement
		given     []string
		isServed  bool
	}{
		"a tag in place of the appliance's":  {exposure.Placement{Tags: k8s}, prod, false},
		"one more, from an OAuth client":     {exposure.Placement{Tags: k8s, MintsKeys: true}, both, false},
		"another than the client's default":  {exposure.Placement{MintsKeys: true}, prod, false},
		"the client's default":               {exposure.Placement{MintsKeys: true}, k8s, true},
		"the appliance's own":                {exposure.Placement{Tags: prod, MintsKeys: true}, prod, true},
		"one that the namespace may have":    {exposure.Placement{Tags: k8s, MintsKeys: true}, []string{"tag:shop"}, true},
		"those of the auth key":              {exposure.Placement{}, prod, true},
		"one more, from the auth key":        {exposure.Placement{Tags: k8s}, both, true},
		"any, if objects' tags are not read": {exposure.Placement{Tags: k8s, MintsKeys: true, IgnoreTags: true}, prod, true},
	} {
		c.placement.NodePerObject, c.placement.MaxNodes = true, 1
		cluster := newTeams(t, Options{Placement: c.placement}, settings)
		cluster.stored.Nodes["ingress/shop/web"] = exposure.StoredNode{FQDN: "shop-web-ingress.tail.ts.net"} // as 09fed83 left it
		cluster.apply(teamIngress("shop", "", "shop.test"))
		grants := exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: "shop-web-ingress.tail.ts.net", Tags: c.given}
		plan := exposure.Compile(cluster.fleet.SpecOf(cluster.fleet.Nodes[0]), exposure.Facts{Grants: grants})
		isReported := slices.Contains(refusedFor(exposure.Spec{Problems: plan.Problems}, exposure.NotAllowed), "ingress/shop/web")
		if plan.Serves() != c.isServed || isReported == c.isServed {
			t.Errorf("%s: it is served: %t, with the Problems %v", name, plan.Serves(), plan.Problems)
		}
	}
}

func TestANodeIsInheritedByTheTagsThatItHas(t *testing.T) {
	k8s, prod := []string{"tag:k8s"}, []string{"tag:prod"}
	for name, c := range map[string]struct {
		placement   exposure.Placement
		once, given []string
		isInherited bool
	}{
		"those that it asks for":      {exposure.Placement{Tags: k8s}, k8s, k8s, true},
		"others":                      {exposure.Placement{Tags: k8s}, nil, prod, false},
		"not the client's default":    {exposure.Placement{MintsKeys: true}, nil, prod, false},
		"those of the auth key":       {exposure.Placement{}, nil, prod, true},
		"one that it once asked for":  {exposure.Placement{}, prod, prod, false},
		"one that it has since lost":  {exposure.Placement{}, prod, k8s, true},
		"the client's default itself": {exposure.Placement{MintsKeys: true}, nil, k8s, true},
	} {
		c.placement.NodePerObject, c.placement.MaxNodes = true, 1
		cluster := newTeams(t, Options{Placement: c.placement}, "")
		cluster.apply(teamIngress("shop", "tailscale.com/hostname: app", ""))
		stored := cluster.fleet.Nodes[0].Stored(exposure.StoredNode{Name: "app", Tags: c.once, GivenTags: c.once})
		cluster.stored.Nodes["ingress/shop/web"] = stored.Joined("app.tail.ts.net", c.given)
		cluster.apply(teamIngress("rival", "tailscale.com/hostname: app", ""))
		if id := cluster.fleet.Nodes[0].ID; (id == "ingress/shop/web") != c.isInherited {
			t.Errorf("%s: the rival gets the node %s", name, id)
		}
		stored.FQDN, stored.GivenTags = "app.tail.ts.net", nil
		cluster.stored = exposure.Stored{Nodes: map[string]exposure.StoredNode{"ingress/shop/web": stored}}
		cluster.apply(teamIngress("rival", "tailscale.com/hostname: app", ""))
		if cluster.fleet.Nodes[0].ID == "ingress/shop/web" {
			t.Errorf("%s: the rival gets a node whose tags are not known", name)
		}
	}
}
