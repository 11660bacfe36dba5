package serve

import (
	"bufio"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// serveTLS compiles one TLS listener on the rig's port, with a certificate for a host that is not the node's.
func (r *rig) serveTLS(listener exposure.Listener, pools exposure.Pools) {
	ca, err := pki.NewAuthority("test")
	must(r.t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), "shop.example.com")
	must(r.t, err)
	local, spec := addrPort(r.ln.Addr()), exposure.Spec{Pools: pools}
	listener.Port = local.Port()
	spec.Expose(exposure.Site{
		Listeners:    []exposure.Listener{listener},
		Certificates: []exposure.Certificate{{Host: "shop.example.com", Pair: exposure.KeyPair{Cert: string(cert.CertPEM), Key: string(cert.KeyPEM)}}},
	})
	r.Apply(exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{Addrs: []netip.Addr{local.Addr()}, FQDN: fqdn}}))
}

// dialTLS names no host.
func (r *rig) dialTLS(protocols ...string) *tls.Conn {
	conn := tls.Client(r.dial(viaTailnet).Conn, &tls.Config{InsecureSkipVerify: true, NextProtos: protocols})
	must(r.t, conn.Handshake())
	return conn
}

func TestAClientWithNoSNIReachesAUnixSocket(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "s") // the test's own would be too long a path
	must(t, err)
	defer os.RemoveAll(dir)
	ln, err := net.Listen("unix", filepath.Join(dir, "app"))
	must(t, err)
	server := &httptest.Server{Listener: ln, Config: &http.Server{Handler: reporter("socket")}}
	server.Start()
	defer server.Close()
	socket, err := exposure.ParseSocket("unix:" + ln.Addr().String())
	must(t, err)
	if _, err := exposure.ParseHost(socket.Host.Addr.String()); err == nil {
		t.Error("a manifest could name the socket as a host")
	}
	r, pools := newRig(t), exposure.Pools{}
	rule := exposure.Rule{Match: exposure.Match{Kind: exposure.Default}, Action: exposure.ProxyTo(exposure.Backend{Pool: pools.Add(socket)})}
	rule.Filters.NameServer = true
	r.serveTLS(exposure.Listener{Kind: exposure.KindHTTPS, Rules: []exposure.Rule{rule}}, pools)
	conn := r.dialTLS()
	c := &rawConn{conn, t, bufio.NewReader(conn)}
	if _, got := c.get("shop.example.com", "/", ""); got.Backend != "socket" {
		t.Errorf("got %+v", got)
	}
	c.send("GET / HTTP/1.1\r\nHost: shop.example.com\r\n\r\n")
	if name := c.answer().header.Get("Server"); name != "tsappliance" {
		t.Errorf("the server is named %q", name)
	}
}

func TestAStreamOffersHTTP2IfItsBackendSpeaksIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	modern := r.routeH2C()
	startH2C(t, modern, reporter("h2c"))
	for addr, want := range map[string]string{modern.Addr().String(): "h2", startBackend(t, reporter("plain")): ""} {
		var pools exposure.Pools
		listener := exposure.Forward(exposure.Origin{}, exposure.TCP, 0, pools.Add(exposure.EndpointAt(netip.MustParseAddrPort(addr))), "")
		listener.Kind, listener.Streams[0].TerminateTLS = exposure.KindTLS, true
		r.serveTLS(listener, pools)
		if got := r.dialTLS("h2", "http/1.1").ConnectionState().NegotiatedProtocol; got != want {
			t.Errorf("the protocol is %q, want %q", got, want)
		}
	}
}

func TestAListenerWithNoRefsServesTheSuppliedCertificateForItsHost(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	gateway := strings.Replace(plainGateway, "{name: http, protocol: HTTP, port: 80}", `{name: a, protocol: HTTPS, port: 443, hostname: "*.example.com"},
  {name: b, protocol: HTTPS, port: 443, hostname: shop.example.org}, {name: c, protocol: HTTPS, port: 443, hostname: web}`, 1)
	spec := r.translate(manifest.Options{HasCertificateFiles: true}, gateway)
	spec.Hostname = "web"
	spec.Supplied = []exposure.Supplied{supplied(t, "a.example.com"), supplied(t, "b.example.com"), supplied(t, "*.tail.ts.net")}
	r.compile(443, spec, exposure.Facts{})
	for name, want := range map[string]string{"a.example.com": "a.example.com", "b.example.com": "b.example.com", fqdn: "*.tail.ts.net", "shop.example.org": ""} {
		conn := tls.Client(r.dial(viaTailnet).Conn, &tls.Config{InsecureSkipVerify: true, ServerName: name})
		var got string
		if conn.Handshake() == nil {
			got = conn.ConnectionState().PeerCertificates[0].DNSNames[0]
		}
		if got != want {
			t.Errorf("%s got a certificate for %q, want %q", name, got, want)
		}
	}
}
