package serve

import (
	"cmp"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// spread counts which backends answer some requests.
func spread(c *rawConn, requests int, headers string) map[string]int {
	c.t.Helper()
	counts := map[string]int{}
	for range requests {
		code, got := c.get("web", "/", headers)
		counts[cmp.Or(got.Backend, strconv.Itoa(code))]++
	}
	return counts
}

func TestRequestsFollowTheEndpoints(t *testing.T) {
	r := newRig(t)
	var open atomic.Int32
	leaving := httptest.NewUnstartedServer(reporter("leaving"))
	leaving.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		open.Add(map[http.ConnState]int32{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	leaving.Start()
	defer leaving.Close()
	var staying []string
	for i := range 9 {
		staying = append(staying, startBackend(t, reporter(strconv.Itoa(i))))
	}
	r.route(rule("", "/", append(staying, leaving.Listener.Addr().String())...))
	c := r.dial(viaTailnet)
	if got := spread(c, 300, ""); len(got) != 10 {
		t.Errorf("the requests reached %v", got)
	}
	r.route(rule("", "/", staying...))
	if got := spread(c, 300, ""); len(got) != 9 || got["leaving"] > 0 {
		t.Errorf("after one has left, the requests reached %v", got)
	}
	waitFor(t, "its idle connections to close", func() bool { return open.Load() == 0 })
}

func TestTheLessBusyEndpointIsChosen(t *testing.T) {
	r := newRig(t)
	busy, free := startBackend(t, echoStream), startBackend(t, reporter("free"))
	r.route(rule("", "/", busy))
	r.openStream("/")
	r.route(rule("", "/", busy, free))
	if got := spread(r.dial(viaTailnet), 50, ""); got["free"] != 50 {
		t.Errorf("the requests reached %v", got)
	}
}

func TestACookieKeepsABrowserOnItsEndpoint(t *testing.T) {
	r := newRig(t)
	sticky := rule("", "/", startBackend(t, reporter("a")), startBackend(t, reporter("b")))
	sticky.backend.Cookie = exposure.AffinityCookie{Name: "route", Path: "/", MaxAge: 60}
	r.route(sticky)
	c := r.dial(viaTailnet)
	setCookie := func(sent string) string {
		c.send("GET / HTTP/1.1\r\nHost: web\r\nCookie: " + sent + "\r\n\r\n")
		a := c.answer()
		_, err := io.Copy(io.Discard, a.body)
		must(t, err)
		return a.header.Get("Set-Cookie")
	}
	cookie, attributes, _ := strings.Cut(setCookie("route=stale"), "; ")
	if attributes != "Path=/; Max-Age=60; HttpOnly" || setCookie(cookie) != "" {
		t.Errorf("the cookie is %q with %q, or it is set again", cookie, attributes)
	}
	if got := spread(c, 50, "Cookie: "+cookie+"\r\n"); len(got) != 1 {
		t.Errorf("the requests reached %v", got)
	}
}

// freezer is a listener whose connections can be made to stand still, as a stopped process's do.
type freezer struct {
	net.Listener
	frozen sync.RWMutex
}

func (f *freezer) Accept() (net.Conn, error) {
	conn, err := f.Listener.Accept()
	return frozenConn{conn, f}, err
}

type frozenConn struct {
	net.Conn
	by *freezer
}

func (c frozenConn) Write(b []byte) (int, error) {
	c.by.frozen.RLock()
	defer c.by.frozen.RUnlock()
	return c.Conn.Write(b)
}

func TestASilentEndpointIsAvoidedAndBroughtBack(t *testing.T) {
	r := newRig(t)
	server := httptest.NewUnstartedServer(reporter("silent"))
	ln := &freezer{Listener: server.Listener}
	server.Listener = ln
	server.Start()
	defer server.Close()
	addr, health := netip.MustParseAddrPort(ln.Addr().String()), r.opts.Dialer.Health()
	r.route(rule("", "/", addr.String()))
	ln.frozen.Lock()
	thaw := sync.OnceFunc(ln.frozen.Unlock)
	defer thaw()
	stuck := r.dial(viaTailnet)
	stuck.send("GET / HTTP/1.1\r\nHost: web\r\n\r\n")
	waitFor(t, "the request to be sent", func() bool { return len(r.inFlight.list()) == 1 })
	r.route(rule("", "/", addr.String(), startBackend(t, reporter("well"))))

	waitFor(t, "the endpoint to be avoided", func() bool { return health.Avoided(addr) })
	if _, got := stuck.report(); got.Backend != "well" {
		t.Errorf("the request that was waiting got %+v", got)
	}
	if got := spread(stuck, 50, ""); got["well"] != 50 {
		t.Errorf("the requests reached %v", got)
	}
	thaw()
	waitFor(t, "it to be used again", func() bool { return spread(stuck, 1, "")["silent"] == 1 })
}
