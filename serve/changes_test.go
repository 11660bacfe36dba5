package serve

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

// The ports of planOfEveryKind, and the name that is passed through.
const (
	plainPort, securePort, terminatedPort, rawPort = 80, 443, 8443, 10000
	passedHost                                     = "passed.example.com"
)

var ownAddr = netip.MustParseAddr("100.64.0.1")

// planOfEveryKind names its Pools after version, so that no two versions share one.
func planOfEveryKind(version string, pair exposure.KeyPair, plain, secure netip.AddrPort) *exposure.Plan {
	pools := map[exposure.PoolID]*exposure.PlannedPool{}
	to := func(name string, addr netip.AddrPort) exposure.Backend {
		id := exposure.PoolID(name + version)
		pools[id] = &exposure.PlannedPool{ID: id, Addrs: []netip.AddrPort{addr}}
		return exposure.Backend{Pool: id}
	}
	public := exposure.Reach{Funnel: []string{"/"}, Cluster: true}
	web := exposure.Rule{Match: exposure.Match{Kind: exposure.Prefix, Path: "/"}, Action: exposure.ProxyTo(to("web", plain)), Reach: public}
	web.Filters.Edits = &exposure.Edits{Mirrors: []exposure.Mirror{{Backend: to("mirror", plain), Share: 1}}}
	stream := func(s exposure.Stream, backend exposure.Backend) []exposure.PlannedStream {
		s.Reach, s.Backends = public, []exposure.Backend{backend}
		return []exposure.PlannedStream{{Stream: s}}
	}
	rules := []exposure.PlannedRule{{Rule: web}}
	hosts := func(rules []exposure.PlannedRule, named ...exposure.PlannedStream) []exposure.PlannedHost {
		shared := exposure.SharedHost(rules)
		shared.Streams = named
		return []exposure.PlannedHost{shared}
	}
	return &exposure.Plan{Pools: pools, PlannedSite: exposure.PlannedSite{
		FQDN: fqdn, Addrs: []netip.Addr{ownAddr}, Certificates: map[string]exposure.KeyPair{fqdn: pair},
		Listeners: []exposure.PlannedListener{
			{Port: plainPort, Open: true, Hosts: hosts(rules)},
			{Port: securePort, Open: true, TLS: true, Hosts: hosts(rules, stream(exposure.Stream{Host: passedHost}, to("passed", secure))...)},
			{Port: terminatedPort, Open: true, TLS: true, Hosts: hosts(nil), Streams: stream(exposure.Stream{TerminateTLS: true}, to("terminated", plain))},
			{Port: rawPort, Open: true, Hosts: hosts(nil), Streams: stream(exposure.Stream{}, to("raw", plain))},
		},
	}}
}

// everyKind starts the backends, and returns a function that makes the Plans.
func everyKind(t *testing.T) func(version string) *exposure.Plan {
	ca, err := pki.NewAuthority("test")
	must(t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), fqdn)
	must(t, err)
	pair := exposure.KeyPair{Cert: string(cert.CertPEM), Key: string(cert.KeyPEM)}
	plain := netip.MustParseAddrPort(startBackend(t, countBody))
	secure := httptest.NewTLSServer(http.HandlerFunc(countBody))
	t.Cleanup(secure.Close)
	return func(version string) *exposure.Plan {
		return planOfEveryKind(version, pair, plain, addrPort(secure.Listener.Addr()))
	}
}

// kind is a way to connect.
type kind struct {
	by   via
	port uint16
	// serverName is set for TLS.
	serverName string
}

var kinds = []kind{
	{viaTailnet, plainPort, ""}, {viaCluster, plainPort, ""}, {viaTailnet, securePort, fqdn}, {viaFunnel, securePort, fqdn},
	{viaTailnet, securePort, passedHost}, {viaTailnet, terminatedPort, fqdn}, {viaFunnel, terminatedPort, fqdn}, {viaFunnel, rawPort, ""},
}

// acceptedConn is the server's end of a client's connection. It calls beforeRead before each read.
type acceptedConn struct {
	net.Conn
	port       uint16
	beforeRead func()
}

func (c acceptedConn) LocalAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ownAddr, c.port))
}

func (c acceptedConn) Read(b []byte) (int, error) {
	c.beforeRead()
	return c.Conn.Read(b)
}

// answers makes one request on a new connection, and reports whether the backend has answered it.
func (r *rig) answers(k kind, beforeRead func()) bool {
	near, err := net.Dial("tcp", r.ln.Addr().String())
	must(r.t, err)
	defer near.Close()
	must(r.t, near.SetDeadline(time.Now().Add(patience)))
	far, err := r.ln.Accept()
	must(r.t, err)
	switch accepted := (acceptedConn{far, k.port, beforeRead}); k.by {
	case viaFunnel:
		r.ServeFunnel(accepted, netip.MustParseAddrPort("203.0.113.7:1234"), k.port)
	case viaCluster:
		r.ServeCluster(accepted, Greeting{})
	default:
		r.ServeConn(accepted)
	}
	if k.serverName != "" {
		near = tls.Client(near, &tls.Config{ServerName: k.serverName, InsecureSkipVerify: true})
	}
	_, _ = io.WriteString(near, "POST / HTTP/1.1\r\nHost: "+fqdn+"\r\nConnection: close\r\n"+shortBody) // a failure shows in the read
	answer, _ := io.ReadAll(near)
	return strings.HasSuffix(string(answer), "\r\n\r\n2")
}

func TestBackendsMayChangeUnderNewConnections(t *testing.T) {
	t.Parallel()
	r, planOf := newRig(t), everyKind(t)
	plans := []*exposure.Plan{planOf("a"), planOf("b")}
	r.Apply(plans[0])
	var done atomic.Bool
	var editing sync.WaitGroup
	defer editing.Wait()
	defer done.Store(true)
	editing.Go(func() {
		for i := 0; !done.Load(); i++ {
			r.Apply(plans[i%2])
		}
	})
	for range 40 {
		for _, k := range kinds {
			if !r.answers(k, func() {}) {
				t.Fatalf("%+v got no answer", k)
			}
		}
	}
}
