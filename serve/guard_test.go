package serve

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

const (
	onlyCI     = "tsappliance.io/allow=tag:ci"
	routeToApp = "backendRefs: [{name: app, port: 80}], "
)

func withTLS(ingress string) string {
	return strings.Replace(ingress, "spec: {", "spec: {tls: [{hosts: ["+appHost+"]}], ", 1)
}

// inTheirs moves every object of a document to another namespace.
func inTheirs(doc string) string {
	return strings.ReplaceAll(doc, "metadata: {", "metadata: {namespace: theirs, ")
}

func TestGuards(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	open, admin := ingress("open", "/", "app"), ingress("admin", "/admin", "app", onlyCI)
	asPrefix := strings.NewReplacer("ImplementationSpecific", "Prefix").Replace
	onHost := func(host, doc string) string { return strings.Replace(doc, "host: "+appHost, "host: '"+host+"'", 1) }
	const allowCI, toAdmin = "tsappliance.io/allow: tag:ci", routeToApp + "matches: [{path: {value: /admin}}]"
	openRoute, adminRoute := httpRoute("open", "", routeToApp), httpRoute("admin", allowCI, toAdmin)
	onListener := func(name, route string) string {
		return strings.Replace(route, "{name: edge}", "{name: edge, sectionName: "+name+"}", 1)
	}
	const otherTags = "tailscale.com/tags: tag:secret"
	taggedGateway := strings.Replace(plainGateway, "{name: edge}", "{name: edge, annotations: {"+otherTags+"}}", 1)
	withHost := func(host, route string) string {
		return strings.Replace(route, "spec: {", "spec: {hostnames: ['"+host+"'], ", 1)
	}
	withoutCertificate := strings.Replace(plainGateway, "port: 80}", "port: 80}, {name: https, protocol: HTTPS, port: 443, tls: {certificateRefs: [{name: none}]}}", 1)
	for name, c := range map[string]struct {
		docs           []string
		closed, served string
	}{
		"only the policy's Ingress has tls": {[]string{open, withTLS(admin)}, "/admin /admin/x", "/ /x"},
		"only the open one has port 80":     {[]string{withTLS(ingress("open", "/", "app", "tailscale.com/http-endpoint=enabled")), withTLS(admin)}, "/admin", "/x"},
		"an open pattern wins":              {[]string{ingress("open", "/?(.*)", "app", "rewrite-target=/$1"), admin}, "/admin/x", "/x"},
		"another case":                      {[]string{open, asPrefix(admin)}, "/Admin /ADMIN/x /%41dmin /x/../Admin /adm%C4%B1n", "/admin.php /administer"},
		"all that begins with it":           {[]string{open, ingress("login", "/wp-login", "app", onlyCI)}, "/wp-login.php", "/wp-log"},
		"a last slash ends it":              {[]string{open, ingress("admin", "/admin/", "app", onlyCI)}, "/admin/x", "/admin.php"},
		"an exact path":                     {[]string{open, strings.Replace(admin, "ImplementationSpecific", "Exact", 1)}, "/admin /Admin/", "/admin/x"},
		"a refused Ingress":                 {[]string{open, ingress("admin", "/admin", "app", "auth-snippet=x")}, "/Admin /admin.php", "/x"},
		"a refused one with a pattern":      {[]string{open, ingress("admin", "/(admin|api)", "app", "auth-snippet=x")}, "/admin", ""},
		"a wildcard host":                   {[]string{open, onHost("*.example.com", admin)}, "/admin", "/x"},
		"no host":                           {[]string{open, onHost("", admin)}, "/admin", "/x"},
		"no host, in another namespace":     {[]string{open, inTheirs(onHost("", admin))}, "", "/admin"},
		"a host that cannot be read":        {[]string{open, onHost(appHost+":443", admin)}, "/admin", "/x"},
		"a wider host is no hole":           {[]string{onHost("*.example.com", open), withTLS(ingress("all", "/", "app", onlyCI))}, "/", ""},
		"a default backend is no hole": {[]string{
			strings.Replace(ingress("open", "/pub", "app"), "spec: {", "spec: {defaultBackend: {service: {name: app, port: {number: 80}}}, ", 1),
			withTLS(ingress("all", "/", "app", onlyCI)),
		}, "/x", "/pub"},
		"passthrough with a list of sources": {[]string{open, inTheirs(ingress("tls", "/", "app", "ssl-passthrough=true", "allowlist-source-range=10.0.0.0/8"))}, "/", ""},
		"passthrough that is refused":        {[]string{open, inTheirs(ingress("tls", "/", "app", "ssl-passthrough=true", onlyCI))}, "/", ""},
		"holes": {[]string{
			ingress("all", "/", "app", onlyCI), ingress("login", "/oauth2", "app"), ingress("styles", `/.*\.css`, "app", "use-regex=true"),
		}, "/ /x", "/oauth2/start /a/b.css"},
		"a pattern that begins outside":   {[]string{admin, ingress("styles", `/.*\.css`, "app", "use-regex=true")}, "/admin/b.css", "/b.css"},
		"another namespace makes no hole": {[]string{admin, inTheirs(app), inTheirs(ingress("pub", "/admin/pub", "app"))}, "/admin/pub", ""},
		"a route's pattern": {[]string{
			plainGateway, adminRoute, httpRoute("json", "", routeToApp+`matches: [{path: {type: RegularExpression, value: '/.*\.json'}}]`),
		}, "/admin/x.json", "/x.json"},
		"a route's method": {[]string{
			plainGateway, openRoute, httpRoute("write", allowCI, routeToApp+"matches: [{path: {value: /api}, method: POST}]"),
			httpRoute("read", allowCI, routeToApp+"matches: [{path: {value: /keys}, method: GET}]"),
		}, "POST:/API post:/api HEAD:/keys", "/api"},
		"a route's query": {[]string{
			plainGateway, openRoute, httpRoute("debug", allowCI, routeToApp+"matches: [{queryParams: [{name: mode, value: debug}]}]"),
		}, "/?mode=debug /?mode=plain&mode=debug", "/?mode=plain"},
		"a kept guard, beside a route with other tags": {[]string{
			plainGateway, openRoute, onListener("htpp", adminRoute), httpRoute("other", otherTags, routeToApp+"matches: [{path: {value: /other}}]"),
		}, "/admin /other", "/x"},
		"an Ingress with other tags":        {[]string{open, ingress("login", "/wp-login", "app", onlyCI, "tailscale.com/tags=tag:secret")}, "/wp-login.php", "/x"},
		"a younger Gateway with other tags": {[]string{open, taggedGateway, withHost(appHost, adminRoute)}, "/admin", "/x"},
		"a wildcard under a Gateway with other tags": {[]string{
			open, strings.Replace(taggedGateway, "port: 80", "port: 8080", 1), withHost("*.com", adminRoute),
		}, "/admin", "/x"},
		"a canary that joins nothing":               {[]string{open, ingress("new", "/admin", "app", onlyCI, "canary=true")}, "/admin /Admin.php", "/x"},
		"one with a pattern":                        {[]string{open, ingress("new", "/(admin|api)", "app", onlyCI, "canary=true")}, "/admin", ""},
		"one that is refused":                       {[]string{open, ingress("new", "/admin", "app", "auth-snippet=x", "canary=true")}, "/admin", "/x"},
		"one with no policy":                        {[]string{open, ingress("new", "/admin", "app", "canary=true")}, "", "/admin"},
		"a refused canary that has a main":          {[]string{open, ingress("new", "/", "app", "auth-snippet=x", "canary=true")}, "", "/x"},
		"a route whose listener has no certificate": {[]string{withoutCertificate, openRoute, onListener("https", adminRoute)}, "/admin", "/x"},
		"a route whose listener is misspelt":        {[]string{plainGateway, openRoute, onListener("htpp", adminRoute)}, "/admin", "/x"},
		"a route that its Gateway does not allow": {[]string{
			plainGateway, openRoute, inTheirs(strings.Replace(adminRoute, "{name: edge}", "{name: edge, namespace: default}", 1)),
		}, "", "/admin"},
	} {
		problems := r.load(80, append(c.docs, app)...)
		for want, requests := range map[int]string{http.StatusForbidden: c.closed, http.StatusOK: c.served} {
			for request := range strings.FieldsSeq(requests) {
				if request[0] == '/' {
					request = "GET:" + request
				}
				if got := r.ask(viaTailnet, strings.Replace(request, ":", " ", 1), ""); got.code != want {
					t.Errorf("%s: %s gets %d, want %d; the Problems are %s", name, request, got.code, want, problems)
				}
			}
		}
	}
}

func TestARequestPassesAGuardAsWellAsItsOwnPolicy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	auth := startBackend(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("X-Token", "secret")
		if req.Header.Get("Cookie") == "" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	guard := withTLS(ingress("admin", "/admin", "app", "auth-url=http://"+auth+"/", "auth-response-headers=X-Token"))
	for namespace, wantToken := range map[string]string{"default": "[secret]", "theirs": "[]"} {
		docs := strings.Join([]string{app, users, ingress("all", "/", "app", withPassword...)}, "\n---\n")
		r.load(80, guard, strings.ReplaceAll(docs, "metadata: {", "metadata: {namespace: "+namespace+", "))
		for _, half := range []string{"Cookie: ann\r\n", login("sha", "secret")} {
			if got := r.ask(viaTailnet, "GET /admin", half); got.code != http.StatusUnauthorized {
				t.Errorf("in %s, only %q gets %d", namespace, half, got.code)
			}
		}
		code, got := r.dial(viaTailnet).get(appHost, "/admin", "X-Token: forged\r\nCookie: ann\r\n"+login("sha", "secret"))
		if code != http.StatusOK || fmt.Sprint(got.Header["X-Token"]) != wantToken || got.Header["Authorization"] != nil {
			t.Errorf("in %s, both get %d, and the backend %v", namespace, code, got.Header)
		}
	}
}

func TestARedirectToHTTPSAsksForNoPassword(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	redirect := httpRoute("up", "", "filters: [{type: RequestRedirect, requestRedirect: {scheme: https}}]")
	admin := withTLS(ingress("admin", "/admin", "app", withPassword...))
	for want, doc := range map[int]string{http.StatusFound: plainGateway + "\n---\n" + redirect, http.StatusPermanentRedirect: ingress("all", "/", "app", "force-ssl-redirect=true")} {
		spec := r.translate(manifest.Options{}, users, admin, doc)
		spec.Supplied = []exposure.Supplied{supplied(t, appHost)}
		r.compile(80, spec, exposure.Facts{})
		if got := r.ask(viaTailnet, "GET /admin", ""); got.code != want {
			t.Errorf("got %d, want %d", got.code, want)
		}
	}
}

func TestOnlyARuleForTheLoginIsAskedAboutOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	auth := r.service("auth", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })
	open, admin := ingress("open", "/", "app"), ingress("admin", "/admin", "app", "auth-url=https://$host/oauth2/auth")
	service, styles := ingress("login", "/oauth2", "auth"), ingress("styles", `/oauth2/.*\.css`, "app", "use-regex=true")
	for name, c := range map[string]struct {
		docs []string
		want int
	}{
		"none":                      {nil, http.StatusInternalServerError},
		"a pattern for every path":  {[]string{ingress("all", "/?(.*)", "app", "use-regex=true")}, http.StatusInternalServerError},
		"a part of its first word":  {[]string{ingress("o", "/o.*", "app", "use-regex=true")}, http.StatusInternalServerError},
		"another namespace's":       {[]string{inTheirs(app), inTheirs(ingress("login", "/oauth2", "app"))}, http.StatusInternalServerError},
		"another host's":            {[]string{strings.Replace(ingress("login", "/oauth2", "app"), appHost, "other.test", 1)}, http.StatusInternalServerError},
		"one that is refused":       {[]string{ingress("wide", "/oauth2", "app"), ingress("login", "/oauth2/auth", "auth", "auth-snippet=x")}, http.StatusInternalServerError},
		"a pattern for other paths": {[]string{styles}, http.StatusInternalServerError},
		"a path in another case":    {[]string{ingress("login", "/OAuth2", "app")}, http.StatusInternalServerError},
		"one beside that pattern":   {[]string{service, styles}, http.StatusUnauthorized},
		"a pattern that matches":    {[]string{ingress("login", "/oauth2/.*", "auth", "use-regex=true")}, http.StatusUnauthorized},
		"one on this port":          {[]string{service}, http.StatusUnauthorized},
		"one beside a long pattern": {[]string{service, ingress("all", "/?(.*|longer)", "app", "use-regex=true")}, http.StatusUnauthorized},
	} {
		problems := r.load(80, append(c.docs, app, auth, open, admin)...)
		got := r.ask(viaTailnet, "GET /admin", "")
		if isReported := strings.Contains(problems, "InvalidPolicy"); got.code != c.want || isReported != (c.want == http.StatusInternalServerError) {
			t.Errorf("with %s: got %d, want %d; the Problems are %s", name, got.code, c.want, problems)
		}
	}
}

func TestANewGuardEndsAStreamUnderAnotherRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", func(w http.ResponseWriter, req *http.Request) {
		w.(http.Flusher).Flush()
		<-req.Context().Done()
	})
	open := ingress("open", "/", "app")
	r.load(80, app, open)
	body := r.ask(viaTailnet, "GET /admin", "").body
	r.load(80, app, open, withTLS(ingress("admin", "/admin", "app", onlyCI)))
	if _, err := body.Read(make([]byte, 1)); err == nil || strings.Contains(err.Error(), "timeout") {
		t.Errorf("the stream gives %v", err)
	}
}

func TestAFilterThatIsNotKnownClosesItsPlace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	const extension = "filters: [{type: ExtensionRef, extensionRef: {group: a.io, kind: Login, name: b}}]"
	const matches = `matches: [{path: {value: /admin}}, {path: {type: RegularExpression, value: '/.*\.key'}}]`
	open := httpRoute("open", "", routeToApp)
	json := httpRoute("json", "", routeToApp+`matches: [{path: {type: RegularExpression, value: '/.*\.json'}}]`)
	for _, rule := range []string{
		routeToApp + extension,
		routeToApp + "filters: [{type: ExternalAuth, externalAuth: {protocol: HTTP, backendRef: {name: app, port: 80}, http: {}}}]",
		"backendRefs: [{name: app, port: 80, " + extension + "}]",
	} {
		problems := r.load(80, app, plainGateway, open, json, httpRoute("admin", "", rule+", "+matches))
		for path, want := range map[string]int{"/admin": 500, "/a.key": 500, "/Admin": 403, "/admin/x.json": 403, "/x.json": 200} {
			if got := r.ask(viaTailnet, "GET "+path, ""); got.code != want {
				t.Errorf("with %s, %s gets %d, want %d; the Problems are %s", rule, path, got.code, want, problems)
			}
		}
	}
}

func TestNoTLSPassesThroughUnderAGuardedWildcard(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	admin := strings.Replace(ingress("admin", "/admin", "app", onlyCI), appHost, "'*.example.com'", 1)
	problems := r.load(443, r.service("app", reporter("app")), admin, ingress("tls", "/", "app", "ssl-passthrough=true"))
	if plan := r.table.Load().plan; !strings.Contains(problems, "Guarded") || strings.Contains(plan.String(), "tls/") {
		t.Errorf("the Plan is:\n%s", plan)
	}
}
