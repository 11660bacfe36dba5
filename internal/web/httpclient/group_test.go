package httpclient

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const patience = 30 * time.Second

// startClient runs one that judges its endpoints ten times as quickly as usual.
func startClient(t *testing.T) *Client {
	c := New(&backend.Dialer{Timeout: patience}, limit.Unlimited())
	c.pace = pace{usualPace.tick / 10, usualPace.probeTimeout / 10, usualPace.stuckAfter / 10}
	var running sync.WaitGroup
	running.Go(func() { c.Run(t.Context()) })
	t.Cleanup(func() {
		running.Wait()
		c.Keep(nil)
	})
	return c
}

func (c *Client) groupOf(servers ...*httptest.Server) *Group {
	pool := new(exposure.PlannedPool)
	for _, server := range servers {
		pool.Addrs = append(pool.Addrs, addrOf(server))
	}
	slices.SortFunc(pool.Addrs, netip.AddrPort.Compare)
	return c.Group(exposure.Backend{}, pool)
}

func addrOf(server *httptest.Server) netip.AddrPort {
	return netip.MustParseAddrPort(server.Listener.Addr().String())
}

func says(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) }
}

func startServer(t *testing.T, h http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server
}

func newCall(method string) *Call {
	return &Call{Request: &http.Request{Method: method, Host: "app"}, Target: "/", Session: new(Session), Listener: deaf{}}
}

// answerTo returns the body of the answer, or the error.
func answerTo(g *Group, call *Call) string {
	defer call.Session.Close()
	defer call.Finish()
	if err := g.Do(call); err != nil {
		return "error: " + err.Error()
	}
	body, err := io.ReadAll(call)
	if err != nil {
		return "error: " + err.Error()
	}
	return string(body)
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func TestARequestArrivesAsItWasGiven(t *testing.T) {
	t.Parallel()
	g := startClient(t).groupOf(startServer(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintln(w, r.Method, r.Host, r.RequestURI, r.Header["Own"], r.Header["Added"], r.ContentLength, string(body))
	}))
	for _, length := range []int64{4, -1} {
		call := newCall(http.MethodPut)
		call.Target, call.Fields, call.Body = "/a%2Fb?c=%zz", []Field{{"Added", "1"}}, strings.NewReader("body")
		call.Request.Header, call.Request.ContentLength = http.Header{"Own": {"a", "b"}}, length
		if got, want := answerTo(g, call), fmt.Sprintln("PUT app /a%2Fb?c=%zz [a b] [1]", length, "body"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOnlyASafeRequestIsSentAgain(t *testing.T) {
	t.Parallel()
	for method, want := range map[string]int32{http.MethodGet: 2, http.MethodPost: 1} {
		var got atomic.Int32
		g := startClient(t).groupOf(startServer(t, func(http.ResponseWriter, *http.Request) {
			got.Add(1)
			panic(http.ErrAbortHandler)
		}))
		if answer := answerTo(g, newCall(method)); !strings.HasPrefix(answer, "error") || got.Load() != want {
			t.Errorf("%s was sent %d times, want %d; the answer is %q", method, got.Load(), want, answer)
		}
	}
}

func TestATokenLeadsBackToItsEndpoint(t *testing.T) {
	t.Parallel()
	g := startClient(t).groupOf(startServer(t, says("a")), startServer(t, says("b")))
	for _, e := range g.members.Load().endpoints {
		answers := map[string]bool{}
		for range 20 {
			call := newCall(http.MethodGet)
			call.Token = e.token
			answers[answerTo(g, call)] = true
		}
		if len(answers) != 1 || !answers["a"] && !answers["b"] {
			t.Errorf("one token gave %v", answers)
		}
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
	t.Parallel()
	c := startClient(t)
	silent := httptest.NewUnstartedServer(says("silent"))
	ln := &freezer{Listener: silent.Listener}
	silent.Listener = ln
	silent.Start()
	defer silent.Close()
	g := c.groupOf(silent)
	ln.frozen.Lock()
	thaw := sync.OnceFunc(ln.frozen.Unlock)
	defer thaw()
	stuck := make(chan string, 1)
	go func() { stuck <- answerTo(g, newCall(http.MethodGet)) }()
	waitFor(t, "the request to be sent", func() bool { return g.members.Load().endpoints[0].waiting.Load() == 1 })
	c.groupOf(silent, startServer(t, says("well")))

	waitFor(t, "the endpoint to be avoided", func() bool { return c.dialer.Health().Avoided(addrOf(silent)) })
	waitFor(t, "the request to be moved", func() bool { return len(stuck) == 1 })
	if got := <-stuck; got != "well" {
		t.Errorf("the request that was waiting got %q", got)
	}
	for range 50 {
		if got := answerTo(g, newCall(http.MethodGet)); got != "well" {
			t.Fatalf("a later request got %q", got)
		}
	}
	thaw()
	waitFor(t, "it to be used again", func() bool { return answerTo(g, newCall(http.MethodGet)) == "silent" })
}
