package serve

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

func TestSnippetsThatChangeHeaders(t *testing.T) {
	backend := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Powered-By", "app")
		if r.URL.Path == "/missing" {
			w.WriteHeader(http.StatusNotFound)
		}
		reporter("app")(w, r)
	}
	onEachKind(t, backend, []string{`configuration-snippet=
		proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection "upgrade";
		proxy_set_header l5d-dst-override $service_name.$namespace.svc:$service_port;
		proxy_set_header X-Path '$uri'; proxy_set_header X-User $http_tailscale_user_login; proxy_set_header Cookie "";
		more_set_headers "X-Id: $req_id" "X-Frame-Options: DENY"; more_clear_headers X-Powered-By;
		add_header X-Well yes; add_header X-Always yes always;`}, func(t *testing.T, r *rig) {
		_, got := r.dial(viaTailnet).get(appHost, "/a%0d%0aX-Evil:1", "Cookie: a\r\nTailscale-User-Login: forged\r\nX_User: forged\r\n")
		want := map[string]string{
			"L5d-Dst-Override": "app.default.svc:80", "X-Path": "/a%0D%0AX-Evil:1", "X-User": "user@example.com", "X_user": "", "Cookie": "", "X-Evil": "",
			"X-Scheme": "http", "X-Forwarded-Scheme": "http",
		}
		for name, value := range want {
			if got.Header.Get(name) != value {
				t.Errorf("the backend got %s: %q, want %q", name, got.Header.Get(name), value)
			}
		}
		if id := got.Header["X-Request-Id"]; len(id) != 1 || len(id[0]) != 32 {
			t.Errorf("the request's ID is %q", id)
		}
		for path, well := range map[string]string{"/": "yes", "/missing": ""} {
			h := r.ask(viaTailnet, "GET "+path, "X-Request-ID: mine\r\n").header
			if got := h.Get("X-Id") + h.Get("X-Frame-Options") + h.Get("X-Powered-By") + h.Get("X-Always") + h.Get("X-Well"); got != "mineDENYyes"+well {
				t.Errorf("%s is answered with %v", path, h)
			}
		}
	})
}

func TestHostsOfAnIngress(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app, api := r.service("app", reporter("app")), r.service("api", reporter("api"))
	r.load(80, app, ingress("app", "/", "app", "server-alias=old.test", "from-to-www-redirect=true"), ingress("admin", "/admin", "app", onlyCI))
	for url, want := range map[string]int{"old.test /": 200, "old.test /admin": 403, "www." + appHost + " /admin": 308, "new.test /": 404} {
		host, path, _ := strings.Cut(url, " ")
		if code, _ := r.dial(viaTailnet).get(host, path, ""); code != want {
			t.Errorf("%s gets %d, want %d", url, code, want)
		}
	}
	for _, c := range []struct {
		docs       []string
		path, want string
	}{
		{[]string{ingress("app", "/ui(/|$)", "app", "use-regex=true"), ingress("api", "/api/.*", "api")}, "/api/x", "api/api/x"},
		{[]string{ingress("app", "/ui/(.*)", "app", "rewrite-target=/$1"), ingress("api", "/api", "api")}, "/apiv2", "api/apiv2"},
		{[]string{ingress("app", "/?(.*)", "app", "use-regex=true"), ingress("api", "/admin", "api")}, "/admin/x", "api/admin/x"},
		{[]string{ingress("app", "/app", "app", "rewrite-target=/app/")}, "/app", "app/app/"},
		{[]string{ingress("app", "/app/", "app", "rewrite-target=/app/")}, "/app/x", "app/app/x"},
		{[]string{ingress("app", "/", "app", onlyCI, "use-regex=true"), ingress("api", "/pub", "api")}, "/public", ""},
	} {
		r.load(80, append(c.docs, app, api)...)
		if code, got := r.dial(viaTailnet).get(appHost, c.path, ""); got.Backend+got.Target != c.want {
			t.Errorf("%s gets %d from %s%s, want %s", c.path, code, got.Backend, got.Target, c.want)
		}
	}
}

func TestHSTSIsSentOnlyWhereARedirectIsOn(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app, pair := r.service("app", reporter("app")), supplied(t, appHost)
	headers := "{apiVersion: v1, kind: ConfigMap, metadata: {name: extra}, data: {x-price: $5}}"
	for settings, want := range map[string]string{"tsappliance.io/hsts=true ssl-redirect=true": "max-age=31536000", "tsappliance.io/hsts=true": "", "ssl-redirect=true": ""} {
		spec := r.translate(manifest.Options{}, app, headers, withTLS(ingress("app", "/", "app", append(strings.Fields(settings), "custom-headers=default/extra")...)))
		spec.Supplied = []exposure.Supplied{pair}
		r.compile(443, spec, exposure.Facts{})
		conn := tls.Client(r.dial(viaTailnet).Conn, &tls.Config{InsecureSkipVerify: true, ServerName: appHost})
		c := &rawConn{conn, t, bufio.NewReader(conn)}
		c.send("POST / HTTP/1.1\r\nHost: " + appHost + "\r\nContent-Length: 3\r\n" + inChunks + "\r\n\r\n0\r\n\r\n")
		if got := c.answer(); got.header.Get("Strict-Transport-Security") != want || got.header.Get("X-Price") != "$5" {
			t.Errorf("with %s, the answer has %v", settings, got.header)
		}
		if _, err := io.ReadAll(c.in); err != nil {
			t.Errorf("after a length beside chunks, the connection gives %v", err)
		}
	}
}

func TestAffinityHoldsBesideACanary(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	services := r.service("app", reporter("app")) + "\n---\n" + r.service("new", reporter("new"))
	canary := ingress("new", "/", "new", "canary=true", "canary-weight=50")
	for _, setting := range []string{"affinity=cookie", "upstream-hash-by=$http_x_key"} {
		r.load(80, services, canary, ingress("app", "/", "app", setting))
		reached := map[string]bool{}
		for i := range 40 {
			key := fmt.Sprintf("X-Key: %d\r\n", i)
			first := r.ask(viaTailnet, "GET /", key)
			body, err := io.ReadAll(first.body)
			must(t, err)
			cookie, _, _ := strings.Cut(first.header.Get("Set-Cookie"), ";")
			_, again := r.dial(viaTailnet).get(appHost, "/", key+"Cookie: "+cookie+"\r\n")
			reached[again.Backend] = true
			if !strings.Contains(string(body), `"Backend":"`+again.Backend+`"`) {
				t.Fatalf("with %s, a client has moved to %s", setting, again.Backend)
			}
		}
		if len(reached) != 2 {
			t.Errorf("with %s, only %v are reached", setting, reached)
		}
	}
}

func TestAHashKeepsToItsEndpoint(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	hashed := rule("", "/", startBackend(t, reporter("a")), startBackend(t, reporter("b")), startBackend(t, reporter("c")))
	hashed.Filters.Edits = &exposure.Edits{HashBy: exposure.VariableURI.Template()}
	r.route(hashed)
	c, reached := r.dial(viaTailnet), map[string]bool{}
	for i := range 60 {
		_, first := c.get("web", fmt.Sprint("/", i), "")
		if _, again := c.get("web", fmt.Sprint("/", i), ""); again.Backend != first.Backend {
			t.Fatalf("/%d went to %s and to %s", i, first.Backend, again.Backend)
		}
		reached[first.Backend] = true
	}
	if len(reached) != 3 {
		t.Errorf("only %v are reached", reached)
	}
}

func TestABackendThatRequiresHTTP1GetsIt(t *testing.T) {
	t.Parallel()
	backend := httptest.NewUnstartedServer(reporter("app"))
	backend.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	backend.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		_, err := io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
		if err != nil {
			return
		}
		framer := http2.NewFramer(conn, conn)
		for err = framer.WriteSettings(); err == nil; {
			var frame http2.Frame
			if frame, err = framer.ReadFrame(); err == nil && frame.Header().Type == http2.FrameData {
				err = framer.WriteRSTStream(frame.Header().StreamID, http2.ErrCodeHTTP11Required)
			}
		}
	}}
	backend.StartTLS()
	t.Cleanup(backend.Close)
	r := newRig(t)
	r.load(80, serviceAt("app", backend.Listener.Addr().String()), ingress("app", "/", "app", "backend-protocol=HTTPS"))
	if code, got := r.post("Content-Length: 4", "body"); got.Proto != "HTTP/1.1" || got.Body != "body" {
		t.Errorf("got %d, and the backend %+v", code, got)
	}
}

func TestAWebSocketsFieldsKeepTheirUsualSpelling(t *testing.T) {
	t.Parallel()
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer ln.Close()
	r := newRig(t)
	r.route(rule("", "/", ln.Addr().String()))
	c := r.dial(viaTailnet)
	c.send("GET / HTTP/1.1\r\nHost: web\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n\r\n")
	server, err := ln.Accept()
	must(t, err)
	defer server.Close()
	head := make([]byte, 4096)
	n, err := server.Read(head)
	must(t, err)
	if !strings.Contains(string(head[:n]), "Sec-WebSocket-Key: a") {
		t.Errorf("the backend got %s", head[:n])
	}
}

func TestWhatTheGatewayAPIAsksBeyondItsSuite(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Own", "a") })
	asGRPC := strings.NewReplacer("HTTPRoute", "GRPCRoute", "spec: {", "spec: {hostnames: ["+appHost+"], ").Replace
	r.load(80, plainGateway, asGRPC(httpRoute("rpc", "", "backendRefs: [{name: app, port: 80, kind: Other}]")))
	if got := r.ask(viaTailnet, "POST /a.B/C", ""); got.code != http.StatusServiceUnavailable {
		t.Errorf("a GRPCRoute with no valid backend answers %d", got.code)
	}
	cors := httpRoute("web", "", routeToApp+"filters: [{type: CORS, cors: {allowOrigins: ['https://a.test'], allowCredentials: true, exposeHeaders: ['*']}}]")
	cors = strings.Replace(cors, "spec: {", "spec: {hostnames: ["+appHost+"], ", 1)
	problems := r.load(80, app, plainGateway, cors, asGRPC(httpRoute("rpc", "", routeToApp)))
	if got := r.ask(viaTailnet, "GET /", "Origin: https://a.test\r\n").header.Get("Access-Control-Expose-Headers"); !strings.Contains(got, "X-Own") || strings.Contains(got, "*") {
		t.Errorf("with credentials, %q are exposed", got)
	}
	if !strings.Contains(problems, "grpcroute/default/rpc") || strings.Contains(problems, "httproute/") {
		t.Errorf("of an HTTPRoute and a younger GRPCRoute on one host, the Problems are %s", problems)
	}
}

func TestAnAliasHasTheGuardsOfItsHost(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	aliased, admin := ingress("app", "/", "app", "server-alias=old.test", "tsappliance.io/share-with=theirs"), ingress("admin", "/admin", "app", onlyCI)
	for name, guarding := range map[string]string{
		"another namespace's": inTheirs(admin),
		"a refused one":       inTheirs(ingress("admin", "/admin", "app", "auth-type=digest")),
		"a wildcard's":        strings.Replace(admin, appHost, "'*.example.com'", 1),
	} {
		problems := r.load(80, app, inTheirs(app), aliased, guarding)
		for _, host := range []string{appHost, "old.test"} {
			for path, want := range map[string]int{"/": 200, "/admin": 403} {
				if code, _ := r.dial(viaTailnet).get(host, path, ""); code != want {
					t.Errorf("%s: %s%s gets %d, want %d; the Problems are %s", name, host, path, code, want, problems)
				}
			}
		}
	}
}

func TestAServerSnippetNamesAnIngressThatItLeavesOut(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const snippet = "server-snippet=more_set_headers 'X-Frame-Options: DENY';"
	app := r.service("app", reporter("app"))
	for other, warns := range map[string]bool{"x=y": true, snippet: false} {
		problems := r.load(80, app, ingress("a", "/", "app", snippet), ingress("b", "/b", "app", other))
		if strings.Contains(problems, "the whole host") != warns {
			t.Errorf("beside %s, the Problems are %s", other, problems)
		}
	}
}
