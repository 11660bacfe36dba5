package serve

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// TestMain runs more tests at once than there may be cores, since most of them wait on the kernel's sockets.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "16"); err != nil { // the command line is read later, and wins
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

const (
	patience = 30 * time.Second
	fqdn     = "web.tail.ts.net"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig is a Server that is handed loopback connections.
type rig struct {
	*Server
	t    *testing.T
	ln   net.Listener
	logs *observer.ObservedLogs
	// who is nil for a peer that the tailnet has dropped.
	who atomic.Pointer[exposure.Identity]
}

func newRig(t *testing.T, tune ...func(*Options)) *rig {
	core, logs := observer.New(zap.DebugLevel)
	r := &rig{t: t, logs: logs}
	r.who.Store(&exposure.Identity{Node: "laptop", Login: "user@example.com"})
	opts := Options{
		Dialer: &backend.Dialer{Timeout: patience}, HeaderTimeout: patience, MaxRequests: 100, MaxRequestsPerClient: 100, Logger: zap.New(core),
		Identify: func(_, _ netip.Addr, _ []string) (exposure.Identity, bool) {
			if who := r.who.Load(); who != nil {
				return *who, true
			}
			return exposure.Identity{}, false
		},
	}
	for _, f := range tune {
		f(&opts)
	}
	var err error
	r.ln, err = net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	r.Server = New(opts)
	t.Cleanup(func() {
		r.Close()
		must(t, r.ln.Close())
	})
	return r
}

// testRule is a rule, and the addresses of its backend.
type testRule struct {
	exposure.Rule
	backend exposure.Backend
	addrs   []string
}

func rule(host, prefix string, backends ...string) testRule {
	match := exposure.Match{Kind: exposure.Prefix, Path: prefix}
	return testRule{Rule: exposure.Rule{Origin: exposure.Origin{Field: prefix}, Host: host, Match: match}, addrs: backends}
}

// route serves rules on the rig's port. Each without an Action proxies.
func (r *rig) route(rules ...testRule) {
	listener := exposure.PlannedListener{Port: addrPort(r.ln.Addr()).Port(), Open: true}
	pools := map[exposure.PoolID]*exposure.PlannedPool{}
	for _, rule := range rules {
		pool := &exposure.PlannedPool{ID: exposure.PoolID(rule.Host + rule.Match.Path)}
		for _, addr := range rule.addrs {
			pool.Addrs = append(pool.Addrs, netip.MustParseAddrPort(addr))
		}
		slices.SortFunc(pool.Addrs, netip.AddrPort.Compare)
		pools[pool.ID], rule.backend.Pool = pool, pool.ID
		if rule.Action == nil {
			rule.Action = exposure.ProxyTo(rule.backend)
		}
		listener.Rules = append(listener.Rules, exposure.PlannedRule{Rule: rule.Rule})
	}
	listener.Hosts = []exposure.PlannedHost{exposure.SharedHost(listener.Rules)}
	r.Apply(&exposure.Plan{Pools: pools, PlannedSite: exposure.PlannedSite{
		FQDN: fqdn, Aliases: []string{"web"}, Addrs: []netip.Addr{addrPort(r.ln.Addr()).Addr()}, Listeners: []exposure.PlannedListener{listener},
	}})
}

// rawConn is a client that writes requests byte for byte.
type rawConn struct {
	net.Conn
	t  *testing.T
	in *bufio.Reader
}

func (r *rig) dial(by via) *rawConn {
	r.t.Helper()
	near, err := net.Dial("tcp", r.ln.Addr().String())
	must(r.t, err)
	far, err := r.ln.Accept()
	must(r.t, err)
	must(r.t, near.SetDeadline(time.Now().Add(patience)))
	r.t.Cleanup(func() { _ = near.Close() })
	switch by {
	case viaFunnel:
		r.ServeFunnel(far, netip.MustParseAddrPort("203.0.113.7:1234"), addrPort(r.ln.Addr()).Port())
	case viaCluster:
		r.ServeCluster(far, Greeting{})
	default:
		r.ServeConn(far)
	}
	return &rawConn{near, r.t, bufio.NewReader(near)}
}

func (c *rawConn) send(text string) {
	c.t.Helper()
	must(c.t, c.SetDeadline(time.Now().Add(patience)))
	_, err := io.WriteString(c, text)
	must(c.t, err)
}

// answer is a response whose body is read on demand.
type answer struct {
	code   int
	header http.Header
	body   io.Reader
}

func (c *rawConn) answer() answer {
	c.t.Helper()
	resp, err := http.ReadResponse(c.in, nil) //nolint:bodyclose // the connection is closed with the test
	must(c.t, err)
	return answer{resp.StatusCode, resp.Header, resp.Body}
}

// seen is what a reporting backend got.
type seen struct {
	Backend, Target, Host, Proto, Body string
	Header                             http.Header
}

func (c *rawConn) get(host, target, headers string) (code int, s seen) {
	c.t.Helper()
	c.send(fmt.Sprintf("GET %s HTTP/1.1\r\nHost: %s\r\n%s\r\n", target, host, headers))
	return c.report()
}

func (c *rawConn) report() (code int, s seen) {
	c.t.Helper()
	a := c.answer()
	body, err := io.ReadAll(a.body)
	must(c.t, err)
	if a.code == http.StatusOK {
		must(c.t, json.Unmarshal(body, &s))
	}
	return a.code, s
}

func reporter(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_ = json.NewEncoder(w).Encode(seen{name, r.RequestURI, r.Host, r.Proto, string(body), r.Header})
	}
}

func startBackend(t *testing.T, h http.HandlerFunc) string {
	server := httptest.NewServer(h)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.Listener.Addr().String()
}
