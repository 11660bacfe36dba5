//go:build linux

package e2e

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/dnstype"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	proxyPort = 1055
	// These are the commands and the replies of RFC 1928.
	socksConnect, socksAssociate                               = 1, 3
	socksNotAllowed, socksNoNetwork, socksNoHost, socksRefused = 2, 3, 4, 5
)

var bothProxies = []string{"--socks5", fmt.Sprint(":", proxyPort), "--http-proxy", fmt.Sprint(":", proxyPort)}

// withSplitDNS leaves corp.test to a resolver on the first node to join.
func withSplitDNS(c *testcontrol.Server) {
	c.DNSConfig.Domains = []string{tailnet.Domain}
	c.DNSConfig.Routes = map[string][]*dnstype.Resolver{"corp.test": {{Addr: "100.64.0.1"}}}
}

func socksAddr(host string, port uint16) []byte {
	return binary.BigEndian.AppendUint16(append([]byte{3, byte(len(host))}, host...), port)
}

// askSOCKS returns the reply's code, and the IPv4 address in it.
func askSOCKS(t *testing.T, conn net.Conn, command byte, host string, port uint16) (byte, netip.AddrPort) {
	t.Helper()
	_, err := conn.Write(slices.Concat([]byte{5, 1, 0, 5, command, 0}, socksAddr(host, port)))
	lab.Must(t, "ask the proxy", err)
	reply := make([]byte, 12)
	_, err = io.ReadFull(conn, reply)
	lab.Must(t, "hear the proxy", err)
	return reply[3], at(netip.AddrFrom4([4]byte(reply[6:])), binary.BigEndian.Uint16(reply[10:]))
}

// curl returns all that it prints.
func curl(t *testing.T, c *lab.Container, args string) string {
	t.Helper()
	p := c.Shell(t, "exec curl --silent --show-error --max-time 5 "+args)
	p.Wait(t)
	return p.Stdout.String() + p.Stderr.String()
}

func waitCurl(t *testing.T, c *lab.Container, args, want string) {
	t.Helper()
	lab.WaitFor(t, "curl "+args, func() error { return contains(curl(t, c, args), want) })
}

// servePage answers HTTP on port 8000 with name, and the address that asked.
func servePage(t *testing.T, h *lab.Host, name string) {
	t.Helper()
	server := &http.Server{ReadHeaderTimeout: lab.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, name, " asked by ", netip.MustParseAddrPort(r.RemoteAddr).Addr().Unmap()) // the client checks what arrives
	})}
	ln := h.ListenTCP(t, 8000)
	go func() { _ = server.Serve(ln) }() // ends with the listener
}

func TestProxiesCarryFlows(t *testing.T) {
	s := newSite(t)
	a := s.run(t, bothProxies...)
	for target, host := range map[string]*lab.Host{s.client.Name: s.client.Host, s.backend.IPv4.String(): s.backend} {
		ln := host.ListenTCP(t, 7000)
		t.Run("SOCKS5 to "+target, func(t *testing.T) {
			checkStreams(t, func(t *testing.T) (caller, server *net.TCPConn) {
				caller = s.pod.Dial(t, "tcp", at(loopback, proxyPort)).(*net.TCPConn)
				if code, _ := askSOCKS(t, caller, socksConnect, target, 7000); code != 0 {
					t.Fatalf("the proxy answers %d", code)
				}
				return caller, lab.Accept(t, ln)
			})
		})
		t.Run("CONNECT to "+target, func(t *testing.T) {
			checkStreams(t, func(t *testing.T) (caller, server *net.TCPConn) {
				const ok = "HTTP/1.1 200 OK\r\n\r\n"
				caller = s.pod.Dial(t, "tcp", at(loopback, proxyPort)).(*net.TCPConn)
				_, err := fmt.Fprintf(caller, "CONNECT %s:7000 HTTP/1.1\r\nHost: x\r\n\r\nearly", target)
				lab.Must(t, "ask the proxy", err)
				server = lab.Accept(t, ln)
				answer, _ := io.ReadAll(io.LimitReader(caller, int64(len(ok))))
				early, _ := io.ReadAll(io.LimitReader(server, int64(len("early"))))
				if string(answer) != ok || string(early) != "early" {
					t.Fatalf("the proxy answers %q, and passes on %q", answer, early)
				}
				return caller, server
			})
		})
		t.Run("UDP to "+target, func(t *testing.T) {
			serveEcho(t, host, 7)
			_, relay := askSOCKS(t, s.pod.Dial(t, "tcp", at(loopback, proxyPort)), socksAssociate, "0.0.0.0", 0)
			conn, payload := s.pod.Dial(t, "udp", relay), lab.Random(4000)
			_, err := conn.Write(slices.Concat([]byte{0, 0, 0}, socksAddr(target, 7), payload))
			lab.Must(t, "send", err)
			got := make([]byte, 5000)
			if n, err := conn.Read(got); err != nil || !slices.Equal(got[10:n], payload) {
				t.Errorf("got %d bytes, %v", n, err)
			}
		})
	}
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

func TestHTTPProxyAnswersACallerThatHasHalfClosed(t *testing.T) {
	s := newSite(t)
	servePage(t, s.client.Host, "page")
	a := s.run(t, bothProxies...)
	url := fmt.Sprintf("http://%s:8000/", s.client.Name)
	waitCurl(t, s.pod.Container, fmt.Sprintf("-x http://127.0.0.1:%d %s", proxyPort, url), "page asked by")

	caller := s.pod.Dial(t, "tcp", at(loopback, proxyPort)).(*net.TCPConn)
	_, err := fmt.Fprintf(caller, "GET %s HTTP/1.1\r\nHost: x\r\n\r\n", url)
	lab.Must(t, "ask the proxy", err)
	lab.Must(t, "half-close", caller.CloseWrite())
	answer, err := io.ReadAll(caller)
	lab.Must(t, "hear the proxy", err)
	lab.Must(t, "get the page", contains(string(answer), "200 OK", "page asked by"))
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

func TestDrainWaitsForAProxysDirectTunnel(t *testing.T) {
	s := newSite(t)
	serveEcho(t, s.backend, 7)
	a := s.run(t, bothProxies...)
	conn := s.pod.Dial(t, "tcp", at(loopback, proxyPort))
	askSOCKS(t, conn, socksConnect, s.backend.IPv4.String(), 7)
	pass(t, conn, conn, "before")
	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	for range 1000 {
		pass(t, conn, conn, "during")
	}
	lab.Must(t, "hang up", conn.Close())
	a.WantExit(t, 0)
}

func TestProxiesKnowTheTailnetsNames(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{Configure: withSplitDNS})
	servePage(t, s.client.Host, "peer")
	servePage(t, s.backend, "backend")
	s.client.ServeDNS(t, s.client.Node4).Set("wiki.corp.test", s.client.Node4)
	s.DNS.Set("wiki.corp.test", s.backend.IPv4)
	s.DNS.Set("near.test", s.backend.IPv4)
	a := s.run(t, append(bothProxies, "--tcp", "8000="+at(s.backend.IPv4, 8000).String())...)
	fromPeer, fromBackend := "peer asked by "+a.Node4.String(), "backend asked by "+s.pod.IPv4.String()
	for _, proxy := range []string{"-x socks5h://", "-x http://", "-p -x http://"} {
		for name, want := range map[string]string{
			s.client.Name: fromPeer, strings.ToUpper(s.client.Name) + "." + tailnet.Domain + ".": fromPeer, "wiki.corp.test": fromPeer,
			"near.test": fromBackend, s.pod.Name: fromBackend,
		} {
			if got := curl(t, s.pod.Container, fmt.Sprintf("%s%s http://%s:8000", proxy, at(loopback, proxyPort), name)); got != want {
				t.Errorf("%s to %s: got %q, want %q", proxy, name, got, want)
			}
		}
	}
}

func TestProxiesSayWhyTheyRefuse(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{}, "--shields-up")
	s.pod.ServeTCP(t, at(loopback, 7000), say("private"))
	a := s.pod.Run(t, append(bothProxies, "--dial-timeout", "5m", "--dnat", "127.0.0.1")...)
	for _, c := range []struct {
		host string
		port uint16
		want byte
	}{
		{s.client.Name, 80, socksNotAllowed},
		{"100.64.9.9", 80, socksNoNetwork},
		{"nobody." + tailnet.Domain, 80, socksNoHost},
		{s.backend.IPv4.String(), 9, socksRefused},
		// A neighbour gets no further into the pod than it would without the proxy.
		{"127.0.0.1", 7000, socksNotAllowed},
		{"0.0.0.0", 7000, socksNotAllowed},
		{a.Node4.String(), 7000, socksNotAllowed},
		{s.pod.IPv4.String(), a.Admin.Port(), socksNotAllowed},
		{s.pod.IPv4.String(), proxyPort, socksNotAllowed},
	} {
		if got, _ := askSOCKS(t, s.backend.Dial(t, "tcp", at(s.pod.IPv4, proxyPort)), socksConnect, c.host, c.port); got != c.want {
			t.Errorf("for %s:%d the proxy answers %d, want %d", c.host, c.port, got, c.want)
		}
	}
	waitCurl(t, s.pod.Container, fmt.Sprintf("-x http://%s http://%s", at(loopback, proxyPort), s.client.Name), "access rules")
}

func TestExitNodeGetsOnlyTheInternet(t *testing.T) {
	s := newSite(t)
	remote, exit := s.remoteSite(t, "--exit-node")
	servePage(t, remote, "remote")
	servePage(t, s.backend, "backend")
	s.DNS.Set("remote.test", remote.IPv4)
	s.DNS.Set("near.test", s.backend.IPv4)
	s.pod.Flags = append(s.pod.Flags, append(bothProxies, "--tcp", "8000=near.test:8000")...)
	const through = "-x socks5h://127.0.0.1:1055 "

	a := s.run(t, "--use-exit-node", exit.Name)
	waitCurl(t, s.pod.Container, through+"http://remote.test:8000", "remote asked by "+exit.IPv4.String())
	waitCurl(t, s.pod.Container, through+"http://near.test:8000", "backend asked by "+s.pod.IPv4.String())
	waitCurl(t, s.client.Container, "http://"+at(a.Node4, 8000).String(), "backend asked by "+s.pod.IPv4.String())
	a.Stop(t)

	a = s.run(t, "--use-exit-node", "absent")
	a.WaitProblem(t, exposure.ExitNodeUnavailable)
	wantCounted(t, a, "tcp", "egress_no_route", func() { curl(t, s.pod.Container, through+"http://remote.test:8000") })
}

func TestSocketServesTheStockCommandItsReads(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	s.pod.Install(t, lab.Stock(t), "/stock")
	const socket = lab.StateDir + "/tailscaled.sock"
	a := s.sidecar(t, "TS_SOCKET="+socket, useStateDir)
	tailscale := func(args string) (output string, code int) {
		p := s.pod.Shell(t, "exec /stock/tailscale --socket "+socket+" "+args)
		code = p.Wait(t)
		return p.Stdout.String() + p.Stderr.String(), code
	}
	for args, want := range map[string]string{
		"status": s.client.Name, "status --json": `"BackendState": "Running"`, "ip -4": a.Node4.String(),
		"ping -c 1 " + s.client.Name: "pong from " + s.client.Name, "whois " + s.client.Node4.String(): s.client.Name,
		"cert --cert-file - --key-file /state/key " + s.fqdn: "BEGIN CERTIFICATE",
	} {
		if output, code := tailscale(args); code != 0 || !strings.Contains(output, want) {
			t.Errorf("tailscale %s exits with %d, and prints:\n%s\nwant %q", args, code, output, want)
		}
	}
	for _, args := range []string{"set --hostname other", "down", "logout", "serve --bg 8080", "debug prefs"} {
		output, code := tailscale(args)
		if code == 0 != (args == "debug prefs") || strings.Contains(strings.ReplaceAll(output, "privkey:"+strings.Repeat("0", 64), ""), "privkey:") {
			t.Errorf("tailscale %s exits with %d, and prints:\n%s", args, code, output)
		}
	}
	if status := a.Status(t); !status.Ready || status.Hostname != s.pod.Name {
		t.Errorf("the status has become %+v", status)
	}
}
