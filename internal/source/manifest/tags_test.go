package manifest

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// secretAddr is the backend or the target of each object that asks for tags.
const secretAddr = "10.9.9.9"

const (
	asksForTags = `tailscale.com/tags: "tag:secret, tag:b, tag:secret"`
	toSecret    = "backendRefs: [{name: secret, port: 80}]"
)

func taggedIngress(name, annotations, host, path, service string) string {
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {%s}}, spec: {rules: [{host: %q,
http: {paths: [{path: %s, pathType: Prefix, backend: {service: {name: %s, port: {number: 80}}}}]}}]}}`, name, annotations, host, path, service)
}

func taggedGateway(annotations, listener string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge, annotations: {%s}},
spec: {gatewayClassName: tailscale, listeners: [{name: l, port: 8000, protocol: %s}]}}
---
`, annotations, listener)
}

func taggedRoute(kind, annotations string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: %s, metadata: {name: it, annotations: {%s}},
spec: {parentRefs: [{name: edge}], rules: [{%s}]}}`, kind, annotations, toSecret)
}

type taggedKind struct {
	name, object, yaml string
	// denies is set if it has HTTP paths, and sharesOnly if it gets neither a node nor a Service.
	denies, sharesOnly bool
}

var taggedKinds = []taggedKind{
	{"Ingress", "ingress/default/it", taggedIngress("it", asksForTags, "a.example.com", "/admin", "secret"), true, false},
	{"passthrough", "ingress/default/it", taggedIngress("it", asksForTags+`, nginx.ingress.kubernetes.io/ssl-passthrough: "true"`, "b.example.com", "/", "secret"), false, false},
	{"canary", "ingress/default/it", taggedIngress("main", "", "c.example.com", "/", "open") + "\n---\n" +
		taggedIngress("it", asksForTags+`, nginx.ingress.kubernetes.io/canary: "true"`, "c.example.com", "/", "secret"), false, false},
	{"Service", "service/default/it", `{apiVersion: v1, kind: Service, metadata: {name: it, annotations: {tailscale.com/expose: "true", ` + asksForTags + `}},
spec: {clusterIP: ` + secretAddr + `, ports: [{name: a, port: 7}, {name: b, port: 7, protocol: UDP}]}}`, false, false},
	{"egress", "service/default/it", `{apiVersion: v1, kind: Service, metadata: {name: it, annotations: {tailscale.com/tailnet-ip: ` + secretAddr + `, ` + asksForTags + `}},
spec: {ports: [{port: 7}]}}`, false, true},
	{"DNAT", "connector/default/it", `{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: it},
spec: {tags: ["tag:b", "tag:secret"], dnat: [` + secretAddr + `]}}`, false, true},
	{"router", "connector/default/it", `{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: it},
spec: {tags: ["tag:b", "tag:secret"], subnetRouter: {advertiseRoutes: [` + secretAddr + `/32]}}}`, false, true},
	{"HTTP Gateway", "gateway/default/edge", taggedGateway(asksForTags, "HTTP") + taggedRoute("HTTPRoute", ""), true, false},
	{"TCP Gateway", "gateway/default/edge", taggedGateway(asksForTags, "TCP") + taggedRoute("TCPRoute", ""), false, false},
	{"HTTPRoute", "httproute/default/it", taggedGateway("", "HTTP") + taggedRoute("HTTPRoute", asksForTags), true, false},
	{"GRPCRoute", "grpcroute/default/it", taggedGateway("", "HTTP") + taggedRoute("GRPCRoute", asksForTags), true, false},
	{"TCPRoute", "tcproute/default/it", taggedGateway("", "TCP") + taggedRoute("TCPRoute", asksForTags), false, false},
	{"UDPRoute", "udproute/default/it", taggedGateway("", "UDP") + taggedRoute("UDPRoute", asksForTags), false, false},
	{"TLSRoute", "tlsroute/default/it", taggedGateway("", "TLS, tls: {mode: Passthrough}") + taggedRoute("TLSRoute", asksForTags), false, false},
}

// translateBesideAnOpenIngress adds the backends too.
func translateBesideAnOpenIngress(t *testing.T, yaml string, opts Options) exposure.Fleet {
	t.Helper()
	objects, err := Decode("test", []byte(strings.Join([]string{
		yaml, taggedIngress("open", "", "a.example.com", "/", "open"),
		"{apiVersion: v1, kind: Service, metadata: {name: open}, spec: {clusterIP: 10.1.1.1, ports: [{port: 80}]}}",
		"{apiVersion: v1, kind: Service, metadata: {name: secret}, spec: {clusterIP: " + secretAddr + ", ports: [{name: a, port: 80}, {name: b, port: 80, protocol: UDP}]}}",
	}, "\n---\n")))
	must(t, err)
	opts.Classes, opts.MaxNodes = DefaultClasses(), 10
	spec, _ := Translate(objects, opts)
	return opts.Assign(spec)
}

// plansUnder compiles each node on a tailnet that gives these tags to the nodes, and those to the Services.
func plansUnder(fleet exposure.Fleet, nodeTags, serviceTags []string) (plans []*exposure.Plan) {
	facts := exposure.Facts{
		Grants: exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: "node.tail.ts.net", Tags: nodeTags},
		Shared: exposure.Shared{Owned: map[exposure.ServiceName]bool{}, Tags: map[exposure.ServiceName][]string{}},
	}
	for _, s := range fleet.Shared.Services {
		facts.Shared.Owned[s.Name], facts.Shared.Tags[s.Name] = true, serviceTags
	}
	for n := range fleet.Running {
		plans = append(plans, exposure.Compile(fleet.SpecOf(n), facts))
	}
	return plans
}

// seenOf is what some Plans do about one object.
type seenOf struct{ reached, refused, accepted, denied, othersServed bool }

func see(plans []*exposure.Plan, object string) (seen seenOf) {
	for _, plan := range plans {
		for _, pool := range plan.Pools {
			seen.reached = seen.reached || strings.Contains(fmt.Sprint(pool.Endpoints), secretAddr)
		}
		for _, e := range plan.Exposures() {
			seen.reached = seen.reached || strings.Contains(e.String(), secretAddr)
		}
		for _, site := range plan.Sites() {
			for _, l := range site.Listeners {
				seen.denied = seen.denied || slices.ContainsFunc(l.Rules, func(r exposure.PlannedRule) bool { return r.Denies() })
			}
		}
		seen.refused = seen.refused || slices.ContainsFunc(plan.Problems, func(p exposure.Problem) bool {
			return p.Object == object && p.Reason == exposure.TagsDiffer && !p.Warning && p.Cure != ""
		})
		seen.accepted = seen.accepted || plan.Outcomes[object].Accepted
		seen.othersServed = seen.othersServed || plan.Outcomes["ingress/default/open"].Accepted
	}
	return seen
}

func TestEveryKindIsServedOnlyUnderItsTags(t *testing.T) {
	asked := []string{"tag:secret", "tag:b"}
	for place, opts := range map[string]Options{
		"a shared node":   {},
		"--tags":          {Placement: exposure.Placement{Tags: []string{"tag:web"}}},
		"a plain VIP":     {Placement: exposure.Placement{VIPs: []exposure.VIP{{Addr: netip.MustParseAddr("100.64.200.1")}}}},
		"its own node":    {Placement: exposure.Placement{NodePerObject: true}},
		"its own Service": {ProxyGroup: "edge", ServicePerObject: true},
	} {
		for _, kind := range taggedKinds {
			t.Run(kind.name+" on "+place, func(t *testing.T) {
				// The tags that do not count are always the opposite of those that do.
				under := func(spec exposure.Fleet, counting, other []string) seenOf {
					if opts.ProxyGroup != "" && !kind.sharesOnly {
						counting, other = other, counting
					}
					return see(plansUnder(spec, counting, other), kind.object)
				}
				ignoring := opts
				ignoring.IgnoreTags = true
				spec, ignored := translateBesideAnOpenIngress(t, kind.yaml, opts), translateBesideAnOpenIngress(t, kind.yaml, ignoring)
				for _, given := range [][]string{nil, {"tag:web"}, {"tag:secret"}, {"tag:b", "tag:secret", "tag:web"}} {
					got := under(spec, given, asked)
					if got.reached || got.accepted || !got.refused || !got.othersServed {
						t.Errorf("under %v: %+v", given, got)
					}
					if place == "a shared node" && kind.denies && !got.denied {
						t.Errorf("under %v its paths are not denied", given)
					}
					if got := under(ignored, given, nil); !got.reached || got.refused {
						t.Errorf("under %v with its tags ignored: %+v", given, got)
					}
				}
				if got := under(spec, asked, nil); !got.reached || got.refused || got.denied || !got.othersServed {
					t.Errorf("under its own tags: %+v", got)
				}
				if !reflect.DeepEqual(spec, translateBesideAnOpenIngress(t, kind.yaml, opts)) {
					t.Error("compiling has changed the Spec")
				}
			})
		}
	}
}

func TestUnreadableTagsRefuseEveryKind(t *testing.T) {
	for _, kind := range taggedKinds {
		spec := translateBesideAnOpenIngress(t, strings.ReplaceAll(kind.yaml, "tag:b", "b"), Options{})
		if got := see(plansUnder(spec, []string{"tag:secret"}, nil), kind.object); got.reached {
			t.Errorf("%s: %+v", kind.name, got)
		}
	}
}

func TestAnOlderObjectsTagsDoNotRefuseOneThatHasTheNodes(t *testing.T) {
	older := taggedIngress("older", "tailscale.com/tags: tag:web", "d.example.com", "/", "open")
	spec := translateBesideAnOpenIngress(t, older+"\n---\n"+taggedKinds[0].yaml, Options{})
	plan := plansUnder(spec, []string{"tag:b", "tag:secret"}, nil)[0]
	if !plan.Outcomes["ingress/default/it"].Accepted || plan.Outcomes["ingress/default/older"].Accepted {
		t.Errorf("the Plan is\n%s", plan)
	}
}

func TestAServiceWhoseTagsAreUnknownServesNoObjectThatAsks(t *testing.T) {
	spec := translateBesideAnOpenIngress(t, taggedKinds[0].yaml, Options{ProxyGroup: "edge", ServicePerObject: true})
	grants := exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, Tags: []string{"tag:b", "tag:secret"}}
	owned := map[exposure.ServiceName]bool{"svc:default-it-ingress": true}
	for name, c := range map[string]struct {
		shared exposure.Shared
		served bool
	}{
		"without the API":              {exposure.Shared{}, false},
		"before the API has shown any": {exposure.Shared{Owned: owned, Tags: map[exposure.ServiceName][]string{}}, false},
		"led by an earlier release":    {exposure.Shared{Owned: owned}, true},
	} {
		plan := exposure.Compile(spec.HomeSpec(), exposure.Facts{Grants: grants, Shared: c.shared})
		if got := see([]*exposure.Plan{plan}, "ingress/default/it"); got.reached != c.served || got.refused == c.served {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestCallersInTheClusterWaitForTheTags(t *testing.T) {
	yaml := taggedIngress("it", asksForTags+", "+annotationInCluster+`: "true"`, "a.example.com", "/admin", "secret")
	spec := translateBesideAnOpenIngress(t, yaml, Options{})
	before, after := exposure.Compile(spec.HomeSpec(), exposure.Facts{}), plansUnder(spec, []string{"tag:b", "tag:secret"}, nil)[0]
	if before.Listener(httpPort).InCluster || !after.Listener(httpPort).InCluster {
		t.Error("callers in the cluster must be served once the node has its tags, and not before")
	}
}

func TestARefusedRoutesFlowsEnd(t *testing.T) {
	spec := translateBesideAnOpenIngress(t, taggedGateway("", "TCP")+taggedRoute("TCPRoute", asksForTags), Options{})
	flow := exposure.Flow{Dst: netip.MustParseAddrPort("100.64.0.1:8000")}
	served := plansUnder(spec, []string{"tag:b", "tag:secret"}, nil)[0]
	admission := served.Lookup(exposure.TCP, flow).Admission()
	if !served.Keeps(flow, admission) || plansUnder(spec, nil, nil)[0].Keeps(flow, admission) {
		t.Error("a flow must last for as long as the node has the route's tags, and no longer")
	}
}

func TestNewTagsCountOnlyWithTheirAccessRules(t *testing.T) {
	spec := translateBesideAnOpenIngress(t, taggedKinds[0].yaml, Options{})
	grants := exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, Tags: []string{"tag:b", "tag:secret"}, AwaitsRules: true}
	if got := see([]*exposure.Plan{exposure.Compile(spec.HomeSpec(), exposure.Facts{Grants: grants})}, "ingress/default/it"); got.reached || !got.othersServed {
		t.Errorf("%+v", got)
	}
}
