//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// experimental is an IP protocol that is set aside for tests.
const experimental = 253

func listenExperimental(t *testing.T, h *lab.Host, family string) (conn *net.IPConn) {
	t.Helper()
	lab.Must(t, "open a raw socket", h.Do(func() (err error) {
		conn, err = net.ListenIP(fmt.Sprint(family, ":", experimental), nil)
		return err
	}))
	t.Cleanup(func() { lab.Must(t, "close", conn.Close()) })
	return conn
}

func testOtherProtocol(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	s.DNS.Set("db.test", s.backend.IPv4, s.backend.IPv6)
	a := s.run(t, "--dnat", "db.test", "--route", lab.LAN.String())
	waitRouted(t, s.client, s.backend.IPv4)
	waitSettled(t, a)
	rule := tailcfg.FilterAllowAll[0]
	rule.IPProto = []int{experimental}
	for _, name := range []string{a.Name, s.client.Name} {
		if !s.Tailnet.Control.AddRawMapResponse(s.Tailnet.Node(name).Key, &tailcfg.MapResponse{PacketFilter: []tailcfg.FilterRule{rule}}) {
			t.Fatalf("%s is not connected", name)
		}
	}
	for _, c := range []struct {
		family string
		to     netip.Addr
	}{{"ip4", a.Node4}, {"ip6", a.Node6}, {"ip4", s.backend.IPv4}} {
		client, server := listenExperimental(t, s.client.Host, c.family), listenExperimental(t, s.backend, c.family)
		relay := func(from, to *net.IPConn, addr net.Addr) (net.Addr, error) {
			sent, got := lab.Random(40), make([]byte, 100)
			_, err := from.WriteTo(sent, addr)
			lab.Must(t, "send", errors.Join(err, to.SetDeadline(time.Now().Add(silence))))
			for {
				if n, source, err := to.ReadFrom(got); err != nil || string(got[:n]) == string(sent) {
					return source, err
				}
			}
		}
		lab.WaitFor(t, "an exchange with "+c.to.String(), func() error {
			source, err := relay(client, server, &net.IPAddr{IP: c.to.AsSlice()})
			if err != nil {
				return fmt.Errorf("on the way there: %w", err)
			}
			if source, err = relay(server, client, source); err == nil && source.String() != c.to.String() {
				err = fmt.Errorf("the answer is from %s", source)
			}
			return err
		})
		// Without ports, only one flow at a time can lead to a backend.
		s.pod.Command(t, "conntrack", "-F")
	}
}

func testMSSIsClamped(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	s.DNS.Set("db.test", s.backend.IPv4, s.backend.IPv6)
	a := s.run(t, "--dnat", "db.test")
	// The client now offers as much as the backend does.
	s.client.Command(t, "ip", "link", "set", "tailscale0", "mtu", "1500")
	for addr, most := range map[netip.Addr]int{a.Node4: 1240, a.Node6: 1220} {
		client, server := wire{s.client, addr, s.backend}.connect(t)
		for _, conn := range []*net.TCPConn{client, server} {
			raw, err := conn.SyscallConn()
			lab.Must(t, "get the socket", err)
			var mss int
			lab.Must(t, "get the socket", raw.Control(func(fd uintptr) { mss, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG) }))
			if timestamps := 12; err != nil || mss > most || mss < most-timestamps {
				t.Errorf("%s sends segments of %d, %v; want %d", conn.LocalAddr(), mss, err, most)
			}
		}
	}
}

func testPodIsClosedToTheTailnet(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveName(t, s.pod.Host, 7000, "sidecar")
	serveName(t, s.backend, 7000, "backend")
	a := s.run(t, "--route", lab.LAN.String(), "--route", lab.LAN6.String())
	waitName(t, s.client, at(s.backend.IPv4, 7000), "backend")
	waitName(t, s.client, at(s.backend.IPv6, 7000), "backend")
	for _, port := range []uint16{7000, a.Admin.Port()} {
		for _, addr := range []netip.Addr{a.Node4, a.Node6} {
			wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(addr, port))
		}
		for _, addr := range []netip.Addr{s.pod.IPv4, s.pod.IPv6} {
			wantCounted(t, a, "tcp", "forbidden", func() { wantDropped(t, s.client, at(addr, port)) })
		}
	}
}

func testTailnetIsClosedToTheLAN(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveName(t, s.backend, 80, "backend")
	a := s.run(t, "--route", lab.LAN.String(), "--route", lab.LAN6.String())
	inbox := s.client.ListenUDP(t, 7)
	for _, c := range []struct{ client, pod, backend netip.Addr }{{s.client.Node4, s.pod.IPv4, s.backend.IPv4}, {s.client.Node6, s.pod.IPv6, s.backend.IPv6}} {
		waitName(t, s.client, at(c.backend, 80), "backend")
		route := hostRoutes(c.client)[0]
		s.backend.AddRoute(t, route, c.pod)
		// Not even a route that someone adds by mistake leads in.
		a.Command(t, "ip", "route", "add", route.String(), "dev", "tsappliance0")
		for _, from := range []*lab.Host{s.backend, s.pod.Host} {
			_, err := from.Dial(t, "udp", at(c.client, 7)).Write([]byte(from.Name))
			lab.Must(t, "send", err)
		}
		if s.backend.Ping(c.client, 56, silence) == nil {
			t.Errorf("%s answers a ping from the LAN", c.client)
		}
	}
	lab.Must(t, "set a deadline", inbox.SetDeadline(time.Now().Add(silence)))
	wantReadError(t, inbox, os.ErrDeadlineExceeded)
}

func testWithoutIPv6(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, lab.Approving(tailnet.Options{}))
	s.pod.Sysctl(t, "ipv6/conf/all/forwarding", "0")
	s.pod.Sysctl(t, "ipv6/conf/all/disable_ipv6", "1")
	a := s.dnat(t, "--http", s.toApp(80))
	for addr, by := range map[netip.Addr]carrier{a.Node4: byNAT, a.Node6: byRelay} {
		client, server := wire{s.client, addr, s.backend}.connect(t)
		pass(t, client, server, "hello")
		s.wantCarrier(t, client, server.RemoteAddr(), by)
		s.browserAt(t, addr, http1).get(t, s.plain, http.StatusOK)
	}
}

func testManyVIPs(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	var args []string
	var vips []netip.Addr
	for vip := vip4; len(vips) < 200; vip = vip.Next() {
		args, vips = append(args, "--vip", vip.String()), append(vips, vip)
	}
	a := s.dnat(t, args...)
	s.waitVIPs(t, a, vips...)
	serveEcho(t, s.backend, 7)
	for _, vip := range vips {
		s.waitKernelCarries(t, at(vip, 7))
	}
	waitSettled(t, a)
}

// waitKernelCarries takes an address that leads to serveEcho. It must answer meanwhile.
func (s *site) waitKernelCarries(t *testing.T, to netip.AddrPort) {
	t.Helper()
	lab.WaitFor(t, "the kernel to carry flows to "+to.String(), func() error {
		conn := openEcho(t, s.client, "tcp", to)
		_, err := s.pod.Tracked(netip.MustParseAddrPort(conn.LocalAddr().String()))
		return errors.Join(err, conn.Close())
	})
}
