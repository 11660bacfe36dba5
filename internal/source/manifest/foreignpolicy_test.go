package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func gatewayObject(kind, metadata, spec string) string {
	return fmt.Sprintf("{apiVersion: gateway.networking.k8s.io/v1, kind: %s, metadata: {%s}, spec: {%s}}\n---\n", kind, metadata, spec)
}

// routeTo has a backend of its own name.
func routeTo(kind, name, metadata, parent string) string {
	return gatewayObject(kind, "name: "+name+", "+metadata, fmt.Sprintf(
		"parentRefs: [{name: edge, namespace: default, %s}], rules: [{name: main, backendRefs: [{name: %s, port: 80}]}]", parent, name))
}

// everyRoute has one of each kind. "both" is on two listeners, and "far" in another namespace.
var everyRoute = gatewayObject("Gateway", "name: edge, labels: {tier: edge}", `gatewayClassName: tsappliance, listeners: [
  {name: web, port: 80, protocol: HTTP}, {name: alt, port: 81, protocol: HTTP}, {name: rpc, port: 82, protocol: HTTP},
  {name: more, port: 83, protocol: HTTP}, {name: far, port: 84, protocol: HTTP, allowedRoutes: {namespaces: {from: All}}},
  {name: tcp, port: 22, protocol: TCP}, {name: udp, port: 53, protocol: UDP},
  {name: pass, port: 8443, protocol: TLS, tls: {mode: Passthrough}},
  {name: tls, port: 9443, protocol: TLS, tls: {options: {tsappliance.io/certificate: tailnet}}}]`) +
	routeTo("HTTPRoute", "admin", "labels: {login: sso}", "sectionName: web") +
	routeTo("HTTPRoute", "both", "", "sectionName: alt}, {name: edge, sectionName: more") +
	routeTo("HTTPRoute", "far", "namespace: shop, labels: {login: sso}", "sectionName: far") +
	strings.Replace(routeTo("GRPCRoute", "rpc", "labels: {login: sso}", "sectionName: rpc"), "name: main", "matches: [{}]", 1) +
	routeTo("TCPRoute", "ssh", "", "sectionName: tcp") + routeTo("UDPRoute", "dns", "", "sectionName: udp") +
	routeTo("TLSRoute", "pass", "", "sectionName: pass") + routeTo("TLSRoute", "ends", "", "sectionName: tls")

const allRoutes = "admin:80 both:81 both:83 dns:53 ends:9443 far:84 pass:8443 rpc:82 ssh:22"

func translateText(t *testing.T, text string, opts Options) (exposure.Spec, []*Subject) {
	t.Helper()
	objects, err := Decode("all.yaml", []byte(text))
	must(t, err)
	opts.Classes = DefaultClasses()
	spec, result := translateHome(objects, opts)
	return spec, result.Subjects
}

// closedIn lists, as NAME:PORT, the objects whose rules deny or whose streams lead nowhere.
func closedIn(spec exposure.Spec) string {
	closed := map[string]bool{}
	for _, site := range spec.Sites {
		for _, l := range site.Listeners {
			note := func(origin exposure.Origin) {
				closed[fmt.Sprintf("%s:%d", origin.Object[strings.LastIndex(origin.Object, "/")+1:], l.Port)] = true
			}
			for _, r := range l.Rules {
				if r.Denies() {
					note(r.Origin)
				}
			}
			for _, s := range l.Streams {
				if s.Backends[0].Pool == "" {
					note(s.Origin)
				}
			}
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(closed)), " ")
}

func hasReason(spec exposure.Spec, reason exposure.Reason) bool {
	return slices.ContainsFunc(spec.Problems, func(p exposure.Problem) bool { return p.Reason == reason })
}

func foreign(version, kind, spec string) string {
	return fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: login}, spec: {%s}}\n---\n", version, kind, spec)
}

func securityPolicy(targets string) string {
	return foreign("gateway.envoyproxy.io/v1alpha1", "SecurityPolicy", "basicAuth: {users: {name: users}}, "+targets)
}

func TestForeignPoliciesRefuseWhatTheyRestrict(t *testing.T) {
	const (
		envoy   = "gateway.envoyproxy.io/v1alpha1"
		onAdmin = "targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: admin}]"
		onApp   = `targetRef: {group: "", kind: Service, name: admin}`
		onWeb   = "targetRefs: [{kind: Gateway, name: edge, sectionName: web}]"
	)
	inShop := strings.NewReplacer("{name: login}", "{name: login, namespace: shop}").Replace
	const shop = "{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: a}}}\n---\n"
	acrossTeam := func(team string) string {
		return securityPolicy("targetSelectors: [{kind: HTTPRoute, matchLabels: {login: sso}, namespaces: {from: Selector, selector: {matchLabels: {team: " + team + "}}}}]")
	}
	for _, c := range []struct{ policy, want string }{
		{"", ""},
		{securityPolicy(onAdmin), "admin:80"},
		{securityPolicy("targetRef: {kind: HTTPRoute, name: admin, sectionName: main}"), "admin:80"},
		{securityPolicy("targetRefs: [{kind: GRPCRoute, name: rpc}, {kind: TCPRoute, name: ssh}, {kind: UDPRoute, name: dns}, {kind: TLSRoute, name: pass}]"),
			"dns:53 pass:8443 rpc:82 ssh:22"},
		{securityPolicy("targetRefs: [{kind: GRPCRoute, name: admin}, {kind: HTTPRoute, name: far}, {group: networking.istio.io, kind: Gateway, name: edge}]"), ""},
		{securityPolicy("targetRef: {kind: HTTPRoute, name: far, namespace: shop}"), "far:84"},
		{securityPolicy("targetRef: {kind: Gateway, name: edge}"), allRoutes},
		{securityPolicy("targetRef: {kind: Gateway, name: edge, sectionName: alt}"), "both:81"},
		{securityPolicy("targetRef: {kind: Gateway, name: edge, sectionName: tcp}"), "ssh:22"},
		{securityPolicy("targetRef: {kind: Gateway, name: edge, sectionName: wbe}"), allRoutes},
		{securityPolicy("targetRef: {kind: GatewayClass, name: tsappliance}"), allRoutes},
		{securityPolicy("targetSelectors: [{kind: HTTPRoute, matchLabels: {login: sso}}]"), "admin:80"},
		{securityPolicy("targetSelectors: [{kind: HTTPRoute, matchExpressions: [{key: login, operator: DoesNotExist}]}]"), "both:81 both:83"},
		{securityPolicy("targetSelectors: [{kind: Gateway, matchLabels: {tier: edge}}]"), allRoutes},
		{securityPolicy("targetSelectors: [{kind: Gateway, matchLabels: {tier: core}}]"), ""},
		{securityPolicy("targetSelectors: [{kind: HTTPRoute, matchLabels: {login: sso}, namespaces: {from: All}}]"), "admin:80 far:84"},
		{shop + acrossTeam("a"), "admin:80 far:84"}, // no file says what the labels of default are
		{shop + acrossTeam("b"), "admin:80"},
		{securityPolicy(onAdmin) + securityPolicy("targetRef: {kind: TCPRoute, name: ssh}"), "admin:80 ssh:22"},

		// Typos.
		{securityPolicy("TargetRefs: {Kind: httproutes, name: admin}"), "admin:80"},
		{foreign("gateway.envoyproxy.com/v1", "SecuirtyPolicy", "jwt: {}, "+onAdmin), "admin:80"},
		{foreign(envoy, "SecurityPolicy", "cors: {}, basicAuht: {}, "+onAdmin), "admin:80"},
		{securityPolicy("targetSelectors: [{kind: HTTPRoute, matchExpressions: [{key: login, operator: Has}]}]"), "admin:80 both:81 both:83"},
		{securityPolicy("targetRefs: admin"), allRoutes},
		{inShop(securityPolicy("targetRefs: admin")), "far:84"},
		{inShop(securityPolicy("targets: [{kind: HTTPRoute, name: far}]")), "far:84"},
		{inShop(securityPolicy("basicAuth: {}, " + onAdmin)), "far:84"},
		{inShop("{apiVersion: " + envoy + ", kind: SecurityPolicy, metadata: {name: login}, spec: [text]}"), "far:84"},
		{inShop("{apiVersion: " + envoy + ", kind: SecurityPolicy, metadata: {name: login}, spce: {jwt: {}}}"), "far:84"},

		// Other kinds, and policies that restrict nobody.
		{foreign(envoy, "SecurityPolicy", "cors: {allowOrigins: ['*']}, "+onAdmin), ""},
		{foreign(envoy, "ClientTrafficPolicy", "tls: {minVersion: '1.2'}, "+onWeb), ""},
		{foreign(envoy, "ClientTrafficPolicy", "tls: {clientValidation: {caCertificateRefs: [{name: ca}]}}, "+onWeb), "admin:80"},
		{foreign(envoy, "EnvoyExtensionPolicy", "wasm: [{name: waf}], "+onAdmin), "admin:80"},
		{foreign("security.istio.io/v1beta1", "AuthorizationPolicy", onWeb), "admin:80"},
		{foreign("security.istio.io/v1", "AuthorizationPolicy", "selector: {matchLabels: {gateway.networking.k8s.io/gateway-name: edge}}"), allRoutes},
		{foreign("security.istio.io/v1", "AuthorizationPolicy", "selector: {matchLabels: {app: admin}}"), ""},
		{foreign("security.istio.io/v1", "AuthorizationPolicy", onApp), ""},
		{foreign("kuadrant.io/v1", "AuthPolicy", "rules: {authentication: {}}, "+onAdmin), "admin:80"},
		{foreign("gateway.kgateway.dev/v1alpha1", "TrafficPolicy", "extAuth: {extensionRef: {name: sso}}, "+onAdmin), "admin:80"},
		{foreign("gateway.kgateway.dev/v1alpha1", "TrafficPolicy", "extAuth: {disable: {}}, timeouts: {request: 1s}, "+onAdmin), ""},
		{foreign("agentgateway.dev/v1alpha1", "AgentgatewayPolicy", "traffic: {jwtAuthentication: {mode: Strict}}, "+onAdmin), "admin:80"},
		{foreign("networking.gke.io/v1", "GCPBackendPolicy", "default: {iap: {enabled: true}}, "+onApp), "admin:80"},
		{foreign("networking.gke.io/v1", "GCPBackendPolicy", "default: {iap: {enabled: false, clientID: x}, timeoutSec: 9}, "+onApp), ""},
	} {
		spec, _ := translateText(t, everyRoute+c.policy, Options{})
		if got := closedIn(spec); got != c.want || hasReason(spec, exposure.AccessControlNotEnforced) != (c.want != "") {
			t.Errorf("%s closes %q, want %q; with %v", c.policy, got, c.want, spec.Problems)
		}
	}
}

func TestStatusOfARestrictedRoute(t *testing.T) {
	_, objects := translateText(t, everyRoute+securityPolicy("targetRef: {kind: Gateway, name: edge, sectionName: alt}"), Options{})
	both := objects[slices.IndexFunc(objects, func(o *Subject) bool { return o.Name == "both" })]
	var got []string
	for _, parent := range both.Desired(Standing{}).Parents {
		got = append(got, fmt.Sprint(*parent.ParentRef.SectionName, " ", parent.Conditions[0].Status, " ", parent.Conditions[0].Reason))
	}
	if want := []string{"alt False AccessControlNotEnforced", "more True Accepted"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestARestrictedRouteWithABrokenMatchIsClosed(t *testing.T) {
	broken := strings.Replace(everyRoute, "name: main, backendRefs: [{name: admin",
		"matches: [{path: {type: RegularExpression, value: '/admin/(?!x)'}}], backendRefs: [{name: admin", 1)
	for _, target := range []string{"kind: HTTPRoute, name: admin", "kind: Gateway, name: edge, sectionName: web"} {
		spec, _ := translateText(t, broken+securityPolicy("targetRef: {"+target+"}"), Options{})
		if got := closedIn(spec); got != "admin:80" {
			t.Errorf("by %s, %q is closed", target, got)
		}
	}
}

func TestUnreadPoliciesCloseTheirNamespace(t *testing.T) {
	for namespace, want := range map[string]string{"shop": "far:84", "default": allRoutes, "": allRoutes, "other": ""} {
		spec, _ := translateText(t, everyRoute, Options{Gateways: GatewayOptions{Unread: []UnreadPolicies{{"securitypolicy", namespace, "allow it"}}}})
		if got := closedIn(spec); got != want {
			t.Errorf("unread in %q, they close %q, want %q", namespace, got, want)
		}
	}
}

func TestOtherObjectsThatTargetWhatIsServedAreNamed(t *testing.T) {
	for policy, want := range map[string]string{
		foreign("gateway.envoyproxy.io/v1alpha1", "SecurityPolicy", "cors: {}, targetRef: {kind: HTTPRoute, name: admin}"):           "httproute/default/admin",
		foreign("gateway.envoyproxy.io/v1alpha1", "BackendTrafficPolicy", "targetSelectors: [{kind: Gateway}]"):                      "gateway/default/edge",
		foreign("example.com/v1", "Firewall", "targetRefs: [{kind: Service, name: ssh}]"):                                            "service/default/ssh",
		securityPolicy("targetRef: {kind: Service, name: ssh}"):                                                                      "service/default/ssh",
		foreign("example.com/v1", "Firewall", "targetRefs: [{kind: HTTPRoute, name: theirs}]"):                                       "",
		foreign("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", "targetRef: {apiVersion: apps/v1, kind: Deployment, name: admin}"): "",
	} {
		spec, _ := translateText(t, everyRoute+policy, Options{})
		warns := len(spec.Problems) == 1 && spec.Problems[0].Warning && strings.Contains(spec.Problems[0].Message, "it targets "+want)
		if want == "" && len(spec.Problems) > 0 || want != "" && !warns {
			t.Errorf("%s gives %v, want a warning about %q", policy, spec.Problems, want)
		}
	}
}

func TestBackendTLSPolicyNeverGetsClearText(t *testing.T) {
	policy := func(targets string) string {
		return gatewayObject("BackendTLSPolicy", "name: verify", "validation: {hostname: app.test, wellKnownCACertificates: System}, "+targets)
	}
	const ssh = "{apiVersion: v1, kind: Service, metadata: {name: ssh}, spec: {ports: [{name: plain, port: 80}, {name: tls, port: 443}]}}\n---\n"
	for text, want := range map[string]string{
		policy(`targetRefs: [{group: "", kind: Service, name: ends}]`):                            "ends:9443",
		policy(`targetRefs: [{group: "", kind: Service, name: ssh}, {kind: Service, name: dns}]`): "dns:53 ssh:22",
		policy(`targetRefs: [{group: "", kind: Service, name: pass}]`):                            "",
		policy(`targetRefs: [{group: "", kind: Service, name: ssh, sectionName: tls}]`) + ssh:     "",
		policy(`targetRefs: [{group: "", kind: Service, name: ssh, sectionName: plain}]`) + ssh:   "ssh:22",
		policy(`targetRefs: [{group: core, kind: service, name: ssh, sectionName: undefinable}]`): "ssh:22",
		policy(`targetRef: {group: "", kind: Service, name: ssh}`):                                "dns:53 ends:9443 ssh:22",
	} {
		spec, _ := translateText(t, everyRoute+text, Options{})
		if got := closedIn(spec); got != want || hasReason(spec, exposure.AccessControlNotEnforced) != (want != "") {
			t.Errorf("%s closes %q, want %q; with %v", text, got, want, spec.Problems)
		}
	}
	if got := load(everyRoute + policy(`targetRef: {kind: Service, name: admin}`)); strings.Contains(got, "admin:80") {
		t.Errorf("a policy whose targets cannot be read leaves a backend in clear text:\n%s", got)
	}
}
