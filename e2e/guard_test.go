//go:build linux

package e2e

import (
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	loopback  = netip.MustParseAddr("127.0.0.1")
	linkLocal = netip.MustParseAddr("169.254.7.7")
)

func testDNATToThePodSparesTheAdminPort(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	for name, backend := range map[string]func(*lab.Pod) netip.Addr{
		"loopback":      func(*lab.Pod) netip.Addr { return loopback },
		"IPv6 loopback": func(*lab.Pod) netip.Addr { return netip.IPv6Loopback() },
		"own address":   func(p *lab.Pod) netip.Addr { return p.IPv4 },
	} {
		t.Run(name, func(t *testing.T) {
			pod := s.PodFor(t, e)
			pod.ServeTCP(t, everywhere(7000), say("sidecar"))
			a := pod.Run(t, "--dnat", backend(pod).String())
			s.client.Reach(t, a)
			wantName(t, s.client, "tcp", at(a.Node4, 7000), "sidecar")
			wantRefusedAs(t, a, "forbidden", s.client, "tcp", at(a.Node4, a.Admin.Port()))
		})
	}
}

func TestRoutesSpareWhatIsLocalToThePod(t *testing.T) {
	s := newSite(t)
	s.pod.AddAddr(t, "lo", netip.PrefixFrom(linkLocal, 32))
	serveName(t, s.pod.Host, 7000, "sidecar")
	a := s.run(t,
		"--route", lab.LAN.String(), "--route", lab.LAN6.String(),
		"--route", via(t, netip.MustParsePrefix("0.0.0.0/0")).String(),
		"--tcp", "80="+at(loopback, 7000).String(),
		"--tcp", "81="+at(linkLocal, 7000).String())

	t.Run("admin port", func(t *testing.T) {
		for _, addr := range []netip.Addr{s.pod.IPv4, s.pod.IPv6, viaAddr(t, s.pod.IPv4)} {
			waitName(t, s.client, at(addr, 7000), "sidecar")
			wantRefusedAs(t, a, "forbidden", s.client, "tcp", at(addr, a.Admin.Port()))
		}
	})
	for _, addr := range []netip.Addr{loopback, netip.IPv4Unspecified(), linkLocal} {
		t.Run("4via6 to "+addr.String(), func(t *testing.T) {
			wantRefusedAs(t, a, "forbidden", s.client, "tcp", at(viaAddr(t, addr), 7000))
			wantRefusedAs(t, a, "forbidden", s.client, "udp", at(viaAddr(t, addr), 7000))
			if s.client.Ping(viaAddr(t, addr), 56, silence) == nil {
				t.Error("ping was answered")
			}
		})
	}
	t.Run("unless a backend names it", func(t *testing.T) {
		wantName(t, s.client, "tcp", at(a.Node4, 80), "sidecar")
		wantName(t, s.client, "tcp", at(a.Node4, 81), "sidecar")
	})
}
