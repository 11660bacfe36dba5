package serve

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// modelPath is a path as an object writes it, and what a reader would say that it means.
type modelPath struct {
	written, ingressType, routeType string
	// beginning is its literal beginning, and meant matches all that its author may have meant.
	beginning, meant string
}

var modelPaths = []modelPath{
	{"/", "Prefix", "PathPrefix", "/", `^/`},
	{"/admin", "Prefix", "PathPrefix", "/admin", `^/admin(/|$)`},
	{"/admin", "ImplementationSpecific", "", "/admin", `^/admin`},
	{"/admin", "Exact", "Exact", "/admin", `^/admin/?$`},
	{"/admin/pub", "Prefix", "PathPrefix", "/admin/pub", `^/admin/pub(/|$)`},
	{"/adm", "ImplementationSpecific", "", "/adm", `^/adm`},
	{"/?(.*)", "pattern", "RegularExpression", "/", `^/`},
	{`/.*\.json`, "pattern", "RegularExpression", "/", `^/.*\.json$`},
	{"/(admin|api)/.*", "pattern", "RegularExpression", "/a", `^/(admin|api)/`},
	{"/admin/pub/.*", "pattern", "RegularExpression", "/admin/pub/", `^/admin/pub/`},
}

// lonePath is that of a canary with no Ingress to join.
var lonePath = modelPath{"/api", "Prefix", "", "/api", `^/api(/|$)`}

// modelObject is one Ingress or route, with one rule.
type modelObject struct {
	name, namespace, kind, host string
	path                        modelPath
	// restriction is "", one of modelRestrictions, "allow", "refused", "tags" for other tags than the node's, or "allow+tags".
	// ports says how an Ingress comes by its ports, or names a route's listener, which may not exist.
	restriction, ports string
}

func drawObject(t *rapid.T, name string, gatewayIsRefused bool) modelObject {
	pick := func(label string, all ...string) string { return rapid.SampledFrom(all).Draw(t, label) }
	o := modelObject{
		name: name, namespace: pick("namespace", "ours", "ours", "theirs"), host: pick("host", "a.test", "a.test", "a.test", "b.test", "*.test"),
		kind: pick("kind", "ingress", "ingress", "ingress", "route", "route", "canary", "passthrough", "tlsroute"), path: modelPaths[0],
	}
	if o.kind == "passthrough" || o.kind == "tlsroute" {
		return o
	}
	o.path = rapid.SampledFrom(modelPaths).Filter(func(p modelPath) bool { return o.kind != "route" || p.routeType != "" }).Draw(t, "path")
	if o.kind == "route" {
		o.ports = pick("listener", "plain", "plain", "other", "other", "missing")
	} else {
		o.ports = pick("ports", "plain", "tls", "both", "redirect")
	}
	o.restriction = pick("restriction", "", "", "", "", "allow", "allow", "password", "rate", "certificate", "refused", "tags", "allow+tags")
	if o.kind == "canary" && o.restriction == "rate" { // a canary's limit is that of the Ingress which it joins
		o.restriction = "allow"
	}
	switch {
	case o.kind == "canary" && o.restriction != "":
		o.path = lonePath
		if o.restriction == "tags" { // as for a route on no port
			o.restriction = "allow+tags"
		}
	case o.ports == "missing" && o.restriction == "tags": // with no policy and no port, it has no place
		o.restriction = "allow+tags"
	case o.kind == "route" && o.ports != "missing" && o.restriction == "" && gatewayIsRefused:
		o.restriction = "its Gateway's tags"
	}
	return o
}

// modelRestrictions are those whose stages need a request. A stranger has no password, no certificate and no requests left.
var modelRestrictions = map[string]string{
	"password":    "nginx.ingress.kubernetes.io/auth-url: 'http://10.0.0.9/', nginx.ingress.kubernetes.io/satisfy: any, nginx.ingress.kubernetes.io/allowlist-source-range: 100.64.9.9,",
	"rate":        "nginx.ingress.kubernetes.io/limit-connections: '1',",
	"certificate": "nginx.ingress.kubernetes.io/auth-tls-secret: ca,",
}

// stopsAStranger runs the stages of a route that come before its backend, with each limit used up.
func (r *rig) stopsAStranger(x *exchange) bool {
	x.server, x.conn, x.request = r.Server, new(callerConn), httptest.NewRequest(http.MethodGet, "/", nil)
	x.out = recorder{ResponseWriter: httptest.NewRecorder(), exchange: x}
	x.caller.wasAskedForCertificate = true
	for _, c := range x.checks {
		if c.Rate != nil {
			c.meters.others.take(x.rateKey(c.Rate.By), c.Rate, time.Now())
		}
		for i := range c.authServices {
			c.authServices[i].group = nil
		}
	}
	return x.admit(x.request) != admitted
}

const modelGateway = `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge, namespace: ours}, spec: {gatewayClassName: tailscale, listeners: [
  {name: plain, protocol: HTTP, port: 8080, allowedRoutes: {namespaces: {from: All}}},
  {name: other, protocol: HTTP, port: 8081, allowedRoutes: {namespaces: {from: All}}},
  {name: tls, protocol: TLS, port: 8443, tls: {mode: Passthrough}, allowedRoutes: {namespaces: {from: All}}}]}}`

// drawGateway returns one that may be refused for its tags. Such a one may also want the port of the Ingresses.
func drawGateway(t *rapid.T) (doc string, isRefused bool) {
	if rapid.IntRange(0, 3).Draw(t, "gateway") < 3 {
		return modelGateway, false
	}
	port := rapid.SampledFrom([]string{"port: 80,", "port: 8080,"}).Draw(t, "port")
	const tagged = "name: edge, annotations: {tailscale.com/tags: 'tag:secret'},"
	return strings.NewReplacer("name: edge,", tagged, "port: 8080,", port).Replace(modelGateway), true
}

func (o modelObject) manifest() string {
	const nginx = "nginx.ingress.kubernetes.io/"
	annotations := map[string]string{
		"allow": "tsappliance.io/allow: ann@example.com,", "refused": nginx + "auth-snippet: deny,", "canary": nginx + "canary: 'true', " + nginx + "canary-weight: '50',",
		"passthrough": nginx + "ssl-passthrough: 'true',", "both": "tailscale.com/http-endpoint: enabled,", "redirect": nginx + "ssl-redirect: 'true',",
	}
	maps.Copy(annotations, modelRestrictions)
	annotations["tags"] = "tailscale.com/tags: 'tag:secret',"
	annotations["allow+tags"] = annotations["allow"] + annotations["tags"]
	written, pathType := annotations[o.restriction]+annotations[o.kind]+annotations[o.ports], o.path.ingressType
	if pathType == "pattern" && o.kind != "route" {
		written, pathType = written+nginx+"use-regex: 'true'", "ImplementationSpecific"
	}
	metadata := fmt.Sprintf("metadata: {name: %s, namespace: %s, annotations: {%s}}", o.name, o.namespace, written)
	const routeSpec = `{apiVersion: gateway.networking.k8s.io/v1, kind: %s, %s, spec: {parentRefs: [{name: edge, namespace: ours, sectionName: %s}],
  hostnames: [%q], rules: [{%s backendRefs: [{name: app-%s, port: 80}]}]}}`
	switch o.kind {
	case "route":
		matches := fmt.Sprintf("matches: [{path: {type: %s, value: '%s'}}],", o.path.routeType, o.path.written)
		return fmt.Sprintf(routeSpec, "HTTPRoute", metadata, o.ports, o.host, matches, o.namespace)
	case "tlsroute":
		return fmt.Sprintf(routeSpec, "TLSRoute", metadata, "tls", o.host, "", o.namespace)
	}
	var tls string
	if o.ports != "plain" {
		tls = fmt.Sprintf("tls: [{hosts: [%q]}],", o.host)
	}
	return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, %s, spec: {%s rules: [{host: %q,
  http: {paths: [{path: '%s', pathType: %s, backend: {service: {name: app-%s, port: {number: 80}}}}]}}]}}`, metadata, tls, o.host, o.path.written, pathType, o.namespace)
}

func (o modelObject) hasHost(host string) bool { return o.host == host || o.host == "*.test" }

// means reports whether some server would take a path for one that the object was meant for.
func (o modelObject) means(path string) bool {
	return slices.ContainsFunc(slowReadings(path), regexp.MustCompile("(?i)"+o.path.meant).MatchString)
}

// isHoleIn errs on the wide side: on a host with a pattern, nginx makes every path the beginning of longer ones.
func (o modelObject) isHoleIn(guard modelObject) bool {
	isInside := guard.means(o.path.beginning) || strings.HasPrefix(o.path.beginning, guard.path.written)
	return o.kind != "passthrough" && o.kind != "tlsroute" && o.namespace == guard.namespace && guard.hasHost(o.host) && isInside
}

type modelRequest struct {
	port       uint16
	host, path string
}

// modelRequests are those that each set of objects is asked.
func modelRequests() (all []modelRequest) {
	for _, port := range []uint16{80, 443, 8080, 8081, 8443} {
		for _, host := range []string{"a.test", "b.test"} {
			for path := range strings.FieldsSeq(`/ /x /x.json /admin /admin/ /ADMIN/x /Admin /admin.php /admin/x.json /admin/pub /admin/pub/x /api/x
				/%61dmin //admin /x/../admin /admin;a/x /admin/pub/../x /admin/pub/..%2fx /x/..%5cadmin`) {
				all = append(all, modelRequest{port, host, path})
			}
		}
	}
	return all
}

// modelAnswer says what a stranger gets: the name of the object whose backend answers, or whether a policy refuses.
type modelAnswer struct {
	servedBy  string
	isRefused bool
}

func (r *rig) answersOf(t *rapid.T, authority, gateway string, objects []modelObject) map[modelRequest]modelAnswer {
	var docs []string
	for _, o := range objects {
		docs = append(docs, o.manifest())
	}
	docs = slices.Insert(docs, rapid.IntRange(0, len(docs)).Draw(t, "the Gateway's age"), gateway)
	docs = append(docs, authority, strings.Replace(authority, "ours", "theirs", 1))
	decoded, err := manifest.Decode("all.yaml", []byte(strings.Join(docs, "\n---\n")))
	if err != nil {
		t.Fatal(err)
	}
	spec := homeSpec(decoded, manifest.Options{Classes: manifest.DefaultClasses()})
	spec.Supplied = []exposure.Supplied{{Pair: exposure.KeyPair{Cert: "unused"}, Names: []string{"*.test"}}}
	own := netip.MustParseAddr("100.64.0.1")
	r.Apply(exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{own}, FQDN: fqdn}}))
	nameOf := func(origin exposure.Origin) string {
		return origin.Object[strings.LastIndexByte(origin.Object, '/')+1:]
	}
	answers := map[modelRequest]modelAnswer{}
	for _, request := range modelRequests() {
		from := &caller{via: viaTailnet, dialled: netip.AddrPortFrom(own, request.port), serverName: request.host}
		site := r.table.Load().siteOf(from)
		l := site.listeners[request.port]
		if l == nil {
			continue
		}
		if stream, _ := site.streamFor(l, request.host); stream != nil {
			if stream.Backends[0].Pool != "" {
				answers[request] = modelAnswer{servedBy: nameOf(stream.Origin)}
			}
			continue
		}
		x := &exchange{caller: from, tls: l.TLS, host: request.host, path: request.path}
		route, checks, why := site.decide(x)
		x.route, x.checks = route, checks
		switch {
		case why == refusedDenied, why == admitted && r.stopsAStranger(x):
			answers[request] = modelAnswer{isRefused: true}
		case why == admitted && len(route.backends) > 0:
			answers[request] = modelAnswer{servedBy: nameOf(route.Origin)}
		}
	}
	return answers
}

// guardsAgainst returns the restricted objects that were meant for a request, and in which o is no hole.
func guardsAgainst(o modelObject, request modelRequest, all []modelObject) []modelObject {
	return slices.DeleteFunc(slices.Clone(all), func(guard modelObject) bool {
		isStream := o.kind == "passthrough" || o.kind == "tlsroute"
		if isStream && guard.host == "*.test" && o.host != guard.host && o.namespace == guard.namespace && guard.means("/") {
			return true // the stream's whole host is a hole
		}
		return guard.restriction == "" || !guard.hasHost(request.host) || !guard.means(request.path) || o.isHoleIn(guard)
	})
}

// Objects are added one by one, each at any age. rapid prints the seed of a run that fails, and takes it back with -rapid.seed.
func TestOnlyADeliberateHoleOpensAGuardedPlace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	authority := fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {namespace: ours, name: ca}, stringData: {ca.crt: %q}}", selfSigned(t, "ca").CertPEM)
	var served, refused, throughHoles int
	rapid.Check(t, func(t *rapid.T) {
		gateway, gatewayIsRefused := drawGateway(t)
		var objects []modelObject
		for i := range rapid.IntRange(2, 6).Draw(t, "objects") {
			objects = slices.Insert(objects, rapid.IntRange(0, i).Draw(t, "age"), drawObject(t, fmt.Sprint("o", i), gatewayIsRefused))
			for request, answer := range r.answersOf(t, authority, gateway, objects) {
				isGuarded := func(o modelObject) bool { return o.restriction != "" && o.hasHost(request.host) }
				if answer.isRefused {
					refused++
					if !slices.ContainsFunc(objects, isGuarded) {
						t.Fatalf("%+v is refused, and its host has no guard: %+v", request, objects)
					}
					continue
				}
				server := objects[slices.IndexFunc(objects, func(o modelObject) bool { return o.name == answer.servedBy })]
				if guards := guardsAgainst(server, request, objects); server.restriction != "" || len(guards) > 0 {
					t.Fatalf("%+v is served by %+v\npast %+v\namong %+v", request, server, guards, objects)
				}
				served++
				if slices.ContainsFunc(objects, func(o modelObject) bool { return isGuarded(o) && o.means(request.path) }) {
					throughHoles++
				}
			}
		}
	})
	if served < 1000 || refused < 1000 || throughHoles < 20 {
		t.Errorf("the answers are too one-sided to show anything: %d served, %d of them through holes, and %d refused", served, throughHoles, refused)
	}
}
