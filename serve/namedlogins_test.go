package serve

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

const ssoHost = "sso.test"

func onSSO(ingress string) string { return strings.Replace(ingress, appHost, ssoHost, 1) }

func routeOn(host, route string) string {
	return strings.Replace(route, "spec: {", "spec: {hostnames: ["+host+"], ", 1)
}

// ssoIsOurs has the login's name lead to the appliance.
func ssoIsOurs() exposure.Facts {
	ours := []netip.Addr{netip.MustParseAddr("100.64.0.9")}
	return exposure.Facts{
		DNS: map[string]exposure.Answer{ssoHost: {Addrs: ours}}, Sites: map[exposure.SiteID]exposure.SiteAddress{{}: {Addrs: ours}},
	}
}

func TestALoginNeverFallsBackToAWiderRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app, sso := r.service("app", reporter("app")), r.service("sso", cookieAuth)
	const url = "auth-url=https://sso.test/oauth2/auth"
	asking, home := ingress("app", "/", "app", url), onSSO(ingress("home", "/", "app", "tsappliance.io/share-with=theirs"))
	theirs := inTheirs(onSSO(ingress("sso", "/oauth2", "sso")))
	routes := func(rule string) []string {
		return []string{
			plainGateway, routeOn(appHost, httpRoute("app", nginxKey+"auth-url: 'http://sso.test/oauth2/auth'", routeToApp)),
			routeOn(ssoHost, httpRoute("home", "", routeToApp)), routeOn(ssoHost, httpRoute("sso", "", rule)),
		}
	}
	const toSSO = "backendRefs: [{name: sso, port: 80}], "
	for name, c := range map[string]struct {
		docs  []string
		facts exposure.Facts
		want  int
	}{
		"another's, with DNS":    {[]string{asking, home, theirs}, ssoIsOurs(), 401},
		"another's, without DNS": {docs: []string{asking, home, theirs}, want: 500},
		"refused":                {docs: []string{asking, home, onSSO(ingress("sso", "/oauth2", "sso", "auth-type=digest"))}, want: 500},
		"a redirect":             {docs: []string{asking, home, onSSO(ingress("sso", "/oauth2", "sso", "temporal-redirect=/"))}, want: 500},
		"a pattern":              {docs: []string{asking, home, onSSO(ingress("sso", "/.*/auth", "sso", "use-regex=true"))}, want: 401},
		"a variable": {docs: []string{
			ingress("app", "/", "app", "auth-url=https://sso.test/oauth2$request_uri"), home, onSSO(ingress("sso", "/oauth2", "sso")),
		}, want: 500},
		"another's, at $host": {docs: []string{
			ingress("app", "/", "app", "auth-url=https://$host/oauth2/auth", "tsappliance.io/share-with=theirs"),
			ingress("pages", "/oauth2", "app"), inTheirs(ingress("sso", "/oauth2/auth", "sso")),
		}, want: 500},
		"its method":     {docs: routes(toSSO + "matches: [{method: GET, path: {value: /oauth2}}]"), want: 401},
		"another method": {docs: routes(toSSO + "matches: [{method: PUT, path: {value: /oauth2}}]"), want: 200},
		"a header":       {docs: routes(toSSO + "matches: [{headers: [{name: A, value: b}], path: {value: /oauth2}}]"), want: 500},
	} {
		problems := r.compile(80, r.translate(manifest.Options{}, append(c.docs, app, sso, inTheirs(sso))...), c.facts)
		if got := r.ask(viaTailnet, "GET /", ""); got.code != c.want {
			t.Errorf("%s: got %d, want %d; the Problems are %s", name, got.code, c.want, problems)
		}
	}
}

func TestALoginIsAskedAtThePathThatItsRuleGives(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	sso := r.service("sso", func(w http.ResponseWriter, r *http.Request) {
		if r.RequestURI == "/verify?a=b" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	rewriting := ingress("sso", "/auth(/|$)(.*)", "sso", "rewrite-target=/$2")
	mounting := httpRoute("sso", "", "backendRefs: [{name: sso, port: 80}], matches: [{path: {value: /auth}}], "+
		"filters: [{type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /}}}]")
	for name, docs := range map[string][]string{
		"a named host": {ingress("app", "/", "app", "auth-url=https://sso.test/auth/verify?a=b"), onSSO(rewriting)},
		"$host":        {ingress("app", "/", "app", "auth-url=https://$host/auth/verify?a=b"), rewriting},
		"a route":      {asRoute(false, "auth-url=https://$host/auth/verify?a=b"), mounting},
	} {
		problems := r.load(80, append(docs, app, sso)...)
		if got := r.ask(viaTailnet, "GET /", ""); got.code != http.StatusUnauthorized {
			t.Errorf("%s: got %d; the Problems are %s", name, got.code, problems)
		}
	}
}

func TestALoginCannotGoRoundAnotherNamespacesPolicy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	open, admin := ingress("open", "/", "app"), ingress("admin", "/admin", "app", onlyCI)
	for name, c := range map[string]struct {
		path   string
		theirs []string
		want   int
	}{
		"its rule's":    {"/admin", []string{admin}, 500},
		"a guard":       {"/ADMIN", []string{open, admin}, 500},
		"a parent":      {"/x/../admin", []string{open, admin}, 500},
		"a variable":    {"/x/$arg_p", []string{open, admin}, 500},
		"another place": {"/verify", []string{open, admin}, 200},
		"only a rate":   {"/verify", []string{ingress("open", "/", "app", "limit-rps=100")}, 200},
	} {
		docs := []string{app, inTheirs(app), ingress("app", "/", "app", "auth-url=https://sso.test"+c.path)}
		for _, doc := range c.theirs {
			docs = append(docs, inTheirs(onSSO(doc)))
		}
		problems := r.compile(80, r.translate(manifest.Options{}, docs...), ssoIsOurs())
		got := r.ask(viaTailnet, "GET /", "")
		if got.code != c.want || strings.Contains(problems, "nobody is served") != (c.want == 500) {
			t.Errorf("%s: got %d, want %d; the Problems are %s", name, got.code, c.want, problems)
		}
	}
}
