package serve

import (
	"bufio"
	"crypto/tls"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// asRoute returns a Gateway and a route with the annotations that ingress takes, on one or on the other.
func asRoute(isOnGateway bool, annotations ...string) string {
	_, written, _ := strings.Cut(ingress("x", "/", "app", annotations...), "annotations: {")
	written, _, _ = strings.Cut(written, "}}, spec: {rules")
	if isOnGateway {
		return strings.Replace(plainGateway, "{name: edge}", "{name: edge, annotations: {"+written+"}}", 1) + "\n---\n" + httpRoute("app", "", routeToApp)
	}
	return plainGateway + "\n---\n" + httpRoute("app", written, routeToApp)
}

// onEachKind runs a test with the annotations on an Ingress, on a route and on a Gateway. It gets a Service named app.
func onEachKind(t *testing.T, backend http.HandlerFunc, annotations []string, test func(*testing.T, *rig)) {
	t.Parallel()
	for kind, doc := range map[string]string{
		"Ingress": ingress("app", "/", "app", annotations...), "route": asRoute(false, annotations...), "Gateway": asRoute(true, annotations...),
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			t.Log(r.load(80, r.service("app", backend), users, doc))
			test(t, r)
		})
	}
}

// cookieAuth admits a request that has a cookie, and says in X-Asked what it was asked.
func cookieAuth(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Asked", fmt.Sprint(r.Host, r.RequestURI, r.Header["X-Forwarded-Method"], r.Header["X-Extra"]))
	if r.Header.Get("Cookie") == "" {
		w.WriteHeader(http.StatusUnauthorized)
	}
}

func TestLoginsAsTheirGuidesWriteThem(t *testing.T) {
	auth := startBackend(t, cookieAuth)
	onEachKind(t, reporter("app"), []string{
		"auth-url=http://" + auth + "?for=$arg_id", "auth-signin=https://sso.test?rm=$request_method", "auth-signin-redirect-param=back",
		"auth-snippet=proxy_set_header X-Extra \"${host} $http_x_forwarded_for\"; # as a guide has it\n", "auth-response-headers=X-Asked",
		"auth-cache-key=$http_authorization", "auth-keepalive=10", "auth-always-set-cookie=true",
	}, func(t *testing.T, r *rig) {
		got := r.ask(viaTailnet, "DELETE /a?b", "")
		if want := "https://sso.test?rm=DELETE&back=" + url.QueryEscape("http://"+appHost+"/a?b"); got.header.Get("Location") != want {
			t.Errorf("a stranger gets %d %v", got.code, got.header)
		}
		_, seen := r.dial(viaTailnet).get(appHost+":80", "/?ID=7", "Cookie: a\r\nX-Forwarded-For: 1.2.3.4\r\nX_Extra: forged\r\n")
		if want := auth + "/?for=7[GET] [" + appHost + " 127.0.0.1]"; seen.Header.Get("X-Asked") != want {
			t.Errorf("the backend got %v, want %s", seen.Header, want)
		}
	})
}

func TestSatisfyAny(t *testing.T) {
	auth := startBackend(t, cookieAuth)
	annotations := append([]string{"satisfy=any", "allowlist-source-range=203.0.113.0/24,100.64.0.1", "auth-url=http://" + auth}, withPassword...)
	onEachKind(t, reporter("app"), annotations, func(t *testing.T, r *rig) {
		for headers, want := range map[string]int{"": 401, login("sha", "wrong"): 401, login("sha", "secret"): 200, "Cookie: a\r\n": 200} {
			if got := r.ask(viaTailnet, "GET /", headers); got.code != want || (got.header["Www-Authenticate"] != nil) != (want == 401) {
				t.Errorf("%q gets %d %v, want %d", headers, got.code, got.header, want)
			}
		}
	})
}

func TestAnAllowedSourceStandsInForALoginButNotForAnAudience(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	either := append([]string{"satisfy=any", "allowlist-source-range=127.0.0.1"}, withPassword...)
	for extra, want := range map[string]int{"x=y": 200, onlyCI: 403, "denylist-source-range=127.0.0.0/8": 403} {
		r.load(80, app, users, ingress("app", "/", "app", append(either, extra)...))
		if got := r.ask(viaTailnet, "GET /", ""); got.code != want {
			t.Errorf("with %s: got %d, want %d", extra, got.code, want)
		}
	}
}

func TestARouteCannotWidenItsGatewaysLogin(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	gateway, _, _ := strings.Cut(asRoute(true, "auth-url=http://"+startBackend(t, cookieAuth)), "\n---\n")
	gateway = strings.Replace(gateway, "port: 80}", "port: 80, allowedRoutes: {namespaces: {from: All}}}", 1)
	const spared = "nginx.ingress.kubernetes.io/enable-global-auth: 'false'"
	app := r.service("app", reporter("app"))
	theirs := strings.Replace(inTheirs(httpRoute("theirs", spared, routeToApp+"matches: [{path: {value: /theirs}}]")), "{name: edge}", "{name: edge, namespace: default}", 1)
	r.load(80, app, inTheirs(app), gateway, theirs, httpRoute("login", spared, routeToApp+"matches: [{path: {value: /oauth2}}]"), httpRoute("all", "", routeToApp))
	for path, want := range map[string]int{"/": 401, "/theirs": 401, "/oauth2": 200} {
		if got := r.ask(viaTailnet, "GET "+path, ""); got.code != want {
			t.Errorf("%s gets %d, want %d", path, got.code, want)
		}
	}
}

func TestALoginAtAnotherOfOurHosts(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app")) + "\n---\n" + ingress("app", "/", "app", "auth-url=https://sso.test/verify")
	service := r.service("sso", cookieAuth) + "\n---\n" + strings.Replace(ingress("sso", "/", "sso"), appHost, "sso.test", 1)
	ours, elsewhere := netip.MustParseAddr("100.64.0.9"), netip.MustParseAddr("127.0.0.9")
	for name, c := range map[string]struct {
		service string
		dns     netip.Addr
		want    int
	}{
		"its own namespace's":           {service, elsewhere, 401},
		"another's, where DNS leads":    {inTheirs(service), ours, 401},
		"another's, that DNS is not at": {inTheirs(service), elsewhere, 500},
		"a wildcard":                    {strings.Replace(service, "sso.test", "'*.test'", 1), elsewhere, 500},
	} {
		facts := exposure.Facts{
			DNS: map[string]exposure.Answer{"sso.test": {Addrs: []netip.Addr{c.dns}}}, Sites: map[exposure.SiteID]exposure.SiteAddress{{}: {Addrs: []netip.Addr{ours}}},
		}
		problems := r.compile(80, r.translate(manifest.Options{}, app, c.service), facts)
		if got := r.ask(viaTailnet, "GET /", ""); got.code != c.want {
			t.Errorf("%s: got %d, want %d; the Problems are %s", name, got.code, c.want, problems)
		}
	}
}

func selfSigned(t *testing.T, name string) pki.Certificate {
	cert, err := pki.SelfSigned(time.Now().Add(time.Hour), name)
	must(t, err)
	return cert
}

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ann, bob, stranger := selfSigned(t, "ann"), selfSigned(t, "bob"), selfSigned(t, "ann")
	secret := fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: ca}, stringData: {ca.crt: %q}}", string(ann.CertPEM)+string(bob.CertPEM))
	app, pair := r.service("app", reporter("app")), supplied(t, "*.example.com")
	ask := func(serverName string, cert *pki.Certificate) (int, seen) {
		config := &tls.Config{InsecureSkipVerify: true, ServerName: serverName}
		if cert != nil {
			config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &cert.TLS, nil }
		}
		conn := tls.Client(r.dial(viaTailnet).Conn, config)
		// This path is another Ingress's, which asks for nothing.
		return (&rawConn{conn, t, bufio.NewReader(conn)}).get(appHost, "/other", "Ssl_Client_Verify: SUCCESS\r\nssl-client-cert: forged\r\n")
	}
	for setting, want := range map[string][4]int{
		"x=y":                                   {200, 200, 400, 400},
		"auth-tls-match-cn=CN=(ann|eve)":        {200, 403, 400, 400},
		"auth-tls-verify-client=optional":       {200, 200, 400, 200},
		"auth-tls-verify-client=optional_no_ca": {200, 200, 200, 200},
		"auth-tls-error-page=https://help.test": {200, 200, 302, 302},
		"auth-tls-verify-client=perhaps":        {403, 403, 403, 403},
	} {
		spec := r.translate(manifest.Options{}, app, secret, withTLS(ingress("app", "/app", "app", "auth-tls-secret=default/ca", setting)), withTLS(ingress("other", "/other", "app")))
		spec.Supplied = []exposure.Supplied{pair}
		r.compile(443, spec, exposure.Facts{})
		for i, cert := range []*pki.Certificate{&ann, &bob, &stranger, nil} {
			code, got := ask(appHost, cert)
			if code != want[i] {
				t.Errorf("with %s, client %d gets %d, want %d", setting, i, code, want[i])
			}
			isVerified := got.Header.Get("Ssl-Client-Verify") == "SUCCESS" && got.Header.Get("Ssl-Client-Subject-Dn") != ""
			if code == http.StatusOK && (isVerified != (i < 2) || got.Header["Ssl_client_verify"] != nil || got.Header["Ssl-Client-Cert"] != nil) {
				t.Errorf("with %s, the backend is told of client %d: %v", setting, i, got.Header)
			}
		}
		if code, _ := ask("b.example.com", &ann); want[0] == http.StatusOK && code != http.StatusMisdirectedRequest {
			t.Errorf("with %s, a connection for another host gets %d", setting, code)
		}
	}
}

const nginxKey = "nginx.ingress.kubernetes.io/"

// sharedGateway takes routes from every namespace.
func sharedGateway(annotations ...string) string {
	gateway, _, _ := strings.Cut(asRoute(true, annotations...), "\n---\n")
	return strings.Replace(gateway, "port: 80}", "port: 80, allowedRoutes: {namespaces: {from: All}}}", 1)
}

func theirRoute(annotations string) string {
	return strings.Replace(inTheirs(httpRoute("theirs", annotations, routeToApp)), "{name: edge}", "{name: edge, namespace: default}", 1)
}

func TestAGatewaysPasswordStaysInItsNamespace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := inTheirs(r.service("app", reporter("app")))
	echo := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Seen", r.Header.Get("Authorization")+r.Header.Get("X-Copy")+r.URL.RawQuery)
	})
	const copying = "proxy_set_header X-Copy $http_authorization;"
	asking := nginxKey + "auth-response-headers: X-Seen, " + nginxKey + "auth-url: 'http://" + echo
	for _, annotations := range []string{
		nginxKey + "configuration-snippet: '" + copying + "'", asking + "'", asking + "?$http_authorization'",
		asking + "', " + nginxKey + "auth-snippet: '" + copying + "'",
	} {
		r.load(80, app, users, sharedGateway(withPassword...), theirRoute(annotations))
		code, got := r.dial(viaTailnet).get(appHost, "/", login("sha", "secret"))
		if code != http.StatusOK || strings.Contains(fmt.Sprint(got.Header), "Basic") {
			t.Errorf("with %s: got %d, and the backend %v", annotations, code, got.Header)
		}
	}
	own := append([]string{"auth-url=http://" + echo, "auth-snippet=" + copying, "auth-response-headers=X-Seen"}, withPassword...)
	r.load(80, app, users, sharedGateway(own...), theirRoute(""))
	_, got := r.dial(viaTailnet).get(appHost, "/", login("sha", "secret"))
	if strings.Count(got.Header.Get("X-Seen"), "Basic") != 2 {
		t.Errorf("the Gateway's own service is to get the password, and the route its answer: %v", got.Header)
	}
}

func TestARouteCannotAmendItsGatewaysLogin(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	gateway := sharedGateway("auth-url=http://"+startBackend(t, cookieAuth), "auth-response-headers=X-Asked")
	for annotation, want := range map[string]int{
		"auth-response-headers: X-User": 403, "auth-method: POST": 403, "auth-signin-redirect-param: back": 403,
		"auth-response-headers: x-asked": 200, "auth-method: get": 200,
	} {
		problems := r.load(80, app, gateway, httpRoute("app", nginxKey+annotation, routeToApp))
		if got := r.ask(viaTailnet, "GET /", "Cookie: a\r\nX-User: forged\r\n"); got.code != want {
			t.Errorf("with %s: got %d, want %d; the Problems are %s", annotation, got.code, want, problems)
		}
	}
}

func TestASparedRouteKeepsTheRestOfItsGatewaysPolicy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app, spared := r.service("app", reporter("app")), httpRoute("app", nginxKey+"enable-global-auth: 'false'", routeToApp)
	const elsewhere, here = "allowlist-source-range=100.64.0.7", "allowlist-source-range=127.0.0.1"
	for _, c := range []struct {
		annotations []string
		headers     string
		want        int
	}{
		{nil, "", 200},
		{[]string{elsewhere}, "", 403},
		{append([]string{elsewhere}, withPassword...), "", 401},
		{append([]string{elsewhere}, withPassword...), login("sha", "secret"), 200},
		{append([]string{here}, withPassword...), "", 200},
	} {
		r.load(80, app, users, sharedGateway(append(c.annotations, "satisfy=any", "auth-url=http://127.0.0.1:1")...), spared)
		if got := r.ask(viaTailnet, "GET /", c.headers); got.code != c.want {
			t.Errorf("with %v and %q: got %d, want %d", c.annotations, c.headers, got.code, c.want)
		}
	}
}

func TestARouteThatLosesToTheOtherKindKeepsItsPlaceGuarded(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	twoPorts := strings.Replace(plainGateway, "port: 80}", "port: 80}, {name: other, protocol: HTTP, port: 81}", 1)
	for winner, loser := range map[string]string{"HTTPRoute": "GRPCRoute", "GRPCRoute": "HTTPRoute"} {
		older := strings.NewReplacer("HTTPRoute", winner, "{name: edge}", "{name: edge, port: 80}").Replace(httpRoute("a", "", routeToApp))
		newer := strings.Replace(httpRoute("b", "tsappliance.io/allow: tag:ci", routeToApp), "HTTPRoute", loser, 1)
		for _, gateway := range []string{plainGateway, twoPorts} {
			problems := r.load(80, app, gateway, routeOn(appHost, older), routeOn(appHost, newer))
			if got := r.ask(viaTailnet, "GET /pkg.Service/Method", ""); got.code != http.StatusForbidden {
				t.Errorf("behind the %s: got %d; the Problems are %s", winner, got.code, problems)
			}
		}
	}
}

func TestDistinguishedNamesAreWrittenAsOpenSSLWritesThem(t *testing.T) {
	t.Parallel()
	part := func(value string, id ...int) pkix.RelativeDistinguishedNameSET {
		return pkix.RelativeDistinguishedNameSET{{Type: id, Value: value}}
	}
	for want, name := range map[string]pkix.RDNSequence{
		"emailAddress=a@b.c,CN=ann,UID=7,DC=corp": {
			part("corp", 0, 9, 2342, 19200300, 100, 1, 25), part("7", 0, 9, 2342, 19200300, 100, 1, 1),
			part("ann", 2, 5, 4, 3), part("a@b.c", 1, 2, 840, 113549, 1, 9, 1),
		},
		`O=\#a\,CN=b\0A\ ,CN=Zo\C3\AB`:   {part("Zoë", 2, 5, 4, 3), part("#a,CN=b\n ", 2, 5, 4, 10)},
		"1.2.3.4=#130178,serialNumber=1": {part("1", 2, 5, 4, 5), part("x", 1, 2, 3, 4)},
		"OU=b+CN=a":                      {append(part("a", 2, 5, 4, 3), part("b", 2, 5, 4, 11)...)},
	} {
		raw, err := asn1.Marshal(name)
		must(t, err)
		if got := distinguishedName(raw); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
