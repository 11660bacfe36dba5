//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// closeHost loads a firewall like that of a host with Docker and ufw, in place of the one it had.
func (s *site) closeHost(t *testing.T, variant lab.Engine) {
	t.Helper()
	const rules = `*filter
:INPUT DROP
:FORWARD DROP
:DOCKER-USER -
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -p ipv6-icmp -j ACCEPT
-A INPUT -m addrtype --dst-type MULTICAST -m limit --limit 3/min -j RETURN
-A INPUT -p tcp -m multiport --dports 22,25 -j REJECT
-A FORWARD -j DOCKER-USER
COMMIT
`
	for _, program := range []string{string(variant), strings.Replace(string(variant), "ip", "ip6", 1)} {
		s.pod.Command(t, "sh", "-ec", fmt.Sprintf("printf %%s '%s' | %s-restore --wait", rules, program))
	}
}

func TestSidecarWithAHostFirewall(t *testing.T) {
	onBothSidecars(t, func(t *testing.T, s *tunSite) {
		remote := s.Internet(t, s.pod)
		for name, host := range map[string]*lab.Host{"host": s.pod.Host, "backend": s.backend, "remote": remote} {
			servePage(t, host, name)
		}
		s.closeHost(t, lab.IPTablesNFT)
		found := s.footprint(t)
		if s.stock {
			s.pod.Sysctl(t, "ipv4/ip_forward", "1")
		}
		s.start(t, "TS_ROUTES="+lab.LAN.String()+","+lab.LAN6.String()+",198.51.100.0/24")
		get := func(addr netip.Addr) func() string { return pageAt(t, s.client.Container, addr) }
		behaviours := []behaviour{
			{name: "a subnet", see: get(s.backend.IPv4), want: "backend asked by POD"},
			{name: "an IPv6 subnet", see: get(s.backend.IPv6), want: "backend asked by"},
			{name: "behind a gateway", see: get(remote.IPv4), want: "remote asked by POD"},
			{name: "the node's address", see: get(s.a.Node4), want: "host asked by PEER"},
			{name: "the host's LAN address", see: get(s.pod.IPv4), want: "host asked by POD", stock: "host asked by PEER"},
			{name: "the host's IPv6 LAN address", see: get(s.pod.IPv6), want: "host asked by"},
			{name: "still closed to the LAN", see: pageAt(t, lab.NewContainer(t, s.backend, t.TempDir(), 0), s.pod.IPv4), want: "curl: (28)"},
		}
		s.check(t, behaviours)
		if s.stock {
			return
		}
		wantRefusedAs(t, s.a, "forbidden", s.client, "tcp", at(s.pod.IPv4, s.a.Admin.Port()))
		s.closeHost(t, lab.IPTablesNFT)
		s.check(t, behaviours[:4])
		s.a.Stop(t)
		s.waitFootprint(t, found)
	})
}

func TestKernelEngineGetsThroughAHostFirewall(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ ours, hosts lab.Engine }{
		{lab.NFTables, lab.IPTablesLegacy}, {lab.IPTablesLegacy, lab.IPTablesNFT}, {lab.IPTablesLegacy, lab.IPTablesLegacy}, {lab.IPTablesNFT, lab.IPTablesNFT},
	} {
		t.Run(fmt.Sprint(c.ours, " under ", c.hosts), func(t *testing.T) {
			s := newWebSiteOn(t, c.ours, lab.Approving(tailnet.Options{}))
			if c.ours == lab.NFTables {
				s.pod.InstallIPTables(t, c.hosts)
			}
			serveEcho(t, s.backend, 7)
			serveName(t, s.backend, 81, "backend")
			s.closeHost(t, c.hosts)
			found := s.footprint(t)
			a := s.dnat(t, "--http", s.toApp(80))
			for range 2 {
				waitName(t, s.client, at(a.Node4, 81), "backend")
				s.waitKernelCarries(t, at(a.Node4, 7))
				waitCurl(t, s.client.Container, "--connect-timeout 1 --head http://"+a.Node4.String(), "200 OK")
				if rules := strings.Join(s.footprint(t), "\n"); c.ours == c.hosts && strings.Contains(rules, "tsappliance:") {
					t.Errorf("an opening comes before the engine's own chain:\n%s", rules)
				}
				s.closeHost(t, c.hosts)
			}
			a.Stop(t)
			s.waitFootprint(t, found)
		})
	}
}

func TestKernelEngineRelaysUnderAFirewallThatItCannotOpen(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	serveName(t, s.backend, 80, "backend")
	s.closeHost(t, lab.IPTablesLegacy)
	a := s.dnat(t)
	lab.Must(t, "give the cure", contains(a.WaitProblem(t, exposure.FirewallFailed).Message, "iptables-legacy", "CAP_NET_RAW"))
	waitName(t, s.client, at(a.Node4, 80), "backend")
}

func TestSidecarWithStatefulFiltering(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	serveName(t, s.backend, 80, "backend")
	inbox := s.client.ListenUDP(t, 7)
	s.backend.AddRoute(t, hostRoutes(s.client.Node4)[0], s.pod.IPv4)
	arrives := func() error {
		_, err := s.backend.Dial(t, "udp", at(s.client.Node4, 7)).Write([]byte("unasked"))
		lab.Must(t, "send", errors.Join(err, inbox.SetDeadline(time.Now().Add(silence))))
		_, err = inbox.Read(make([]byte, 100))
		return err
	}
	start := func(args string) *lab.Appliance {
		a := s.sidecar(t, "TS_USERSPACE=false", useStateDir, "TS_ROUTES="+lab.LAN.String(), "TS_EXTRA_ARGS="+args)
		waitName(t, s.client, at(s.backend.IPv4, 80), "backend")
		return a
	}
	a := start("--stateful-filtering")
	if err := arrives(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a neighbour's datagram for a peer: got %v, want silence", err)
	}
	a.Stop(t)
	start("")
	lab.WaitFor(t, "the datagram without the flag", arrives)
}

func TestSidecarRaisesItsShieldsAfterServingFunnel(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	serveName(t, s.pod.Host, 80, "pod")
	serveName(t, s.client.Host, 7, "peer")
	s.writeServeConfig(t, `{"TCP": {"443": {"TCPForward": "127.0.0.1:80"}}, "AllowFunnel": {"${TS_CERT_DOMAIN}:443": true}}`)
	a := s.sidecar(t, "TS_USERSPACE=false", useStateDir, useServeConfig)
	lab.WaitFor(t, "Funnel", func() error { return contains(fmt.Sprint(s.Tailnet.Node(a.Name).Hostinfo.IngressEnabled()), "true") })
	a.Stop(t)

	a = s.Sidecar(t, s.pod, "TS_USERSPACE=false", useStateDir, useServeConfig, "TS_EXTRA_ARGS=--shields-up")
	waitName(t, inside(s.pod), at(s.client.Node4, 7), "peer")
	wantName(t, inside(s.pod), "udp", at(s.client.Node4, 7), "peer")
	for _, port := range []uint16{80, 443} {
		wantShutOut(t, s.client, at(a.Node4, port))
	}
}
