package serve

import (
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// users has one user for each kind of hash. Other programs made them, of the password "secret".
const users = `{apiVersion: v1, kind: Secret, metadata: {name: users}, stringData: {auth: "# all of us\r\n\r\nmd5:$apr1$lu5Lrzjg$53gWBhXTfScg1OWQZkzrp/\r\n` +
	`sha512:$6$abcdefgh$ltjgWl6579NluT/Vi1nwEvcil.G5Nbc4NiXZaNGStk8PSwGfQv72N2CKPPrVACtLtip/cZ/1GM/O6IND4WQhG.\r\n` +
	`sha:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=\r\n` +
	`bcrypt:$2y$05$abcdefghijklmnopqrstuuOQiyCxlgf/oeuTqixKmWdcYUh4Hjl0a\r\n"}}`

var withPassword = []string{"auth-type=basic", "auth-secret=users"}

func login(user, password string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password)) + "\r\n"
}

func TestPolicies(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(opts *Options) {
		opts.Identify = func(_, _ netip.Addr, caps []string) (exposure.Identity, bool) {
			who := exposure.Identity{Login: "User@example.com", Addrs: [2]netip.Addr{1: netip.MustParseAddr("fd7a:115c:a1e0::9")}}
			if len(caps) > 0 {
				who.Caps = "{}"
			}
			if slices.Contains(caps, "example.com/cap/held") {
				who.Caps = `{"example.com/cap/held":[]}`
			}
			return who, true
		}
	})
	app := r.service("app", reporter("app"))
	const onPod = "tailscale.com/experimental-forward-cluster-traffic-via-ingress=true"
	for _, c := range []struct {
		annotations []string
		by          via
		headers     string
		want        int
	}{
		{[]string{"whitelist-source-range=10.0.0.0/8, 127.0.0.1"}, viaTailnet, "", 200},
		{[]string{"allowlist-source-range=10.0.0.0/8"}, viaTailnet, "X-Forwarded-For: 10.0.0.1\r\n", 403},
		{[]string{"allowlist-source-range=127.0.0.0/8", "denylist-source-range=127.0.0.1/32"}, viaTailnet, "", 403},
		{[]string{"denylist-source-range=fd7a:115c:a1e0::9"}, viaTailnet, "", 403},
		{[]string{"denylist-source-range=fd7a:115c:a1e0::8"}, viaTailnet, "", 200},
		{[]string{"allowlist-source-range=,"}, viaTailnet, "", 403},
		{[]string{"allowlist-source-range=127.0.0.0/8, lan"}, viaTailnet, "", 403},
		{[]string{"tsappliance.io/allow=tag:ci, user@example.com"}, viaTailnet, "", 200},
		{[]string{"tsappliance.io/allow=tag:ci, other@example.com"}, viaTailnet, "Tailscale-User-Login: other@example.com\r\n", 403},
		{[]string{"tsappliance.io/allow=cap:example.com/cap/held"}, viaTailnet, "", 200},
		{[]string{"tsappliance.io/allow=cap:example.com/cap/other"}, viaTailnet, "", 403},
		{[]string{"tsappliance.io/allow=group:admins"}, viaTailnet, "", 403},
		{[]string{"tsappliance.io/allow="}, viaTailnet, "", 403},
		{[]string{onPod}, viaCluster, "", 200},
		{[]string{onPod, "tsappliance.io/allow=user@example.com"}, viaCluster, "", 403},
		{withPassword, viaTailnet, "", 401},
		{withPassword, viaTailnet, login("md5", "secret"), 200},
		{withPassword, viaTailnet, login("md5", "wrong"), 401},
		{withPassword, viaTailnet, login("sha512", "secret"), 200},
		{withPassword, viaTailnet, login("sha", "secret"), 200},
		{withPassword, viaTailnet, login("bcrypt", "secret"), 200},
		{withPassword, viaTailnet, login("nobody", ""), 401},
		{[]string{"auth-type=basic", "auth-secret=missing"}, viaTailnet, login("md5", "secret"), 403},
		{[]string{"auth-type=digest", "auth-secret=users"}, viaTailnet, login("md5", "secret"), 403},
		{[]string{"auth-url=http://127.0.0.1:1/check"}, viaTailnet, "", 500},
		{[]string{"auth-url=http://$arg_host/check"}, viaTailnet, "", 403},
		{[]string{"auth-url=http://$host/check"}, viaTailnet, "", 500},
		{append(withPassword, "auth-snippet=allow all;"), viaTailnet, login("md5", "secret"), 403},
	} {
		problems := r.load(80, app, users, ingress("a", "/", "app", c.annotations...))
		if got := r.ask(c.by, "GET /", c.headers); got.code != c.want || c.want == 401 && got.header.Get("WWW-Authenticate") == "" {
			t.Errorf("with %s and %q: got %d, want %d; the Problems are %s", c.annotations, c.headers, got.code, c.want, problems)
		}
	}
}

func TestThePasswordStaysWithUs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.load(80, r.service("app", reporter("app")), users, ingress("a", "/", "app", withPassword...))
	if code, got := r.dial(viaTailnet).get(appHost, "/", login("sha", "secret")); code != 200 || got.Header["Authorization"] != nil {
		t.Errorf("got %d, and the backend got %v", code, got.Header)
	}
}

func TestNoOpenRuleGetsWhatAPolicyWasMeantFor(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	const closed, patterns, toApp = "tsappliance.io/allow=tag:ci", "use-regex=true", "backendRefs: [{name: app, port: 80}], "
	for _, c := range []struct {
		open, guarded, path string
	}{
		{ingress("open", "/(.*)", "app", patterns), ingress("closed", "/adm/(?!pub).*", "app", closed, patterns), "/adm/x"},
		{ingress("open", "/", "app"), ingress("closed", "/(admin|api)", "app", closed), "/admin"},
		{ingress("open", "/", "app"), ingress("closed", "/a/x|/admin", "app", closed), "/admin"},
		{ingress("open", "/", "app", patterns), ingress("closed", "/admin/.+", "app", closed), "/admin/x"},
		{ingress("open", "/", "app", patterns), ingress("closed", "/secret", "app", closed), "/SECRET.php"},
		{httpRoute("open", "", toApp), httpRoute("closed", "tsappliance.io/allow: tag:ci", toApp+`matches: [{path: {type: RegularExpression, value: "/admin/(?!pub).*"}}]`), "/admin/x"},
	} {
		docs := []string{app, c.open, c.guarded}
		if strings.Contains(c.open, "HTTPRoute") {
			docs = append(docs, plainGateway)
		}
		problems := r.load(80, docs...)
		if got := r.ask(viaTailnet, "GET "+c.path, ""); got.code != 403 {
			t.Errorf("%s gets %d under %s; the Problems are %s", c.path, got.code, c.guarded, problems)
		}
	}
}

func TestForwardAuth(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	check := func(w http.ResponseWriter, req *http.Request) {
		switch cookie := req.Header.Get("Cookie"); {
		case req.URL.Path != "/oauth2/auth" || req.Header.Get("X-Original-Url") != "http://"+appHost+"/a?b=c" || req.Header["X-User"] != nil:
			w.WriteHeader(http.StatusTeapot)
		case cookie == "":
			w.WriteHeader(http.StatusUnauthorized)
		case cookie == "banned":
			w.WriteHeader(http.StatusForbidden)
		case cookie == "moved":
			w.WriteHeader(http.StatusFound)
		default:
			w.Header().Set("X-User", cookie)
			w.Header().Set("X-Unasked", "1")
		}
	}
	addr := startBackend(t, check)
	for _, host := range []string{addr, "$host"} {
		r.load(80, r.service("app", reporter("app")), serviceAt("auth", addr), ingress("auth", "/oauth2", "auth"), ingress("a", "/", "app",
			"auth-url=http://"+host+"/oauth2/auth", "auth-signin=https://$host/oauth2/start", "auth-response-headers=X-User, X-Groups"))
		const forged = "X-User: root\r\nX_Groups: admin\r\nX-Original-URL: /public\r\nConnection: X-User\r\n"
		code, got := r.dial(viaTailnet).get(appHost, "/a?b=c", forged+"Cookie: ann\r\n")
		if h := got.Header; code != 200 || fmt.Sprint(h["X-User"]) != "[ann]" || h["X_groups"] != nil || h["X-Unasked"] != nil {
			t.Errorf("through %s: got %d, and the backend %v", host, code, h)
		}
		for headers, want := range map[string]string{
			forged: "302 https://" + appHost + "/oauth2/start?rd=" + url.QueryEscape("http://"+appHost+"/a?b=c"), "Cookie: banned\r\n": "403 ", "Cookie: moved\r\n": "500 ",
		} {
			if a := r.ask(viaTailnet, "GET /a?b=c", headers); fmt.Sprint(a.code, " ", a.header.Get("Location")) != want {
				t.Errorf("through %s, with %q: got %d %v, want %s", host, headers, a.code, a.header, want)
			}
		}
	}
}

func TestTighteningEndsTheStreamsThatItNoLongerAdmits(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ticks, ended := make(chan struct{}), make(chan struct{}, 1)
	app := r.service("app", func(w http.ResponseWriter, req *http.Request) {
		defer func() { ended <- struct{}{} }()
		for {
			_, _ = io.WriteString(w, ".")
			w.(http.Flusher).Flush()
			select {
			case <-ticks:
			case <-req.Context().Done():
				return
			}
		}
	})
	otherPassword := `{apiVersion: v1, kind: Secret, metadata: {name: other}, stringData: {auth: "md5:{SHA}2jmj7l5rSw0yVb/vlWAYkK/YBwk="}}`
	for tightened, ends := range map[string]bool{
		"tsappliance.io/allow=user@example.com": false, "tsappliance.io/allow=tag:ci": true, "denylist-source-range=127.0.0.0/8": true,
		"auth-realm=Ours": false, "auth-secret=other": true, "auth-url=http://127.0.0.1:1/": true,
	} {
		r.load(80, app, users, ingress("a", "/", "app", withPassword...))
		body := r.ask(viaTailnet, "GET /", login("md5", "secret")).body
		_, err := body.Read(make([]byte, 1))
		must(t, err)
		now := []string{"auth-type=basic", tightened}
		if !strings.HasPrefix(tightened, "auth-secret") {
			now = append(now, "auth-secret=users")
		}
		r.load(80, app, users, otherPassword, ingress("a", "/", "app", now...))
		if !ends {
			ticks <- struct{}{}
		}
		if _, err := body.Read(make([]byte, 1)); (err != nil) != ends {
			t.Errorf("after %s the stream gives %v", tightened, err)
		}
		r.load(80)
		<-ended
	}
}

// slowReadings returns what a path means to each server that does some of these things, in this order.
func slowReadings(raw string) []string {
	unescape := func(p string) string {
		return regexp.MustCompile(`%[0-9a-fA-F]{2}`).ReplaceAllStringFunc(p, func(escape string) string {
			decoded, _ := url.PathUnescape(escape)
			return decoded
		})
	}
	all := []string{raw}
	for _, habit := range []func(string) string{
		unescape, unescape,
		func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
		func(p string) string { return regexp.MustCompile(`;[^/]*`).ReplaceAllString(p, "") },
		path.Clean,
	} {
		for _, before := range all {
			all = append(all, habit(before))
		}
	}
	return all
}

func TestNoSpellingGetsPastAPolicy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	app := r.service("app", reporter("app"))
	const toApp = "backendRefs: [{name: app, port: 80}], "
	pieces := strings.Fields(`/ / / // /admin /admin admin /pub /pub pub /x .. .. . %2e %2E%2e %252e %2f %2F %252f %5c \ ; ;a=b %3b %61dmin %0d%0a %20 &a=b`)
	random := rand.New(rand.NewPCG(1, 2))
	for name, docs := range map[string][]string{
		"prefixes": {ingress("open", "/", "app"), ingress("closed", "/admin", "app", "tsappliance.io/allow=tag:ci")},
		"patterns": {
			ingress("open", "/", "app"), ingress("closed", "/admin", "app", "tsappliance.io/allow=tag:ci"),
			ingress("moved", "/pub(.*)", "app", "rewrite-target=/static/$1", "upstream-vhost=moved"),
		},
		"routes": {
			plainGateway, httpRoute("open", "", toApp), httpRoute("closed", "tsappliance.io/allow: tag:ci", toApp+"matches: [{path: {value: /admin}}]"),
			httpRoute("moved", "", toApp+`matches: [{path: {value: /pub}}],
filters: [{type: URLRewrite, urlRewrite: {hostname: moved, path: {type: ReplacePrefixMatch, replacePrefixMatch: /static}}}]`),
		},
	} {
		if problems := r.load(80, append(docs, app)...); problems != "[]" {
			t.Fatal(problems)
		}
		c, codes := r.dial(viaTailnet), map[int]int{}
		for range 4000 {
			asked := "/"
			for range 1 + random.IntN(6) {
				asked += pieces[random.IntN(len(pieces))]
			}
			asked = asked[random.IntN(2)*strings.Count(asked[:2], "//"):]
			code, got := c.get(appHost, asked, "")
			codes[code]++
			for _, reading := range slowReadings(got.Target) {
				if exposure.UnderPrefix(reading, "/admin") || got.Host == "moved" && !exposure.UnderPrefix(reading, "/static") {
					t.Fatalf("%s: %s reaches the backend as %s, which may mean %s", name, asked, got.Target, reading)
				}
			}
		}
		if codes[200] < 1000 || codes[400] < 100 || codes[403] < 10 {
			t.Errorf("%s: the answers are too one-sided to show anything: %v", name, codes)
		}
	}
}
