package serve

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestNoSpellingEscapesItsRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	open := startBackend(t, reporter("open"))
	denied := rule(fqdn, "/admin")
	denied.Action = exposure.Deny{}
	r.route(rule(fqdn, "/", open), denied, rule(fqdn, "/missing"), rule("", "/", open))
	for want, targets := range map[int][]string{
		http.StatusForbidden: {"/admin", "/admin/", "/%61dmin", "/admin//x", "/admin/./x", "/admin?x", "http://WEB/admin"},
		http.StatusBadRequest: {
			"//admin", "/x/../admin", "/./admin", "/x/%2e%2E/admin", "/x/..%2fadmin", "/admin%2Fx", "/%2fadmin", `/x\..\admin`, "/admin%5cx",
			"/admin;x", "/x/..;/admin", "/;/admin", "/admin/../x", "/%2561dmin", "/admin%00", "/admin#x", "/x/%2e%2e/../admin", "/x%2fy/../admin",
			"//x/admin", `/\x/admin`, `/x/a%5cb/..\..\admin`, "/x/a;x%2Fy/..%2F..%2Fadmin",
		},
		http.StatusServiceUnavailable: {"/missing/x"},
		http.StatusOK:                 {"/administrator", "/Admin", "/x/admin", "/x?/../admin"},
	} {
		for _, target := range targets {
			if code, _ := r.dial(viaTailnet).get(fqdn, target, ""); code != want {
				t.Errorf("%s: %d, want %d", target, code, want)
			}
		}
	}
	for _, host := range []string{"web", "WEB.:80", "Web.Tail.TS.net.", fqdn + ":1:2", fqdn + ".."} {
		if code, _ := r.dial(viaTailnet).get(host, "/admin", ""); code == http.StatusOK {
			t.Errorf("Host %s reached the wider rule", host)
		}
	}
}

func TestRequestReachesTheBackendAsItWasSent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startBackend(t, reporter("b"))))
	c := r.dial(viaTailnet)
	for _, target := range []string{"/a%2fb%2Fc", "/a/../b", "//a//b", "/%7e%41", `/a|b"{c}^`, "/é", "/?", "/?a=1;b=%zz&&a", "/a;b=c"} {
		if code, got := c.get("Mixed.Case:8080", target, ""); code != http.StatusOK || got.Target != target || got.Host != "Mixed.Case:8080" {
			t.Errorf("%s: %d, and the backend saw %s%s", target, code, got.Host, got.Target)
		}
	}
}

const spoofed = "Tailscale-User-Login: root\r\ntailscale_user_name: root\r\nTAILSCALE.NODE.TAGS: tag:root\r\nTailscale-Funnel-Request: ?0\r\n" +
	"X_Forwarded_For: 1.1.1.1\r\nX-Forwarded-Proto: https\r\nForwarded: for=1.1.1.1\r\nX-Real-IP: 1.1.1.1\r\n" +
	"Connection: Tailscale-User-Login, X-Forwarded-For, Upgrade\r\nUpgrade: h2c\r\nTailscaled: kept\r\n"

func TestIdentityHeaders(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	published := rule("", "/", startBackend(t, reporter("b")))
	published.Reach.Funnel = []string{"/"}
	r.route(published)
	c := r.dial(viaTailnet)
	check := func(c *rawConn, want http.Header) {
		t.Helper()
		want["Tailscaled"], want["X-Forwarded-Host"] = []string{"kept"}, []string{"web"}
		want["X-Real-Ip"], want["X-Forwarded-Proto"] = want["X-Forwarded-For"], []string{"http"}
		want["X-Forwarded-Port"] = []string{fmt.Sprint(addrPort(r.ln.Addr()).Port())}
		_, got := c.get("web", "/", spoofed)
		want["X-Scheme"], want["X-Forwarded-Scheme"] = []string{"http"}, []string{"http"}
		got.Header.Del("X-Request-Id")
		if diff := cmp.Diff(want, got.Header); diff != "" {
			t.Error(diff)
		}
	}
	r.who.Store(&exposure.Identity{Node: "laptop", Login: "user@example.com", Name: "Ü\r\nX: y", Caps: `{"a.com/c":[]}`})
	check(c, http.Header{
		"X-Forwarded-For": {"127.0.0.1"}, "Tailscale-Node-Name": {"laptop"}, "Tailscale-App-Capabilities": {`{"a.com/c":[]}`},
		"Tailscale-User-Login": {"user@example.com"}, "Tailscale-User-Name": {"=?utf-8?q?=C3=9C=0D=0AX:_y?="},
		"Tailscale-Headers-Info": {"https://tailscale.com/s/serve-headers"},
	})
	check(r.dial(viaFunnel), http.Header{"X-Forwarded-For": {"203.0.113.7"}, "Tailscale-Funnel-Request": {"?1"}})
	r.who.Store(&exposure.Identity{Node: "laptop", Tags: "tag:a,tag:b"})
	check(c, http.Header{"X-Forwarded-For": {"127.0.0.1"}, "Tailscale-Node-Name": {"laptop"}, "Tailscale-Node-Tags": {"tag:a,tag:b"}})
	r.who.Store(nil)
	if code, _ := c.get("web", "/", ""); code != http.StatusForbidden {
		t.Errorf("a dropped peer got %d", code)
	}
}

func TestFunnelReachesOnlyWhatIsPublished(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b := startBackend(t, reporter("b"))
	published := rule("", "/", b)
	published.Reach.Funnel = []string{"/hooks"}
	r.route(published, rule(fqdn, "/hooks/private", b), rule("other.example.com", "/", b))
	for _, c := range []struct {
		host, target string
		want         int
	}{
		{fqdn, "/hooks/x", http.StatusOK},
		{fqdn, "/", http.StatusNotFound}, {fqdn, "/hooksx", http.StatusNotFound}, {fqdn, "/hooks/../x", http.StatusNotFound},
		{fqdn, "/hooks/%2e%2e/x", http.StatusNotFound}, {fqdn, "/hooks/private", http.StatusNotFound}, {fqdn, "/hooks//private", http.StatusNotFound},
		{"other.example.com", "/hooks", http.StatusNotFound}, {"unknown", "/hooks/private", http.StatusNotFound},
		{fqdn, "http://other.example.com/hooks", http.StatusNotFound},
	} {
		if code, _ := r.dial(viaFunnel).get(c.host, c.target, ""); code != c.want {
			t.Errorf("%s %s: %d, want %d", c.host, c.target, code, c.want)
		}
	}
}

func TestRedirectNamesOnlyOurHosts(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	own, anyHost := rule("a.example.com", "/").Rule, rule("", "/").Rule
	own.Action, anyHost.Action = exposure.ToHTTPS{}, exposure.ToHTTPS{}
	spec := exposure.Spec{Node: exposure.Node{Hostname: "web"}, Supplied: []exposure.Supplied{supplied(t, fqdn, own.Host)}}
	secure := exposure.Rule{Match: anyHost.Match, Action: exposure.Respond{}}
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{
		{Port: 80, Kind: exposure.KindHTTP, Rules: []exposure.Rule{own, anyHost}},
		{Port: 443, Kind: exposure.KindHTTPS, Rules: []exposure.Rule{secure}},
	}})
	r.compile(80, spec, exposure.Facts{})
	for host, want := range map[string]string{"web:80": fqdn, "100.64.0.1": fqdn, "evil.example": fqdn, "A.example.com": "a.example.com"} {
		c := r.dial(viaTailnet)
		c.send("GET /a%2fb?c=d HTTP/1.1\r\nHost: " + host + "\r\n\r\n")
		if a := c.answer(); a.code != http.StatusMovedPermanently || a.header.Get("Location") != "https://"+want+"/a%2fb?c=d" {
			t.Errorf("%s: %d to %s", host, a.code, a.header.Get("Location"))
		}
	}
}

func TestHeaderLimits(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.route(rule("", "/", startBackend(t, reporter("b"))))
	for size, want := range map[int]int{maxHeaderBytes - 100: http.StatusOK, maxHeaderBytes + 5000: http.StatusRequestHeaderFieldsTooLarge} {
		if code, _ := r.dial(viaTailnet).get("web", "/", "Big: "+strings.Repeat("x", size)+"\r\n"); code != want {
			t.Errorf("%d bytes of header: %d, want %d", size, code, want)
		}
	}
}

func TestSlowHeadersAreCutOff(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const timeout = 5 * time.Second
		r := newRig(t, func(o *Options) { o.HeaderTimeout = timeout })
		r.route(rule("", "/"))
		near, far := net.Pipe()
		defer near.Close()
		r.ServeConn(pipeAt{far, r.ln.Addr()})
		start, slow := time.Now(), &rawConn{Conn: near, t: t}
		slow.send("GET / HTTP/1.1\r\nHost: web\r\n")
		if _, err := io.ReadAll(slow); err != nil || time.Since(start) != timeout {
			t.Errorf("slow headers ended after %v, with %v", time.Since(start), err)
		}
	})
}

func TestAccessLogAndMetrics(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *Options) {
		o.AccessLog = new(atomic.Bool)
		o.AccessLog.Store(true)
	})
	r.route(rule("", "/a", startBackend(t, reporter("b"))))
	c := r.dial(viaTailnet)
	c.get("web", "/a/b?token=hush", "")
	c.get("web", "/made-up", "") // a connection's requests are recorded in order
	fields := r.logs.FilterMessage("request").All()[0].ContextMap()
	if fields["path"] != "/a/b" || fields["user"] != "user@example.com" || fields["status"] != int64(http.StatusOK) {
		t.Errorf("logged %v", fields)
	}
	if got := testutil.ToFloat64(r.metrics.requests.WithLabelValues("/a", "2xx")); got != 1 {
		t.Errorf("%v requests were counted", got)
	}
	r.route()
	if series := testutil.CollectAndCount(r.metrics.requests); series != len(resourceMetrics{}.byClass)+1 { // and one for the abandoned
		t.Errorf("%d series are left, want only those of unrouted requests", series)
	}
}
