//go:build linux

package e2e

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	serveConfigFile = "/config/serve.json"
	useServeConfig  = "TS_SERVE_CONFIG=" + serveConfigFile
)

// writeServeConfig writes in place, as an editor on a bind mount does.
func (s *site) writeServeConfig(t *testing.T, text string) {
	t.Helper()
	s.pod.WriteFile(t, serveConfigFile, text)
}

func TestServeConfigIsFollowed(t *testing.T) {
	s := newSite(t)
	serveName(t, s.pod.Host, 80, "pod")
	serveName(t, s.pod.Host, 8001, "one")
	serveName(t, s.pod.Host, 8002, "two")
	serveEcho(t, s.pod.Host, 8003)
	config := func(port int) string {
		return fmt.Sprintf(`{"TCP": {"80": {"TCPForward": "127.0.0.1:%d"}, "7": {"TCPForward": "127.0.0.1:8003"}}}`, port)
	}
	lab.Must(t, "make the directory", os.Mkdir(s.pod.Path("/config"), 0o755))
	a := s.sidecar(t, useServeConfig)
	to := at(a.Node4, 80)
	wantName(t, s.client, "tcp", to, "pod")

	s.writeServeConfig(t, config(8001))
	waitName(t, s.client, to, "one")
	wantName(t, s.client, "udp", to, "pod")
	open := openEcho(t, s.client, "tcp", at(a.Node4, 7))

	for said, broken := range map[string]string{
		"correct the JSON":  config(8002)[:40],
		"write TCPForward":  strings.Replace(config(8002), "TCPForward", "TCPFoward", 1),
		"the file is empty": "",
	} {
		s.writeServeConfig(t, broken)
		lab.WaitFor(t, "the broken edit to be named", func() error { return contains(fmt.Sprint(a.Status(t).Problems), string(exposure.ReloadFailed), said) })
		wantName(t, s.client, "tcp", to, "one")
		wantAdmin(t, a, "/readyz", http.StatusOK)
	}

	s.writeServeConfig(t, config(8002))
	waitName(t, s.client, to, "two")
	waitSettled(t, a)
	pass(t, open, open, "unharmed")

	s.writeServeConfig(t, "{}")
	waitName(t, s.client, to, "pod")
}

func TestServeConfigFunnel(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	serveWebApp(t, s.pod.Host)
	s.pod.ServeTCP(t, everywhere(streamPort), describeStream)
	serveEcho(t, s.pod.Host, 8003)
	example, err := os.ReadFile("../deploy/examples/compose/serve.json")
	lab.Must(t, "read the example", err)
	s.writeServeConfig(t, string(example))
	a := s.sidecar(t, useServeConfig)
	waitSettled(t, a)
	s.browser(t, a, http2).get(t, s.secure, http.StatusOK)
	lab.Must(t, "publish nothing in the example", s.checkNoFunnel(t, a))

	s.writeServeConfig(t, strings.Replace(string(example), "false", "true", 1))
	outside := newBrowser(t, s.funnel(a), s.roots, http2)
	outside.waitGet(t, s.secure, http.StatusOK)
	spoof(outside)
	lab.Must(t, "describe a visitor", checkHeaders(t, outside, s.secure, map[string]string{
		"Tailscale-Funnel-Request": "?1", "X-Forwarded-For": visitor, "X-Forwarded-Host": s.fqdn, "X-Forwarded-Proto": "https",
		"X-Forwarded-Port": "443", "X-Real-Ip": visitor,
	}))

	// Each step changes what port 443 is.
	forward := func(handler string, public bool) {
		s.writeServeConfig(t, fmt.Sprintf(`{"TCP": {"443": {%s}}, "AllowFunnel": {"${TS_CERT_DOMAIN}:443": %t}}`, handler, public))
	}
	secure := func(conn net.Conn) net.Conn {
		return tls.Client(conn, &tls.Config{RootCAs: s.roots, ServerName: s.fqdn})
	}
	waitAnswer := func(wrap func(net.Conn) net.Conn, want string) {
		t.Helper()
		lab.WaitFor(t, "the visitor to hear "+want, func() error {
			conn, err := s.funnel(a)(t.Context(), "tcp", "")
			if err != nil {
				return err
			}
			defer conn.Close()
			got, err := sendLine(wrap(conn), true)
			return errors.Join(err, contains(got, want))
		})
	}
	forward(`"TCPForward": ":7000", "TerminateTLS": "${TS_CERT_DOMAIN}", "ProxyProtocol": 2`, true)
	waitAnswer(secure, fmt.Sprintf("v2 from %s to %s:443: hello", visitor, a.Node4))
	forward(`"TCPForward": ":8003"`, true)
	waitAnswer(func(conn net.Conn) net.Conn { return conn }, "hello")

	come := func() net.Conn {
		conn, err := s.funnel(a)(t.Context(), "tcp", "")
		lab.Must(t, "come through Funnel", err)
		t.Cleanup(func() { _ = conn.Close() }) // it may have been cut
		return conn
	}
	checkLargeEcho(t, come().(*net.TCPConn))
	checkLargeEcho(t, s.client.Dial(t, "tcp", at(a.Node4, 443)).(*net.TCPConn))

	visit := come()
	pass(t, visit, visit, "from outside")
	inside := openEcho(t, s.client, "tcp", at(a.Node4, 443))
	forward(`"TCPForward": ":8003"`, false)
	if n, err := visit.Read(make([]byte, 1)); err == nil || timedOut(err) {
		t.Errorf("the visitor read %d bytes, %v; want the connection ended", n, err)
	}
	lab.WaitFor(t, "Funnel to close", func() error { return s.checkNoFunnel(t, a) })
	pass(t, inside, inside, "unharmed")
}

// checkLargeEcho half-closes while much of the echo is still on its way.
func checkLargeEcho(t *testing.T, conn *net.TCPConn) {
	t.Helper()
	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(conn, large())
		sent <- errors.Join(err, conn.CloseWrite())
	}()
	got, err := checksum(conn)
	want, wantErr := checksum(large())
	if err = errors.Join(err, wantErr, <-sent); err != nil || got != want {
		t.Fatalf("the echo is %s, %v; want %s", got, err, want)
	}
}

func TestServeConfigServices(t *testing.T) {
	const name, fqdn = "svc:web", "web." + tailnet.Domain
	s := newWebSite(t, lab.Approving(tailnet.Options{}))
	s.usePebble(t, longLife)
	serveWebApp(t, s.pod.Host)
	s.pod.ServeTCP(t, everywhere(streamPort), describeStream)
	vip, _ := s.Tailnet.DefineService(name)
	s.writeServeConfig(t, `{"Services": {"svc:web": {
		"TCP": {
			"80": {"HTTP": true}, "443": {"HTTPS": true},
			"5000": {"TCPForward": "127.0.0.1:7000"},
			"5001": {"TCPForward": "127.0.0.1:7000", "TerminateTLS": "`+fqdn+`", "ProxyProtocol": 1}
		},
		"Web": {
			"`+fqdn+`:80": {"Handlers": {"/": {"Redirect": "301:https://${HOST}${REQUEST_URI}"}}},
			"`+fqdn+`:443": {"Handlers": {"/api": {"Proxy": "8080"}}}
		}
	}}}`)
	a := s.sidecar(t, useServeConfig)
	s.waitAdverts(t, name)
	waitSettled(t, a)
	lab.WaitFor(t, "a route to the Service", func() error { return contains(s.client.Router(t, vip), s.pod.Name) })

	b := s.browser(t, &lab.Appliance{Node4: vip}, http1)
	b.waitGet(t, "https://"+fqdn+"/api", http.StatusOK)
	if got := b.seen(t, "https://"+fqdn+"/api/x"); got.Target != "/x" || got.Header.Get("Tailscale-User-Login") == "" {
		t.Errorf("the backend saw %+v, want /x and a login", got)
	}
	if to := b.get(t, "http://"+fqdn+"/x", http.StatusMovedPermanently).header.Get("Location"); to != "https://"+fqdn+"/x" {
		t.Errorf("port 80 redirects to %s", to)
	}
	for want, conn := range map[string]net.Conn{
		"bare: hello": s.client.Dial(t, "tcp", at(vip, 5000)),
		fmt.Sprintf("v1 from %s to %s:5001: hello", s.client.Node4, vip): tls.Client(s.client.Dial(t, "tcp", at(vip, 5001)), &tls.Config{RootCAs: s.roots, ServerName: fqdn}),
	} {
		if got, err := sendLine(conn, false); err != nil || got != want {
			t.Errorf("the Service answers %q, %v; want %q", got, err, want)
		}
	}
	// The pod's other ports are the node's alone, and the Service's are its own.
	for _, to := range []netip.AddrPort{at(vip, streamPort), at(a.Node4, 5000)} {
		wantRefused(t, s.client, "tcp", to)
	}

	s.writeServeConfig(t, "{}")
	s.waitAdverts(t)
}
