package serve

import (
	"cmp"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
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
	t.Parallel()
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
	t.Parallel()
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
	t.Parallel()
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
