package serve

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestNginxRewrites(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	for _, c := range []struct{ path, target, asked, want string }{
		{"/dash/?(.*)", "/$1", "/dash", "/"},
		{"/dash/?(.*)", "/$1", "/DASH/a%2Fb%20c?x=1", "/a%2Fb%20c?x=1"},
		{"/api(/|$)(.*)", "/v1/$2", "/api/users", "/v1/users"},
		{"/api(/|$)(.*)", "/v1/$2", "/apis", "404"},
		{"/api(/|$)(.*)", "/$2", "/api//elsewhere.test/x", "/elsewhere.test/x"},
		{"/api(.*)", "/v1/$1", "/api../secret", "400"},
		{"/api(.*)", "/v1/$1", "/api%2e%2e/secret", "400"},
		{"/p/(.*)", "/index.php?page=$1", "/p/a&admin=1%0d%0a?x=1", "/index.php?page=a%26admin%3D1%0D%0A&x=1"},
		{"/", "/", "/static/app.js", "/static/app.js"},
		{"/old", "/new", "/old/deep", "/new"},
		{"/(?!api)(.*)", "/$1", "/x", "503"},
		{"/x(.*)", "/$host/$1", "/x", "503"},
	} {
		problems := r.load(80, app, ingress("a", c.path, "app", "rewrite-target="+c.target))
		code, got := r.dial(viaTailnet).get(appHost, c.asked, "")
		if code != http.StatusOK {
			got.Target = fmt.Sprint(code)
		}
		if got.Target != c.want || (code == http.StatusServiceUnavailable) != (problems != "[]") {
			t.Errorf("%s to %s: %s gives %s, want %s; the Problems are %s", c.path, c.target, c.asked, got.Target, c.want, problems)
		}
	}
}

func TestNginxHeaders(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.load(80, r.service("app", reporter("app")), ingress("a", "/", "app", "x-forwarded-prefix=/dash", "upstream-vhost=inner.test"))
	_, got := r.dial(viaTailnet).get(appHost, "/", "X-Forwarded-Prefix: /mine\r\n")
	if h := got.Header; got.Host != "inner.test" || fmt.Sprint(h["X-Forwarded-Prefix"]) != "[/dash]" || h.Get("X-Forwarded-Host") != appHost || h.Get("Tailscale-User-Login") == "" {
		t.Errorf("the backend got %+v", got)
	}
}

func TestNginxAnswers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	const preflight = "Origin: https://a.example.com\r\nAccess-Control-Request-Method: PUT\r\n"
	for _, c := range []struct {
		annotations                    []string
		request, headers, header, want string
	}{
		{[]string{"app-root=/app"}, "GET /", "", "Location", "302 /app"},
		{[]string{"app-root=/app"}, "GET /app", "", "Location", "200 "},
		{[]string{"permanent-redirect=https://new.test$request_uri"}, "GET /a?b", "", "Location", "301 https://new.test/a?b"},
		{[]string{"permanent-redirect=https://new.test$request_uri"}, "GET http://" + appHost + "/a", "", "Location", "301 https://new.test/a"},
		{[]string{"temporal-redirect=$scheme://$host/x", "temporal-redirect-code=307"}, "GET /", "", "Location", "307 http://" + appHost + "/x"},
		{[]string{"enable-cors=true"}, "GET /", "", "Access-Control-Allow-Origin", "200 *"},
		{[]string{"enable-cors=true", "cors-allow-methods=GET, PUT"}, "OPTIONS /", preflight, "Access-Control-Allow-Methods", "204 GET, PUT"},
		{[]string{"enable-cors=true", "cors-allow-origin=https://*.example.com"}, "GET /", preflight, "Access-Control-Allow-Origin", "200 https://a.example.com"},
		{[]string{"enable-cors=true", "cors-allow-origin=https://*.example.com"}, "GET /", "Origin: https://a.b.example.com\r\n", "Access-Control-Allow-Origin", "200 "},
		{[]string{"enable-cors=true", "cors-allow-origin=https://*.example.com"}, "GET /", "Origin: https://evil.test/.example.com\r\n", "Access-Control-Allow-Origin", "200 "},
	} {
		r.load(80, app, ingress("a", "/", "app", c.annotations...))
		if a := r.ask(viaTailnet, c.request, c.headers); fmt.Sprint(a.code, " ", a.header.Get(c.header)) != c.want {
			t.Errorf("with %s, %s gets %d %v; want %s", c.annotations, c.request, a.code, a.header, c.want)
		}
	}
}

func TestCanary(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	services := r.service("old", reporter("old")) + "\n---\n" + r.service("new", reporter("new"))
	for _, c := range []struct {
		annotations   []string
		headers, want string
	}{
		{[]string{"canary-weight=100"}, "", "new"},
		{[]string{"canary-weight=0"}, "", "old"},
		{[]string{"canary-weight=500", "canary-weight-total=1000"}, "", "newold"},
		{[]string{"canary-weight=100", "canary-by-header=x-try"}, "X-Try: never\r\n", "old"},
		{[]string{"canary-by-header=x-try", "canary-by-header-value=yes"}, "X-Try: yes\r\n", "new"},
		{[]string{"canary-by-header=x-try", "canary-by-header-value=yes"}, "X-Try: always\r\n", "old"},
		{[]string{"canary-by-header=x-try", "canary-by-header-pattern=^v[0-9]"}, "X-Try: v2\r\n", "new"},
		{[]string{"canary-by-cookie=try"}, "Cookie: try=always\r\n", "new"},
		{[]string{"canary-weight=100", "whitelist-source-range=10.0.0.0/8"}, "", "old"},
	} {
		r.load(80, services, ingress("canary", "/", "new", append(c.annotations, "canary=true")...), ingress("main", "/", "old"))
		conn, got := r.dial(viaTailnet), map[string]string{}
		for range 60 {
			_, s := conn.get(appHost, "/", c.headers)
			got[s.Backend] = s.Backend
		}
		if got["new"]+got["old"] != c.want {
			t.Errorf("with %s and %q, the answers are from %v; want %s", c.annotations, c.headers, got, c.want)
		}
	}
}

func TestTLSPassesThroughByName(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	backend := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.TLS.ServerName) }))
	defer backend.Close()
	service := serviceAt("app", backend.Listener.Addr().String())
	get := func(name string) string {
		conn := tls.Client(r.dial(viaTailnet), &tls.Config{ServerName: name, InsecureSkipVerify: true})
		_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n") // a failure shows in the read
		answer, _ := io.ReadAll(conn)
		return string(answer)
	}
	r.load(443, service, ingress("a", "/", "app", "ssl-passthrough=true"))
	if own, other := get(appHost), get("other.example.com"); !strings.HasSuffix(own, appHost) || other != "" {
		t.Errorf("its own name gets %q, and another %q", own, other)
	}
	for _, policy := range []string{"whitelist-source-range=10.0.0.0/8", "tsappliance.io/allow=user@example.com"} {
		r.load(443, service, ingress("a", "/", "app", "ssl-passthrough=true", policy))
		if got := get(appHost); got != "" {
			t.Errorf("with %s it gets %q", policy, got)
		}
	}
}

func TestMirrorGetsTheBodyAndHoldsNobodyUp(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	copies, release := make(chan string, 1), make(chan struct{})
	defer close(release)
	mirror := r.service("copy", func(_ http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		copies <- string(body)
		<-release
	})
	r.load(80, plainGateway, mirror, r.service("app", reporter("app")),
		httpRoute("a", "", "backendRefs: [{name: app, port: 80}], filters: [{type: RequestMirror, requestMirror: {backendRef: {name: copy, port: 80}}}]"))
	c := r.dial(viaTailnet)
	c.send("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 5\r\n\r\norder")
	if _, got := c.report(); got.Body != "order" || <-copies != "order" {
		t.Errorf("the backend got %+v", got)
	}
}

func TestAStageKeepsItsStateForAsLongAsItsRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stageUnder := func(prefix, token string) stage {
		api := rule("", prefix)
		api.Filters.KubeAPI = &exposure.KubeAPI{Token: token}
		r.route(api)
		for _, kept := range r.table.Load().stages {
			return kept
		}
		return nil
	}
	first := stageUnder("/", "a")
	if first == nil || stageUnder("/", "b") != first {
		t.Error("a change of its settings gave the rule a new stage")
	}
	if stageUnder("/other", "a") == first || stageUnder("/", "a") == first {
		t.Error("the stage outlasted its rule")
	}
}
