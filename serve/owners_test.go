package serve

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// tenants is a cluster with two namespaces, and an appliance that stores what a real one does.
type tenants struct {
	*rig
	opts manifest.Options
	// objects are oldest first. An edit keeps an object's place.
	objects  []tenantObject
	assigner exposure.Assigner
	// gainers are the namespaces that came to hold something in the last run.
	gainers map[string]bool
	// homeName is the one that an object has given the home node in the last run.
	homeName string
	// hasLeave is set while one of the two namespaces has the other's leave.
	hasLeave bool
}

type tenantObject struct{ namespace, name, text string }

// probe is a flow to a node, by its ID, or to a VIP.
type probe struct {
	node       string
	at         exposure.VIP
	port       uint16
	host, path string
}

// served is all that decides what a client gets.
type served struct{ object, hostname, guards string }

var tenantHosts = []string{"", "shop", "shop.tail.ts.net", "wiki", "a.example.com", "b.example.com", "*.example.com", "x.a.example.com", "*.a.example.com"}

const shareWith = exposure.ShareAnnotation + ": "

func drawTenantObject(t *rapid.T, namespace, name string) string {
	one := func(label string, choices ...string) string { return rapid.SampledFrom(choices).Draw(t, label) }
	annotations := []string{
		one("name", "", "", "", "tailscale.com/hostname: shop", "tailscale.com/hostname: wiki", "tailscale.com/hostname: red-one",
			"tailscale.com/hostname: tsappliance", "tailscale.com/hostname: shop_db!"),
		one("address", "", "", "", "tailscale.com/expose-via-vip: 10.99.0.1", "tailscale.com/proxy-group: edge", "tailscale.com/proxy-group: edgee"),
		one("fault", "", "", "", "", "tailscale.com/tags: 'tag:other'", "tsappliance.io/alow: ann"),
	}
	leave := one("leave", "", "", "", "", "", "", "", "", shareWith+"green", shareWith+"'red, blue'")
	class := one("class", "tailscale", "tailscale", "tailscale", "tailscale", "tailscale", "tailscale", "tailscale", "tailscal")
	annotations = append(annotations, leave)
	metadata := func(more ...string) string {
		all := slices.DeleteFunc(append(annotations, more...), func(text string) bool { return text == "" })
		return fmt.Sprintf("metadata: {name: %s, namespace: %s, annotations: {%s}}", name, namespace, strings.Join(all, ", "))
	}
	host, path := one("host", tenantHosts...), one("path", "/", "/login", "/.*")
	switch name {
	case "one":
		return fmt.Sprintf("{apiVersion: v1, kind: Service, %s, spec: {loadBalancerClass: %s, type: ExternalName, externalName: 10.0.0.1, ports: [%s]}}",
			metadata(), class, one("ports", "{port: 80}", "{port: 443}", "{port: 5432}", ""))
	case "route":
		return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: route, namespace: %s, annotations: {%s}},
spec: {parentRefs: [{name: common, namespace: infra, sectionName: %s}], hostnames: [%q],
rules: [{matches: [{path: {value: %s}}], backendRefs: [{name: app, port: 80}]}]}}`,
			namespace, one("policy", leave, "tsappliance.io/allow: ann", "tsappliance.io/alow: ann"), one("section", "web", "web", "web", "wbe"),
			one("route's host", tenantHosts[4:]...), one("route's path", "/", "/login"))
	case "two":
		annotations[1] = ""
		return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, %s,
spec: {gatewayClassName: %s, addresses: [%s], listeners: [{name: web, protocol: HTTP, port: %s}]}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: two, namespace: %s, annotations: {%s}},
spec: {parentRefs: [{name: two}], rules: [{backendRefs: [{name: app, port: 80}]}]}}`,
			metadata(), class, one("addresses", "", "{value: 10.99.0.1}", "{value: 10.98.0.1}"), one("port", "80", "8080"),
			namespace, one("policy", "", "tsappliance.io/allow: ann"))
	}
	const nginx = "nginx.ingress.kubernetes.io/"
	tls := one("tls", "", "", fmt.Sprintf("tls: [{hosts: [%q]}], ", one("TLS host", tenantHosts[1:]...)))
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, %s, spec: {ingressClassName: %s, %s
rules: [{host: %q, http: {paths: [{path: %q, pathType: Prefix, backend: {service: {name: app, port: {number: 80}}}}]}}]}}`,
		metadata(one("policy", "", "", "tsappliance.io/allow: ann"),
			one("mode", "", "", nginx+"use-regex: 'true'", nginx+"ssl-passthrough: 'true'", nginx+"canary: 'true'", "tailscale.com/http-redirect: 'true'")),
		class, tls, host, path)
}

func (c *tenants) edit(t *rapid.T, namespace string) {
	name := rapid.SampledFrom([]string{"one", "two", "three", "four", "five", "route"}).Draw(t, "object")
	i := slices.IndexFunc(c.objects, func(o tenantObject) bool { return o.namespace == namespace && o.name == name })
	switch {
	case i < 0:
		c.objects = append(c.objects, tenantObject{namespace, name, drawTenantObject(t, namespace, name)})
	case rapid.IntRange(0, 3).Draw(t, "deletes") == 0:
		c.objects = slices.Delete(c.objects, i, i+1)
	default:
		c.objects[i].text = drawTenantObject(t, namespace, name)
	}
}

// noteLeave lets it outlast the annotation while there is a guest, since a holder with a typo goes on admitting those that it did.
func (c *tenants) noteLeave() {
	hasGuest, owners := false, map[exposure.Asset]string{}
	for _, h := range c.assigner.Stored.Holdings {
		namespace := exposure.Origin{Object: h.Object}.Namespace()
		hasGuest = hasGuest || h.IsGuest || h.Kind != "web-port" && owners[h.Asset] != "" && owners[h.Asset] != namespace
		owners[h.Asset] = namespace
	}
	gives := func(o tenantObject) bool { return strings.Contains(o.text, "red, blue") }
	c.hasLeave = c.hasLeave && hasGuest || slices.ContainsFunc(c.objects, gives)
}

// restart keeps only what goes through the stored formats.
func (c *tenants) restart(t *rapid.T) {
	encoded, _ := c.assigner.Stored.Encode()
	holders, err := exposure.DecodeHolders(encoded)
	if err != nil {
		t.Fatal(err)
	}
	c.assigner = exposure.Assigner{Placement: c.opts.Placement, Stored: exposure.Stored{Holders: holders, Nodes: c.assigner.Stored.Nodes}}
}

// run returns what is served.
func (c *tenants) run(t *rapid.T) map[probe]served {
	docs := []string{`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: common, namespace: infra}, spec: {gatewayClassName: tailscale,
addresses: [{value: 10.97.0.1}], listeners: [{name: web, protocol: HTTP, port: 80, allowedRoutes: {namespaces: {from: All}}}]}}`}
	for _, namespace := range []string{"red", "blue"} {
		docs = append(docs, fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: app, namespace: %s}, spec: {clusterIP: 10.0.0.1, ports: [{port: 80}]}}", namespace))
	}
	for _, o := range c.objects {
		docs = append(docs, o.text)
	}
	decoded, err := manifest.Decode("", []byte(strings.Join(docs, "\n---\n")))
	if err != nil {
		t.Fatal(err)
	}
	spec, _ := manifest.Translate(decoded, c.opts)
	spec.Supplied = []exposure.Supplied{{Pair: exposure.KeyPair{Cert: "unused"}, Names: []string{"*.example.com", "*.a.example.com", "*.tail.ts.net"}}}
	held := c.assigner.Stored.Holdings
	fleet := c.assigner.Assign(spec)
	c.homeName = fleet.HomeSpec().Hostname
	c.gainers = map[string]bool{}
	for _, h := range fleet.Holdings {
		if !slices.Contains(held, h) {
			c.gainers[exposure.Origin{Object: h.Object}.Namespace()] = true
		}
	}
	answers := map[probe]served{}
	for n := range fleet.Running {
		plan := compileGranted(fleet.SpecOf(n), n.ID, c.opts.Hostname)
		c.probe(n.ID, plan, answers)
		if n.ID == exposure.Home {
			c.assigner.Stored.HomeNames = []string{plan.Hostname, plan.FQDN}
		} else {
			c.assigner.Stored.Nodes[n.ID] = n.Stored(c.assigner.Stored.Nodes[n.ID]).Joined(plan.FQDN, plan.GivenTags)
		}
	}
	return answers
}

// compileGranted is on a tailnet that grants all that is asked, and gives every node the usual tag.
func compileGranted(spec exposure.Spec, id, homeName string) *exposure.Plan {
	facts := exposure.Facts{Shared: exposure.Shared{Owned: map[exposure.ServiceName]bool{}}}
	if id == exposure.Home {
		facts.Hostname = homeName
	}
	offline := exposure.Compile(spec, facts)
	facts.Grants = exposure.Grants{
		Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: offline.Hostname + ".tail.ts.net", Tags: []string{exposure.DefaultTag},
		AllowedIPs: offline.Prefixes(), Services: map[exposure.ServiceName][]netip.Addr{},
	}
	for i, s := range spec.Services {
		facts.Shared.Owned[s.Name] = true
		facts.Grants.Services[s.Name] = []netip.Addr{netip.AddrFrom4([4]byte{100, 100, 0, byte(i)})}
	}
	return exposure.Compile(spec, facts)
}

func (c *tenants) probe(id string, plan *exposure.Plan, answers map[probe]served) {
	c.Apply(plan)
	for _, planned := range plan.Sites() {
		if len(planned.Addrs) == 0 {
			continue
		}
		for _, port := range []uint16{80, 443, 5432, 8080} {
			from := &caller{via: viaTailnet, dialled: netip.AddrPortFrom(planned.Addrs[0], port)}
			for _, host := range []string{planned.FQDN, "a.example.com", "b.example.com", "c.example.com", "x.a.example.com", "y.a.example.com"} {
				for _, path := range []string{"/", "/login"} {
					if answer := c.answer(planned, from, host, path); answer.object != "" {
						answer.hostname = planned.FQDN
						answers[probe{id, planned.VIP, port, host, path}] = answer
					}
				}
			}
		}
	}
}

func (c *tenants) answer(planned *exposure.PlannedSite, from *caller, host, path string) served {
	port := from.dialled.Port()
	if planned.Listener(port) == nil {
		for _, stream := range slices.Backward(planned.Streams) { // every port comes first
			if stream.Protocol == exposure.TCP && (stream.Port == port || stream.Port == 0) {
				return served{object: stream.Object}
			}
		}
		return served{}
	}
	from.serverName = host
	site := c.table.Load().siteOf(from)
	if site == nil {
		return served{}
	}
	l := site.listeners[port]
	if stream, _ := site.streamFor(l, host); stream != nil {
		return served{object: stream.Origin.Object}
	}
	route, checks, why := site.decide(&exchange{caller: from, tls: l.TLS, host: host, path: path})
	// A rule with no host has no right to a name that another object may come to name.
	if why != admitted || len(route.backends) == 0 || route.Host == "" && host != planned.FQDN && l.Hosts[0].Shared {
		return served{}
	}
	return served{object: route.Origin.Object, guards: fmt.Sprint(len(checks))}
}

func ofNamespace(answers map[probe]served, namespace string) map[probe]served {
	own := maps.Clone(answers)
	maps.DeleteFunc(own, func(_ probe, s served) bool { return exposure.Origin{Object: s.object}.Namespace() != namespace })
	return own
}

// rapid prints the seed of a run that fails, and takes it back with -rapid.seed.
func TestNoEditInOneNamespaceChangesWhatAnotherServes(t *testing.T) {
	// Its cases fill the CPUs, so no other test runs beside them.
	pool := netip.MustParsePrefix("10.98.0.0/30")
	for name, opts := range map[string]manifest.Options{
		"one node":            {Placement: exposure.Placement{Hostname: "shop"}},
		"a node with no name": {},
		"nodes, and no name":  {Placement: exposure.Placement{NodePerObject: true, MaxNodes: 4}, ProxyGroup: "edge"},
		"a pool":              {Placement: exposure.Placement{Hostname: "edge", VIPPool: pool}},
		"a proxy group":       {Placement: exposure.Placement{Hostname: "edge"}, ProxyGroup: "edge"},
		"a node for each":     {Placement: exposure.Placement{Hostname: "edge", NodePerObject: true, MaxNodes: 4}, ProxyGroup: "edge"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			opts.Classes, opts.InCluster, opts.Gateways.ClassesUnread = manifest.DefaultClasses(), true, true
			r, compared := newRig(t), 0
			rapid.Check(t, func(t *rapid.T) {
				c := &tenants{rig: r, opts: opts}
				c.assigner = exposure.Assigner{Placement: opts.Placement, Stored: exposure.Stored{Nodes: map[string]exposure.StoredNode{}}}
				before := c.run(t)
				for range rapid.IntRange(4, 20).Draw(t, "edits") {
					pair := rapid.Permutation([]string{"red", "blue"}).Draw(t, "the editor first")
					c.noteLeave()
					c.edit(t, pair[0])
					if rapid.Bool().Draw(t, "restarts") {
						c.restart(t)
					}
					name, holdings := c.homeName, c.assigner.Stored.Holdings
					after := c.run(t)
					if c.homeName != name && holdsHomeName(holdings, pair[0]) {
						// The namespace that holds the shared node's name may change it.
						maps.DeleteFunc(before, func(p probe, s served) bool { return p.node == exposure.Home && p.host == s.hostname })
					}
					if !c.hasLeave { // a guest may take any path, and its host may send it away
						compared += c.compare(t, ofNamespace(before, pair[1]), after, c.gainers[pair[1]])
					}
					before = after
				}
			})
			if compared < 500 {
				t.Errorf("only %d answers were compared", compared)
			}
		})
	}
}

// compare lets a namespace that has just got what it was waiting for change its own answers.
func (c *tenants) compare(t *rapid.T, before, after map[probe]served, hasGained bool) (compared int) {
	for p, was := range before {
		now := after[p]
		isOwn := now.object == "" || exposure.Origin{Object: now.object}.Namespace() == exposure.Origin{Object: was.object}.Namespace()
		if now != was && (!hasGained || !isOwn) {
			t.Fatalf("%+v was served as %+v, and is now as %+v, among\n%v", p, was, now, c.objects)
		}
		compared++
	}
	return compared
}

func holdsHomeName(holdings []exposure.Holding, namespace string) bool {
	return slices.ContainsFunc(holdings, func(h exposure.Holding) bool {
		return h.Kind == "home-name" && exposure.Origin{Object: h.Object}.Namespace() == namespace
	})
}
