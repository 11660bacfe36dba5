package manifest

import (
	"fmt"
	"net/netip"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"tailscale.com/util/racebuild"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

const (
	openGateway = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {namespace: infra, name: front},
  spec: {gatewayClassName: tailscale, listeners: [{name: a, port: 80, protocol: HTTP, allowedRoutes: {namespaces: {from: All}}}]}}`
	onlyAlice = "tsappliance.io/allow: alice@example.com"
)

func numbered(format string, count int) (texts []string) {
	for i := range count {
		texts = append(texts, fmt.Sprintf(format, i))
	}
	return texts
}

func routeWith(namespace, name, annotations string, hosts, paths []string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {namespace: %s, name: %s, annotations: {%s}},
  spec: {parentRefs: [{namespace: infra, name: front}], hostnames: [%s], rules: [{backendRefs: [{name: %[1]s, port: 80}], matches: [{path: {%[5]s}}]}]}}`,
		namespace, name, annotations, strings.Join(hosts, ", "), strings.Join(paths, "}}, {path: {"))
}

func ingressWith(namespace, name, annotations, host string, paths ...string) string {
	backend := fmt.Sprintf(", backend: {service: {name: %s, port: {number: 80}}}}", namespace)
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {namespace: %s, name: %s, annotations: {%s}},
  spec: {rules: [{host: "%s", http: {paths: [{path: %s]}}]}}`, namespace, name, annotations, host, strings.Join(paths, backend+", {path: ")+backend)
}

func decodeAll(t *testing.T, texts ...string) []*Object {
	t.Helper()
	objects, err := Decode("test", []byte(strings.Join(texts, "\n---\n")))
	must(t, err)
	return objects
}

func refusedFor(spec exposure.Spec, reason exposure.Reason) (objects []string) {
	for _, p := range spec.AllProblems() {
		if p.Reason == reason {
			objects = append(objects, p.Object)
		}
	}
	return objects
}

func TestLargeObjectsAreRefusedBeforeTheyAreExpanded(t *testing.T) {
	host := []string{"a.example"}
	for name, text := range map[string]string{
		"hosts times paths": routeWith("a", "r", onlyAlice, numbered("h%d.example", 220), numbered("value: /p%d", 220)),
		"repetitions":       routeWith("a", "r", "", host, numbered(`type: RegularExpression, value: "/%d`+strings.Repeat("a{1000}", 100)+`"`, 5)),
		"classes":           routeWith("a", "r", "", host, numbered(`type: RegularExpression, value: '/%d`+strings.Repeat(`\pL`, 300)+`'`, 5)),
		"a default backend": `{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: a},
  spec: {defaultBackend: {}, rules: [` + strings.Join(numbered("{host: h%d.example}", 4000), ", ") + "]}}",
		"Secrets": `{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: a},
  spec: {tls: [` + strings.Join(numbered("{secretName: s%d}", 1500), ", ") + "]}}",
		"ports on VIPs": `{apiVersion: v1, kind: Service, metadata: {name: a, annotations: {tailscale.com/expose: "true", tailscale.com/expose-via-vip: "` +
			strings.Join(numbered("100.64.200.%d", 16), ",") + `"}}, spec: {ports: [` + strings.Join(numbered("{port: 1%d}", 1000), ", ") + "]}}",
	} {
		objects := decodeAll(t, openGateway, text)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		spec, result := Translate(objects, Options{Classes: DefaultClasses()})
		runtime.ReadMemStats(&after)
		if got := refusedFor(spec, exposure.RuleLimit); !slices.Equal(got, []string{objects[1].String()}) || len(result.Refs) > 1 {
			t.Errorf("%s: %v are refused, and %d objects are named", name, got, len(result.Refs))
		}
		if allocated := (after.TotalAlloc - before.TotalAlloc) >> 20; allocated > 4 && !racebuild.On {
			t.Errorf("%s: allocated %d MiB", name, allocated)
		}
	}
}

func TestTheLargestNamespaceGivesWay(t *testing.T) {
	texts := []string{openGateway}
	add := func(namespace string, routes int) {
		for _, name := range numbered("r%d", routes) {
			texts = append(texts, routeWith(namespace, name, "", []string{name + "." + namespace + ".example"}, numbered("value: /p%d", 10)))
		}
	}
	add("oldest", 8)
	add("middle", 4)
	add("youngest", 1)
	spec, _ := Translate(decodeAll(t, texts...), Options{Classes: DefaultClasses(), MaxRules: 111})
	if got, want := refusedFor(spec, exposure.RuleLimit), []string{"httproute/oldest/r6", "httproute/oldest/r7"}; !slices.Equal(got, want) {
		t.Errorf("%v are refused, want %v", got, want)
	}
}

func TestRulesFollowTheMemoryLimit(t *testing.T) {
	for memory, want := range map[int64]int{0: 50_000, 64 << 20: 10_000, 256 << 20: 19_173, 4 << 30: 50_000} {
		if got := RulesWithin(memory); got != want {
			t.Errorf("%d bytes hold %d rules, want %d", memory, got, want)
		}
	}
}

func TestPatternsCountMoreOnACrowdedHost(t *testing.T) {
	for hosts, wantsRefusal := range map[int]bool{40: false, 1: true} {
		texts := []string{openGateway}
		for i, name := range numbered("r%d", 40) {
			host := fmt.Sprintf("h%d.example", i%hosts)
			texts = append(texts, routeWith("a", name, "", []string{host}, numbered("type: RegularExpression, value: /"+name+"/%d", 100)))
		}
		spec, _ := Translate(decodeAll(t, texts...), Options{Classes: DefaultClasses()})
		if got := refusedFor(spec, exposure.RuleLimit); len(got) > 0 != wantsRefusal {
			t.Errorf("on %d hosts, %d are refused", hosts, len(got))
		}
	}
}

// isClosed reports whether a request that an object's rule takes meets a guard that admits nobody.
func isClosed(t *testing.T, fleet exposure.Fleet, object, host, path string) bool {
	t.Helper()
	for node := range fleet.Running {
		plan := planFor(fleet.SpecOf(node), true)
		for _, l := range plan.Listeners {
			if i := slices.IndexFunc(l.Rules, func(r exposure.PlannedRule) bool { return r.Origin.Object == object }); i >= 0 {
				met := exposure.NewGuardIndex(&plan.PlannedSite, regexp.MustCompile).AppendMet(nil, exposure.NewRouted(&l.Rules[i].Rule), host, path)
				return slices.ContainsFunc(met, func(g *exposure.Guard) bool { return g.Policy == nil })
			}
		}
	}
	t.Fatalf("%s has no rule", object)
	return false
}

func TestARefusedObjectClosesOnlyItsOwnNamespacesPaths(t *testing.T) {
	settings, err := tenancy.Parse([]byte("[{namespaces: [blog], funnel: false, tags: []}]"))
	must(t, err)
	const own, others, public = "blog.example", "shop.example", onlyAlice + `, tailscale.com/funnel: "true"`
	both, admin, root := []string{own, others}, []string{"value: /admin"}, []string{"value: /"}
	ingresses := func(annotations string, paths ...string) []string {
		return []string{
			ingressWith("blog", "web", "", own, "/"), ingressWith("shop", "web", "", others, "/"),
			ingressWith("blog", "admin", annotations, own, paths...), ingressWith("blog", "theft", annotations, others, paths...),
		}
	}
	routes := func(annotations string, hosts, paths []string) []string {
		return []string{
			routeWith("blog", "web", "", []string{own}, root), routeWith("shop", "web", "", []string{others}, root),
			routeWith("blog", "admin", annotations, hosts, paths), openGateway,
		}
	}
	for name, c := range map[string]struct {
		texts  []string
		closes bool
	}{
		"an Ingress with a policy": {ingresses(public, "/admin"), true},
		"an Ingress with tags":     {ingresses("tailscale.com/tags: tag:prod", "/admin"), true},
		"an Ingress of many paths": {ingresses(public, numbered("/admin/%d", 100)...), true},
		"an Ingress too large":     {ingresses(onlyAlice, numbered("/admin/%d", 4000)...), true},
		"an Ingress that is open":  {ingresses(`tailscale.com/funnel: "true"`, "/admin"), false},
		"a route with a policy":    {routes(public, both, admin), true},
		"a route with no host":     {routes(public, nil, admin), true},
		"a route with a wildcard":  {routes(public, []string{`"*.example"`}, admin), true},
		"a route too large":        {routes(onlyAlice, append(numbered("h%d.example", 220), both...), numbered("value: /admin/%d", 220)), true},
		"an open route too large":  {routes("", append(numbered("h%d.example", 220), both...), numbered("value: /admin/%d", 220)), false},
	} {
		objects := decodeAll(t, c.texts...)
		for _, perObject := range []bool{false, true} {
			opts := Options{Classes: DefaultClasses(), Settings: settings, Placement: exposure.Placement{NodePerObject: perObject, MaxNodes: 10}}
			spec, _ := Translate(objects, opts)
			fleet, blog, shop := opts.Assign(spec), objects[0].String(), objects[1].String()
			got := []bool{isClosed(t, fleet, blog, own, "/admin/7"), isClosed(t, fleet, blog, own, "/post"), isClosed(t, fleet, shop, others, "/admin/7")}
			if want := []bool{c.closes, false, false}; !slices.Equal(got, want) {
				t.Errorf("%s, a node each %t: its path, another path and shop's are closed: %v, want %v", name, perObject, got, want)
			}
		}
	}
}

func TestObjectsCarryWhatTheirNamespaceMayDo(t *testing.T) {
	settings, err := tenancy.Parse([]byte("[{namespaces: [a, b], maxApps: 3}, {namespaces: [b], hosts: []}, {namespaces: [c], labels: {x: y}, hosts: []}]"))
	must(t, err)
	objects := decodeAll(t, ingressWith("a", "web", "", "a.example", "/"), ingressWith("b", "web", "", "b.example", "/"), ingressWith("c", "web", "", "c.example", "/"))
	spec, _ := Translate(objects, Options{Settings: settings})
	allowed, forbidden, unknown := spec.Objects[0], spec.Objects[1], spec.Objects[2]
	if allowed.MostApps != 3 || allowed.Forbidden || !forbidden.Forbidden || forbidden.Name != (exposure.Name{}) {
		t.Errorf("got %+v and %+v", allowed, forbidden)
	}
	if unknown.Serves() || unknown.Forbidden {
		t.Errorf("while its labels are not known, an object is to serve nothing and to keep what it holds; got %+v", unknown)
	}
}

func TestStreamsAreJudgedAgainWhenEndpointsChange(t *testing.T) {
	const slice = `{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{port: 80}], endpoints: [{addresses: [%s]}],
  metadata: {namespace: %s, name: a, labels: {kubernetes.io/service-name: web, endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}}}`
	const service = `{apiVersion: v1, kind: Service, metadata: {namespace: %s, name: %s}, spec: {%s, ports: [{port: %d}]}}`
	slicesOf := func(shops, blogs string) []*Object {
		return decodeAll(t, fmt.Sprintf(slice, shops, "shop"), fmt.Sprintf(slice, blogs, "blog"))
	}
	first := slicesOf("10.244.0.1", "192.168.0.7")
	services := decodeAll(t, fmt.Sprintf(service, "shop", "web", "clusterIP: 10.96.0.1, selector: {app: web}", 80),
		fmt.Sprintf(service, "blog", "web", "clusterIP: 10.96.0.2, loadBalancerClass: tailscale", 80),
		fmt.Sprintf(service, "blog", "named", "externalName: db.example, loadBalancerClass: tailscale", 81))
	refresh := func(shops, blogs *Object) (exposure.Spec, bool) {
		spec, result := Translate(slices.Concat(services, first), Options{Classes: DefaultClasses(), InCluster: true})
		pools, _, ok := result.Refresh(spec.Pools, []metav1.Object{shops.Value, blogs.Value})
		spec.Pools = pools
		return spec, ok
	}
	if _, ok := refresh(first[0], slicesOf("10.244.0.1", "10.244.0.1")[1]); ok {
		t.Error("a hand-written slice came to lead to shop's pod, and nothing was judged")
	}
	if _, ok := refresh(slicesOf("192.168.0.7", "192.168.0.7")[0], first[1]); ok {
		t.Error("shop's pod got the address of a hand-written slice, and nothing was judged")
	}
	spec, ok := refresh(slicesOf("10.244.0.2", "192.168.0.7")[0], first[1])
	if !ok {
		t.Fatal("a pod that no object names cost a translation")
	}
	named := kube.Ref{Kind: kube.KindService, Namespace: "blog", Name: "named"}.String()
	for answer, isBarred := range map[string]bool{"10.96.0.1": true, "10.244.0.2": true, "10.244.0.1": false, "10.96.0.2": false, "192.0.2.1": false} {
		facts := exposure.Facts{DNS: map[string]exposure.Answer{"db.example": {Addrs: []netip.Addr{netip.MustParseAddr(answer)}}}}
		plan := exposure.Compile(atHome(spec), facts)
		isReported := slices.Contains(refusedFor(exposure.Spec{Problems: plan.Problems}, exposure.BackendForbidden), named)
		if addrs := plan.Pools[exposure.PoolID("db.example:81 of "+named)].Addrs; isReported != isBarred || len(addrs) == 0 != isBarred {
			t.Errorf("DNS answers %s: reported %t, and %v are dialled", answer, isReported, addrs)
		}
	}
}
