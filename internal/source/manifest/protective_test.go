package manifest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const plainEdge = "gatewayClassName: tsappliance, listeners: [{name: web, port: 80, protocol: HTTP}, {name: tcp, port: 22, protocol: TCP}]"

// servedKinds each lead somewhere. META stands for the rest of one object's metadata.
var servedKinds = map[string]string{
	"Ingress":   "{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: x, META}, spec: {defaultBackend: {service: {name: app, port: {number: 80}}}}}",
	"Service":   "{apiVersion: v1, kind: Service, metadata: {name: app, META}, spec: {loadBalancerClass: tailscale, ports: [{port: 80}]}}",
	"Connector": "{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: x, META}, spec: {dnat: [app]}}",
	"egress":    "{apiVersion: v1, kind: Service, metadata: {name: x, META}, spec: {ports: [{port: 80}]}}",
	"Gateway":   gatewayObject("Gateway", "name: edge, META", plainEdge) + routeTo("HTTPRoute", "app", "", ""),
	"HTTPRoute": gatewayObject("Gateway", "name: edge", plainEdge) + routeTo("HTTPRoute", "app", "META", ""),
	"TCPRoute":  gatewayObject("Gateway", "name: edge", plainEdge) + routeTo("TCPRoute", "app", "META", ""),
}

// withMetadata returns a kind of servedKinds with one more annotation or label.
func withMetadata(kind, field, entry string) string {
	entries := map[string]string{field: entry}
	if kind == "egress" {
		entries["annotations"] = "tailscale.com/tailnet-ip: 100.64.0.9, " + entries["annotations"]
	}
	return strings.Replace(servedKinds[kind], "META", fmt.Sprintf("annotations: {%s}, labels: {%s}", entries["annotations"], entries["labels"]), 1)
}

// outcomeOf is "served" if a backend is reached, "refused" if none is and a Problem says why, and else the Plan.
func outcomeOf(t *testing.T, text string) string {
	t.Helper()
	spec, _ := translateText(t, text, Options{})
	plan := planFor(spec, true)
	leads := slices.ContainsFunc(plan.Exposures(), func(e exposure.Exposure) bool { return len(e.Backends) > 0 })
	explained := slices.ContainsFunc(plan.Problems, func(p exposure.Problem) bool { return !p.Warning })
	switch {
	case leads && !explained:
		return "served"
	case !leads && explained:
		return "refused"
	}
	return describe(spec, plan)
}

func TestNearMissesOfAProtectionRefuseEveryKind(t *testing.T) {
	var entries []string
	for _, key := range strings.Fields(`tailscale.com/allow tailscale.io/allow tailscal.com/alow tailscale.com/allowed tailscale.com/allow-users
		tailscale.com/acl tailscale.com/allow_list tsappliance.com/allow ts-appliance.io/allows tsappliance/allow ingress.tsappliance.io/allow
		tsappliance.io.allow tsappliance.io-allow tsappliance_allow tsappliance.io//allow allow Allow allowed-users example.com/allow
		nginx.ingress.kubernetes.io/allow ts.net/allow`) {
		entries = append(entries, key+`: "ann@example.com"`)
	}
	for _, key := range strings.Fields(`nginx.ingress.kubernetes.io/whitelist-source-ranges nginx.ingress.kubernetes.io/whitelist_source_range
		nginx.ingress.kubernetes.io/whitelst-sorce-range nginx.ingress.kubernets.io/denylist-source-range nginx.ingress.kubernetes.io.allowlist-source-range
		ingress.kubernetes.io/whitelist-source-range tailscale.com/whitelist-source-range whitelist-source-range whitelist
		service.beta.kubernetes.io/load-balancer-source-range service.beta.kubernetes.io/loadbalancer-source-ranges`) {
		entries = append(entries, key+": 100.64.0.7/32")
	}
	for _, key := range strings.Fields(`nginx.ingress.kubernetes.io/auht-url nginx.ingress.k8s.io/auth_url ngnix.ingress.kubernetes.io/authurl auth-url
		tailscale.com/funel-paths funnel_paths tailscale.com/backend-ca-secret nginx.ingress.kubernetes.io/proxy-ssl-secret`) {
		entries = append(entries, key+": /x")
	}
	for kind := range servedKinds {
		for _, entry := range entries {
			for _, field := range []string{"annotations", "labels"} {
				if got := outcomeOf(t, withMetadata(kind, field, entry)); got != "refused" {
					t.Errorf("%s with %s in its %s: %s", kind, entry, field, got)
				}
			}
		}
	}
}

func TestNearMissesOfTagsRefuseEveryKind(t *testing.T) {
	for _, key := range strings.Fields(`tailscale.com/tag tailscale.com/tgas tailscale.io/tags tailscal.com/tags tsappliance.com/tags
		tailscale.com/acl-tags tailscale-tags tailscale.com.tags tags`) {
		for kind := range servedKinds {
			text := withMetadata(kind, "annotations", key+": 'tag:secret'")
			if got := outcomeOf(t, text); got != "refused" {
				t.Errorf("%s with %s: %s", kind, key, got)
			}
		}
	}
	ignoring := Options{Placement: exposure.Placement{IgnoreTags: true}}
	spec, _ := translateText(t, withMetadata("Ingress", "annotations", "tailscale.com/tag: 'tag:secret'"), ignoring)
	if !planFor(spec, true).Serves() {
		t.Error("the admin ignores objects' tags, and a typo in them still refuses")
	}
}

func TestATypoDoesNotLeaveFunnelOn(t *testing.T) {
	for _, key := range strings.Fields("tailscale.com/funel tailscale.com/funnle tailscale.io/funnel funnel") {
		for _, kind := range []string{"Gateway", "HTTPRoute"} {
			if got := outcomeOf(t, withMetadata(kind, "annotations", key+": 'false'")); got != "refused" {
				t.Errorf("%s with %s: %s", kind, key, got)
			}
		}
	}
}

func TestAProtectionIsEnforcedOrRefused(t *testing.T) {
	for entry, enforcedOn := range map[string]string{
		"tsappliance.io/allow: ann":                                             "Ingress Gateway HTTPRoute",
		nginx + "whitelist-source-range: 100.64.0.7":                            "Ingress Gateway HTTPRoute TCPRoute",
		nginx + "auth-url: 'http://sso/'":                                       "Ingress Gateway HTTPRoute",
		nginx + "auth-tls-secret: ca":                                           "",
		nginx + "proxy-ssl-verify: 'on'":                                        "",
		"haproxy.org/server-ca: ca":                                             "",
		"service.beta.kubernetes.io/load-balancer-source-ranges: 100.64.0.7/32": "Service",
	} {
		for kind := range servedKinds {
			want := "refused"
			if slices.Contains(strings.Fields(enforcedOn), kind) {
				want = "served"
			}
			if got := outcomeOf(t, withMetadata(kind, "annotations", entry)); got != want {
				t.Errorf("%s with %s: %s, want %s", kind, entry, got, want)
			}
		}
	}
}

func TestAProtectionOnTheWrongLevelRefuses(t *testing.T) {
	const allow = "{tsappliance.io/allow: ann}"
	const backend = "\n---\n{apiVersion: v1, kind: Service, metadata: {name: app, annotations: " + allow + "}, spec: {ports: [{port: 80}]}}"
	plain := func(kind string) string { return withMetadata(kind, "labels", "") }
	for text, want := range map[string]string{
		withMetadata("Ingress", "labels", "tsappliance.io/allow: ann"): "refused",
		plain("Ingress") + backend:                                     "refused",
		plain("HTTPRoute") + backend:                                   "refused",
		plain("TCPRoute") + backend:                                    "refused",
		plain("Ingress") + "\n---\n{apiVersion: v1, kind: Namespace, metadata: {name: default, annotations: " + allow + "}}":             "refused",
		plain("Gateway") + gatewayObject("GatewayClass", "name: tsappliance, annotations: "+allow, "controllerName: "+GatewayController): "refused",
		strings.Replace(plain("Gateway"), "listeners:", "infrastructure: {annotations: "+allow+"}, listeners:", 1):                       "refused",
		strings.Replace(plain("Gateway"), "protocol: HTTP", "protocol: HTTP, tls: {options: "+allow+"}", 1):                              "refused",
		strings.Replace(plain("egress"), "spec: {", "spec: {loadBalancerSourceRanges: [10.0.0.0/8], ", 1):                                "refused",
		// A chart has put the same annotation on all its objects.
		withMetadata("Ingress", "annotations", "tsappliance.io/allow: ann") + backend: "served",
		withMetadata("Gateway", "annotations", "tsappliance.io/allow: ann") + backend: "served",
	} {
		if got := outcomeOf(t, text); got != want {
			t.Errorf("%s\nis %s, want %s", text, got, want)
		}
	}
}

func TestCommonAnnotationsRefuseNothing(t *testing.T) {
	const common = `cert-manager.io/cluster-issuer: le, cert-manager.io/allow-direct-injection: "true", metallb.universe.tf/allow-shared-ip: a,
external-dns.alpha.kubernetes.io/access: private, reflector.v1.k8s.emberstack.com/reflection-allowed: "true", meta.helm.sh/release-name: auth,
argocd.argoproj.io/sync-options: Prune=false, gethomepage.dev/enabled: "true", prometheus.io/scrape: "true", author: ann@example.com,
owner: ann@example.com, tags: "web, blue", ad.datadoghq.com/tags: "tag:web", description: "allows ann@example.com", example.com/allow: "true", tailscale.com/proxy-class: small,
tailscale.com/share-acme-account: "true", tailscale.com/managed: "true", app.kubernetes.io/name: tailscale, kubernetes.io/tls-acme: "true",
nginx.ingress.kubernetes.io/proxy-ssl-verify: "off", nginx.ingress.kubernetes.io/proxy-ssl-server-name: "on",
nginx.ingress.kubernetes.io/proxy-ssl-name: app, nginx.ingress.kubernetes.io/proxy-body-size: 1m, nginx.ingress.kubernetes.io/cors-allow-origin: "*",
nginx.ingress.kubernetes.io/whitelist-source-range: 0.0.0.0/0, tailscale-operator: "true", gatus.home-operations.com/endpoint: "url: tcp://a:1"`
	const labels = `allow: "true", auth-type: oidc, auth: enabled, whitelist: internal, allow-ingress: "true", example.com/auth-url: sso`
	for kind := range servedKinds {
		for _, text := range []string{withMetadata(kind, "annotations", common), withMetadata(kind, "labels", labels)} {
			if got := outcomeOf(t, text); got != "served" {
				t.Errorf("%s: %s\n%s", kind, got, load(text))
			}
		}
	}
}

func TestNoFilterChangesAnIdentityHeader(t *testing.T) {
	for change, want := range map[string]string{
		"remove: [Tailscale-User-Login]": "refused", "remove: [x, tailscale-funnel-request]": "refused", "remove: [Tailscale_Node_Tags]": "refused",
		"set: [{name: tailscale-user-login, value: a}]": "refused", "add: [{name: Tailscale-Node-Tags, value: a}]": "refused",
		"remove: [Cookie, X-Forwarded-For]": "served",
	} {
		filters := "filters: [{type: RequestHeaderModifier, requestHeaderModifier: {" + change + "}}], "
		for _, before := range []string{"backendRefs:", "name: app, port:"} {
			text := strings.Replace(withMetadata("HTTPRoute", "labels", ""), before, filters+before, 1)
			if got := outcomeOf(t, text); got != want {
				t.Errorf("with %s before %s: %s, want %s", change, before, got, want)
			}
		}
	}
}
