package serve

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// load serves one port of some manifests on the rig's own, and returns the Problems.
func (r *rig) load(port uint16, docs ...string) string {
	r.t.Helper()
	return r.compile(port, r.translate(manifest.Options{}, docs...), exposure.Facts{})
}

func (r *rig) translate(opts manifest.Options, docs ...string) exposure.Spec {
	r.t.Helper()
	objects, err := manifest.Decode("all.yaml", []byte(strings.Join(docs, "\n---\n")))
	must(r.t, err)
	opts.Classes, opts.Now = manifest.DefaultClasses(), time.Now()
	return homeSpec(objects, opts)
}

// compile serves one port of a Spec on the rig's own, and returns the Problems.
func (r *rig) compile(port uint16, spec exposure.Spec, facts exposure.Facts) string {
	own := addrPort(r.ln.Addr())
	facts.Grants.Addrs, facts.Grants.FQDN = []netip.Addr{own.Addr()}, fqdn
	plan := exposure.Compile(spec, facts)
	if l := plan.Listener(port); l != nil {
		l.Port = own.Port()
	}
	r.Apply(plan)
	return fmt.Sprint(plan.Problems)
}

// service starts a backend, and returns a Service whose port 80 leads to it.
func (r *rig) service(name string, h http.HandlerFunc) string {
	return serviceAt(name, startBackend(r.t, h))
}

func serviceAt(name, addr string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {ports: [{port: 80}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}},
  addressType: IPv4, ports: [{port: %d}], endpoints: [{addresses: [127.0.0.1]}]}`, name, netip.MustParseAddrPort(addr).Port())
}

const appHost = "app.example.com"

// ingress takes annotations as KEY=VALUE. A key with no prefix is nginx's.
func ingress(name, path, service string, annotations ...string) string {
	var pairs []string
	for _, text := range annotations {
		key, value, _ := strings.Cut(text, "=")
		if !strings.Contains(key, "/") {
			key = "nginx.ingress.kubernetes.io/" + key
		}
		pairs = append(pairs, fmt.Sprintf("%s: %q", key, value))
	}
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {%s}}, spec: {rules: [{host: %s,
  http: {paths: [{path: %q, pathType: ImplementationSpecific, backend: {service: {name: %s, port: {number: 80}}}}]}}]}}`,
		name, strings.Join(pairs, ", "), appHost, path, service)
}

const plainGateway = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge},
  spec: {gatewayClassName: tailscale, listeners: [{name: http, protocol: HTTP, port: 80}]}}`

func httpRoute(name, annotations, rule string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: %s, annotations: {%s}},
  spec: {parentRefs: [{name: edge}], rules: [{%s}]}}`, name, annotations, rule)
}

// ask makes one request on a new connection.
func (r *rig) ask(by via, request, headers string) answer {
	r.t.Helper()
	c := r.dial(by)
	c.send(fmt.Sprintf("%s HTTP/1.1\r\nHost: %s\r\n%s\r\n", request, appHost, headers))
	return c.answer()
}

func homeSpec(objects []*manifest.Object, opts manifest.Options) exposure.Spec {
	spec, _ := manifest.Translate(objects, opts)
	return opts.Assign(spec).HomeSpec()
}
