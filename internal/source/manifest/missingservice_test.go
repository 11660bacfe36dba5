package manifest

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAMisspeltServiceIsNamedWithItsNearMatch(t *testing.T) {
	const services = `
{apiVersion: v1, kind: Service, metadata: {name: photos}, spec: {clusterIP: 10.0.0.7, ports: [{name: http, port: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: payroll, namespace: other}, spec: {clusterIP: 10.0.0.8, ports: [{port: 80}]}}
---
`
	ingress := func(name, port string) string {
		return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web},
  spec: {ingressClassName: tailscale, defaultBackend: {service: {name: %s, port: {%s}}}}}`, name, port)
	}
	const route = `{apiVersion: gateway.networking.k8s.io/v1, kind: GatewayClass, metadata: {name: tailscale}, spec: {controllerName: ` + GatewayController + `}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge},
  spec: {gatewayClassName: tailscale, listeners: [{name: web, port: 80, protocol: HTTP}]}}
---
{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: web},
  spec: {parentRefs: [{name: edge}], rules: [{backendRefs: [{name: phtos, port: 80}]}]}}`
	const missing, near = `there is no Service "phtos"`, `did you mean "photos"?`
	for name, c := range map[string]struct {
		object, message, cure string
		inCluster             bool
	}{
		"a port by number":         {object: ingress("phtos", "number: 80"), message: missing, cure: near},
		"a port by name":           {object: ingress("phtos", "name: http"), message: missing, cure: near},
		"a route":                  {object: route, message: missing, cure: near},
		"in a cluster":             {object: ingress("phtos", "number: 80"), message: missing, cure: near, inCluster: true},
		"a route in a cluster":     {object: route, message: missing, cure: near, inCluster: true},
		"nothing near":             {object: ingress("wiki", "number: 80"), message: `there is no Service "wiki"`, cure: "define the Service"},
		"near another namespace's": {object: ingress("payrol", "number: 80"), message: `there is no Service "payrol"`, cure: "create it", inCluster: true},
		"a wrong port":             {object: ingress("photos", "number: 81"), message: `the Service "photos" has no TCP port "81"`, cure: "http 80"},
		"a near name in DNS":       {object: ingress("photos2", "number: 80")},
	} {
		t.Run(name, func(t *testing.T) {
			objects, err := Decode("test", []byte(services+c.object))
			must(t, err)
			spec, _ := translateHome(objects, Options{Classes: DefaultClasses(), InCluster: c.inCluster})
			plan := exposure.Compile(spec, exposure.Facts{
				Grants: exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: "web.tail.ts.net"},
				DNS: map[string]exposure.Answer{
					"phtos": {Err: "no such host"}, "wiki": {Err: "no such host"}, "photos2": {Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.9")}},
				},
			})
			var got []exposure.Problem
			for _, p := range plan.Problems {
				if strings.Contains(p.Message, "Service") {
					got = append(got, p)
				}
			}
			if c.message == "" && (len(got) > 0 || plan.Exposures()[0].State != exposure.Serving) {
				t.Errorf("got %v and %v, want it served", got, plan.Exposures())
			}
			if c.message != "" && (len(got) != 1 || !strings.HasPrefix(got[0].Message, c.message) || !strings.Contains(got[0].Cure, c.cure)) {
				t.Errorf("got %v, want %q with the cure %q", plan.Problems, c.message, c.cure)
			}
		})
	}
}
