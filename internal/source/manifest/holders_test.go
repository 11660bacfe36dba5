package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

// teams is an appliance in a cluster that is restarted after each edit.
type teams struct {
	t      *testing.T
	opts   Options
	stored exposure.Stored
	fleet  exposure.Fleet
	// problems are those of the last edit.
	problems []exposure.Problem
}

var nodeEach = exposure.Placement{NodePerObject: true, MaxNodes: 10}

func newTeams(t *testing.T, opts Options, settings string) *teams {
	opts.Classes, opts.InCluster, opts.Gateways.ClassesUnread = DefaultClasses(), true, true
	if settings != "" {
		var err error
		opts.Settings, err = tenancy.Parse([]byte(settings))
		must(t, err)
	}
	return &teams{t: t, opts: opts, stored: exposure.Stored{Nodes: map[string]exposure.StoredNode{}}}
}

// apply takes all the objects, oldest first.
func (c *teams) apply(texts ...string) {
	c.t.Helper()
	for _, namespace := range []string{"shop", "rival"} {
		texts = append(texts, fmt.Sprintf(
			"{apiVersion: v1, kind: Service, metadata: {name: %s, namespace: %[1]s}, spec: {clusterIP: 10.0.0.1, ports: [{port: 80}]}}", namespace))
	}
	objects, err := Decode("", []byte(strings.Join(texts, "\n---\n")))
	must(c.t, err)
	c.opts.HeldRules = c.stored.Rules()
	spec, _ := Translate(objects, c.opts)
	assigner := exposure.Assigner{Placement: c.opts.Placement, Stored: c.stored}
	c.fleet = assigner.Assign(spec)
	encoded, _ := assigner.Stored.Encode()
	c.stored.Holders, err = exposure.DecodeHolders(encoded)
	must(c.t, err)
	c.problems = slices.Clone(c.fleet.Shared.Problems)
	for n := range c.fleet.Running {
		c.problems = append(c.problems, n.Problems...)
		if n.ID != exposure.Home {
			c.stored.Nodes[n.ID] = n.Stored(exposure.StoredNode{}).Joined(n.Hostname+".tail.ts.net", n.Tags)
		}
	}
}

// expect fails unless just these objects have a Problem with the reason.
func (c *teams) expect(reason exposure.Reason, objects ...string) {
	c.t.Helper()
	if got := slices.Compact(refusedFor(exposure.Spec{Problems: c.problems}, reason)); !slices.Equal(got, objects) {
		c.t.Errorf("%v have %s, want %v; the Problems are %.1000v", got, reason, objects, fmt.Sprint(c.problems))
	}
}

const ourClass = "kubernetes.io/ingress.class: tailscale"

func teamIngress(namespace, annotations, host string) string {
	return ingressWith(namespace, "web", ourClass+", "+annotations, host, "/")
}

func teamRoute(namespace, annotations string, hosts ...string) string {
	return routeWith(namespace, "web", annotations, hosts, []string{"value: /"})
}

func TestAnObjectThatServesNothingWinsNothing(t *testing.T) {
	c := newTeams(t, Options{}, "")
	pathless := func(round int) string {
		return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web, namespace: rival, annotations: {%s}}, spec: {rules: [%s]}}",
			ourClass, strings.Join(numbered(fmt.Sprintf("{host: h%%d.r%d.test}", round), 50), ", "))
	}
	c.apply(teamIngress("rival", "", "rival.test"))
	held := len(c.stored.Holdings)
	c.apply(pathless(1))
	c.apply(pathless(2))
	if len(c.stored.Holdings) != held {
		t.Errorf("it has %d Holdings, and had %d", len(c.stored.Holdings), held)
	}
	c.apply(pathless(2), teamIngress("shop", "", "h1.r2.test"))
	c.expect(exposure.HostConflict)
	c.apply(pathless(2), teamIngress("shop", "", "rival.test"))
	c.expect(exposure.HostConflict, "ingress/shop/web")

	// One that lacks only its backend is served, with 503.
	waiting := ingressWith("new", "web", ourClass, "new.test", "/")
	c.apply(waiting)
	c.apply(teamIngress("rival", "", "new.test"), waiting)
	c.expect(exposure.HostConflict, "ingress/rival/web")
}

func TestWhatIsKeptForRefusedObjectsIsBounded(t *testing.T) {
	stored := exposure.Stored{}
	for _, host := range numbered("h%d.test", 12_000) {
		stored.Holdings = append(stored.Holdings, exposure.Holding{Asset: exposure.Asset{Kind: "host", Name: host}, Object: "ingress/rival/web"})
	}
	assigner := exposure.Assigner{Stored: stored}
	fleet := assigner.Assign(exposure.Spec{Objects: []exposure.Object{{Origin: exposure.Origin{Object: "ingress/rival/web"}}}})
	if len(fleet.Holdings) != 10_000 {
		t.Errorf("%d Holdings are kept", len(fleet.Holdings))
	}
}

func TestAGuestGoesWithItsLeave(t *testing.T) {
	for _, hosts := range [][2]string{{"*.shop.test", "login.shop.test"}, {"login.shop.test", "*.shop.test"}} {
		c := newTeams(t, Options{}, "")
		sharing, guest := teamIngress("shop", "tsappliance.io/share-with: rival", hosts[0]), teamIngress("rival", "", hosts[1])
		c.apply(sharing)
		c.apply(guest, sharing)
		c.apply(guest, sharing)
		c.expect(exposure.HostConflict)
		c.apply(guest, teamIngress("shop", "", hosts[0]))
		c.expect(exposure.HostConflict, "ingress/rival/web")
	}
}

func TestATypoDoesNotLetGo(t *testing.T) {
	const host, member = "shop.test", "tailscale.com/proxy-group: edge, tailscale.com/hostname: shop"
	ingress, route := teamIngress("shop", "", host), teamRoute("shop", "", host)
	for name, c := range map[string]struct {
		opts              Options
		good, typo, rival string
	}{
		"in the group": {
			Options{ProxyGroup: "edge"}, teamIngress("shop", member, ""),
			teamIngress("shop", strings.Replace(member, "edge", "edgee", 1), ""), teamIngress("rival", member, ""),
		},
		"in the class":     {Options{}, ingress, strings.Replace(ingress, "tailscale", "tailscal", 1), teamIngress("rival", "", host)},
		"in the section":   {Options{}, route, strings.Replace(route, "name: front", "name: front, sectionName: b", 1), teamRoute("rival", "", host)},
		"in the parent":    {Options{}, route, strings.Replace(route, "name: front", "name: frnt", 1), teamRoute("rival", "", host)},
		"in a host":        {Options{}, route, teamRoute("shop", "", "shop_test!"), teamRoute("rival", "", host)},
		"a route too wide": {Options{}, route, routeWith("shop", "web", "", numbered("h%d.test", 220), numbered("value: /%d", 220)), teamRoute("rival", "", host)},
	} {
		t.Run(name, func(t *testing.T) {
			var gateways []string
			if strings.Contains(c.good, "HTTPRoute") {
				gateways = []string{openGateway}
			}
			cluster := newTeams(t, c.opts, "")
			isRefused := func(texts ...string) bool {
				cluster.apply(append(texts, gateways...)...)
				return slices.ContainsFunc(cluster.problems, func(p exposure.Problem) bool { return p.Namespace() == "rival" && !p.Warning })
			}
			isRefused(c.good)
			got := []bool{isRefused(c.rival, c.typo), isRefused(c.rival, c.good), isRefused(c.rival)}
			if want := []bool{true, true, false}; !slices.Equal(got, want) {
				t.Errorf("with the typo, mended and deleted, the rival is refused: %v, want %v", got, want)
			}
		})
	}
}

func TestATypoInAGatewayLeavesItsRoutesTheirHosts(t *testing.T) {
	c := newTeams(t, Options{}, "")
	shop, rival := teamRoute("shop", "", "shop.test"), teamRoute("rival", "", "shop.test")
	c.apply(openGateway, shop)
	c.apply(strings.Replace(openGateway, "HTTP", "HTP", 1), rival, shop)
	c.apply(openGateway, rival, shop)
	c.expect(exposure.HostConflict, "httproute/rival/web")
}

func TestARouteHoldsItsListenersExactHost(t *testing.T) {
	gateway := strings.Replace(openGateway, "port: 80", "port: 80, hostname: shop.test", 1)
	const redirect = `{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {namespace: infra, name: old},
  spec: {parentRefs: [{name: front}], rules: [{matches: [{path: {value: /old}}], filters: [{type: RequestRedirect, requestRedirect: {scheme: https}}]}]}}`
	for _, placement := range []exposure.Placement{{}, nodeEach} {
		c := newTeams(t, Options{Placement: placement}, "")
		c.apply(gateway, redirect, teamRoute("shop", ""))
		c.apply(gateway, redirect, teamRoute("rival", ""), teamRoute("shop", ""))
		c.expect(exposure.HostConflict, "httproute/rival/web")
	}
}

func TestARoutesWildcardIsHeldAtEveryDepth(t *testing.T) {
	for _, hosts := range [][2]string{{`"*.shop.test"`, "a.b.shop.test"}, {`"*.shop.test"`, `"*.b.shop.test"`}, {"a.b.shop.test", `"*.shop.test"`}} {
		c := newTeams(t, Options{}, "")
		c.apply(openGateway, teamRoute("shop", "", hosts[0]), teamRoute("rival", "", hosts[1]))
		c.expect(exposure.HostConflict, "httproute/rival/web")
	}
}

func TestATypoInANameRenamesNoNode(t *testing.T) {
	service := func(namespace, annotations string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: db, namespace: %s, annotations: {tailscale.com/hostname: %s}},
  spec: {loadBalancerClass: tailscale, clusterIP: 10.0.0.2, ports: [{port: 5432}]}}`, namespace, annotations)
	}
	for _, settings := range []string{"", `[{namespaces: ["*"], names: [orders]}]`} {
		c := newTeams(t, Options{Placement: nodeEach}, settings)
		c.apply(service("shop", "orders"))
		c.apply(service("rival", "orders"), service("shop", "orders_db!"))
		c.expect(exposure.IdentityConflict, "service/rival/db")
		if n := c.fleet.Nodes[0]; n.Refused || n.Hostname != "orders" || n.Object() != "service/shop/db" {
			t.Errorf("with the settings %q, the first node is %s of %s", settings, n.Hostname, n.Object())
		}
		c.apply(service("rival", "orders"), service("shop", "orders, tailscale.com/expose-via-vip: typo"))
		c.expect(exposure.IdentityConflict, "service/rival/db")
	}
	c := newTeams(t, Options{Placement: nodeEach}, `[{namespaces: ["*"], names: [other]}]`)
	c.stored.Nodes["service/shop/db"] = exposure.StoredNode{Name: "orders", FQDN: "orders.tail.ts.net"}
	c.apply(service("shop", "orders_db!"))
	for n := range c.fleet.Running {
		t.Errorf("a typo has got the node %q past the setting names", n.Hostname)
	}
}

func TestAServiceDoesNotCaptureAnOutsideHost(t *testing.T) {
	const (
		outside = `{apiVersion: v1, kind: Service, metadata: {name: db, namespace: shop},
  spec: {loadBalancerClass: tailscale, type: ExternalName, externalName: db.example.dev, ports: [{port: 5432}]}}`
		lookalike = "{apiVersion: v1, kind: Service, metadata: {name: example, namespace: dev}, spec: {clusterIP: %s, ports: [{port: 80}]}}"
		pod       = `{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: [{hostname: db, addresses: [10.244.0.1]}],
  metadata: {namespace: dev, name: a, labels: {kubernetes.io/service-name: example}}}`
	)
	c := newTeams(t, Options{}, "")
	for _, clusterIP := range []string{"10.0.0.9", "None"} {
		c.apply(outside, fmt.Sprintf(lookalike, clusterIP))
		c.expect(exposure.BackendForbidden)
	}
	c.apply(outside, fmt.Sprintf(lookalike, "None"), pod) // now the cluster's DNS answers the name
	c.expect(exposure.BackendForbidden, "service/shop/db")
}

func TestOneNamespaceDoesNotTakeEveryEgressPort(t *testing.T) {
	egress := func(namespace, name string, ports int) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s, namespace: %s, annotations: {tailscale.com/tailnet-fqdn: db}},
  spec: {type: ExternalName, externalName: placeholder, ports: [%s]}}`, name, namespace, strings.Join(numbered("{port: 1%d}", ports), ", "))
	}
	c := newTeams(t, egressCluster, "")
	c.apply(egress("rival", "all", 1000), egress("rival", "some", 400), egress("rival", "more", 400), egress("shop", "db", 1))
	c.expect(exposure.EgressNotWritten, "service/rival/all", "service/rival/more")
}

func TestTagsThatWouldFillTheListOfNodesAreRefused(t *testing.T) {
	c := newTeams(t, Options{Placement: nodeEach}, "")
	c.apply(teamIngress("rival", "tailscale.com/tags: tag:"+strings.Repeat("a", 200_000), "rival.test"))
	c.expect(exposure.InvalidIngress, "ingress/rival/web")
	if len(c.stored.Nodes) > 0 {
		t.Error("they are stored")
	}
}

func TestFilesWithSettingsStandForACluster(t *testing.T) {
	settings, err := tenancy.Parse([]byte("[]"))
	must(t, err)
	for object, texts := range map[string][]string{
		"ingress/rival/web":   {teamIngress("shop", "", "shop.test"), teamIngress("rival", "", "shop.test")},
		"httproute/rival/web": {openGateway, teamRoute("shop", "", "shop.test"), teamRoute("rival", "", "shop.test")},
	} {
		opts := Options{Classes: DefaultClasses(), Settings: settings}
		spec, _ := Translate(decodeAll(t, texts...), opts)
		if got := refusedFor(opts.Assign(spec).HomeSpec(), exposure.HostConflict); !slices.Equal(got, []string{object}) {
			t.Errorf("%v have a HostConflict, want %s", got, object)
		}
	}
}

func TestAHostIsHeldAcrossNodesAndServices(t *testing.T) {
	const host = "shop.example.com"
	ownGateway := strings.Replace(openGateway, "namespace: infra", "namespace: rival", 1)
	ownRoute := strings.Replace(teamRoute("rival", "", host), "namespace: infra", "namespace: rival", 1)
	for _, opts := range []Options{{Placement: nodeEach}, {ProxyGroup: "edge", ServicePerObject: true}} {
		c := newTeams(t, opts, "")
		shop, rival := teamIngress("shop", "", host), teamIngress("rival", "", host)
		c.apply(shop)
		c.apply(rival, shop)
		c.expect(exposure.HostConflict, "ingress/rival/web")
		for n := range c.fleet.Running {
			if n.HasListener(func(l exposure.Listener) bool { return len(l.Rules) > 0 && l.Rules[0].Origin.Namespace() == "rival" }) {
				t.Errorf("the rival has rules on the node %q", n.Hostname)
			}
		}
		c.apply(ownGateway, ownRoute, shop)
		c.expect(exposure.HostConflict, "httproute/rival/web")
		c.apply(rival, teamIngress("shop", "tsappliance.io/share-with: rival", host))
		c.expect(exposure.HostConflict)
	}
}

// bulky returns three Ingresses that count as about 12,000 rules together.
func bulky(namespace string) (texts []string) {
	for _, name := range numbered("big%d", 3) {
		texts = append(texts, ingressWith(namespace, name, ourClass, name+"."+namespace+".test", numbered("/p%d", 2000)...))
	}
	return texts
}

func TestForbiddenObjectsTakeNoRulesFromOthers(t *testing.T) {
	for _, setting := range []string{"maxApps: 0", "hosts: []"} {
		c := newTeams(t, Options{MaxRules: 19_000}, "[{namespaces: [rival], "+setting+"}]")
		c.apply(slices.Concat(bulky("rival"), bulky("shop"))...)
		if i := slices.IndexFunc(c.problems, func(p exposure.Problem) bool { return p.Namespace() == "shop" }); i >= 0 {
			t.Errorf("with %s: %v", setting, c.problems[i])
		}
	}
}

func TestRulesThatAreServedStay(t *testing.T) {
	c := newTeams(t, Options{MaxRules: 19_000}, "")
	c.apply(bulky("shop")...)
	c.apply(slices.Concat(bulky("rival"), bulky("shop"))...)
	c.expect(exposure.RuleLimit, "ingress/rival/big1", "ingress/rival/big2")

	c = newTeams(t, Options{MaxRules: 12_010}, "")
	c.apply(bulky("shop")...)
	c.apply(slices.Concat(bulky("rival"), bulky("shop"))...)
	c.expect(exposure.RuleLimit, "ingress/rival/big0", "ingress/rival/big1", "ingress/rival/big2")
	c.apply(append(bulky("shop"), ingressWith("rival", "small", ourClass, "rival.test", numbered("/p%d", 20)...))...)
	c.expect(exposure.RuleLimit, "ingress/shop/big2")
}

func TestNoRulesAreStoredUntilTheHeldOnesAreKnown(t *testing.T) {
	c := newTeams(t, Options{MaxRules: 19_000}, "")
	c.apply(bulky("shop")...)
	held := c.stored.Rules()
	objects, err := Decode("", []byte(strings.Join(slices.Concat(bulky("rival"), bulky("shop")), "\n---\n")))
	must(t, err)
	c.opts.HeldRules = nil
	spec, result := Translate(objects, c.opts)
	assigner := exposure.Assigner{Stored: c.stored}
	assigner.Assign(spec)
	if got := assigner.Stored.Rules(); !maps.Equal(got, held) || !result.DependsOnOtherRules(held) {
		t.Errorf("%v are stored in place of %v, or no other translation is asked for", got, held)
	}
}

func TestANameThatWasNeverReadDrawsNoOtherObject(t *testing.T) {
	c := newTeams(t, Options{Placement: nodeEach}, "")
	for range 2 {
		c.apply(ingressWith("shop", "first", ourClass, "shop.test", "/a"), teamIngress("shop", "tailscale.com/hostname: shop_db!", "shop.test"))
		if len(c.fleet.Nodes) != 2 {
			t.Errorf("there are %d nodes", len(c.fleet.Nodes))
		}
	}
}
