//go:build linux

package e2e

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// passDatagram sends text to an address, expects it at a socket, and returns where it came from.
func passDatagram(t *testing.T, from *net.UDPConn, addr netip.AddrPort, to *net.UDPConn, text string) netip.AddrPort {
	t.Helper()
	_, err := from.WriteToUDPAddrPort([]byte(text), addr)
	lab.Must(t, "send", errors.Join(err, to.SetDeadline(time.Now().Add(lab.Patience))))
	buf := make([]byte, 100)
	n, source, err := to.ReadFromUDPAddrPort(buf)
	if err != nil || string(buf[:n]) != text {
		t.Fatalf("got %q, %v; want %q", buf[:n], err, text)
	}
	return at(source.Addr().Unmap(), source.Port())
}

func testOneOutsidePortForEachClientPort(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	routed, stranger := s.Backend(t), s.Backend(t)
	serveEcho(t, routed, 7)
	a := s.dnat(t, "--route", lab.LAN.String())
	waitRouted(t, s.client, routed.IPv4)
	if e != lab.Userspace {
		s.waitKernelCarries(t, at(routed.IPv4, 7))
	}
	client, first := s.client.ListenUDP(t, 0), s.backend.ListenUDP(t, 1001)
	outside := passDatagram(t, client, at(a.Node4, 1001), first, "first")

	for _, closed := range []netip.AddrPort{at(a.Node4, 9), at(routed.IPv4, 9)} {
		_, err := client.WriteToUDPAddrPort([]byte("anyone?"), closed)
		lab.Must(t, "send", err)
	}
	for addr, server := range map[netip.AddrPort]*net.UDPConn{
		at(a.Node4, 1001): first, at(a.Node4, 1002): s.backend.ListenUDP(t, 1002), at(routed.IPv4, 1003): routed.ListenUDP(t, 1003),
	} {
		if got := passDatagram(t, client, addr, server, "again"); got != outside {
			t.Fatalf("%s sees the client as %s, and the first backend saw %s", addr, got, outside)
		}
		if got := passDatagram(t, server, outside, client, "answer"); got != addr {
			t.Errorf("the answer of %s comes from %s", addr, got)
		}
	}

	_, err := stranger.ListenUDP(t, 1001).WriteToUDPAddrPort([]byte("unasked"), outside)
	lab.Must(t, "send", errors.Join(err, client.SetDeadline(time.Now().Add(silence))))
	wantReadError(t, client, os.ErrDeadlineExceeded)
}

// Conntrack's own timeouts, of 30 s and 2 minutes, are shortened along with ours.
func testQuietUDPSessionLastsItsTimeout(t *testing.T, e lab.Engine) {
	const tracked, timeout = 4 * time.Second, 10 * time.Second
	s := newSiteFor(t, e)
	for _, name := range []string{"nf_conntrack_udp_timeout", "nf_conntrack_udp_timeout_stream"} {
		s.pod.Sysctl(t, "netfilter/"+name, "4")
	}
	s.DNS.Set("db.test", s.backend.IPv4, s.backend.IPv6)
	a := s.run(t, "--dnat", "db.test", "--udp-idle-timeout", timeout.String())
	client, server := s.client.ListenUDP(t, 0), s.backend.ListenUDP(t, 1001)
	outside4 := passDatagram(t, client, at(a.Node4, 1001), server, "call me")
	outside6 := passDatagram(t, client, at(a.Node6, 1001), server, "call me")
	time.Sleep(tracked + time.Second) // the silence is what is tested
	passDatagram(t, server, outside4, client, "at last")
	passDatagram(t, server, outside6, client, "at last")
}

func TestUDPTriesTheNextAddressAfterADeadHost(t *testing.T) {
	s := newSite(t)
	serveName(t, s.backend, 53, "backend")
	s.pod.Sysctl(t, "ipv4/neigh/lan/retrans_time_ms", "100")
	vacant, unroutable := netip.MustParseAddr("10.7.0.250"), netip.MustParseAddr("10.99.0.1")
	s.pod.Command(t, "ip", "route", "add", "unreachable", unroutable.String())
	s.DNS.Set("db.test", vacant, unroutable, s.backend.IPv4)
	a := s.run(t, "--udp", "53=db.test:53", "--udp", "54="+at(unroutable, 53).String())
	for range 20 {
		wantName(t, s.client, "udp", at(a.Node4, 53), "backend")
	}
	wantCounted(t, a, "udp", "backend_unreachable", func() {
		conn := s.client.Dial(t, "udp", at(a.Node4, 54))
		_, err := conn.Write([]byte("anyone?"))
		lab.Must(t, "send", err)
		wantReadError(t, conn, syscall.ECONNREFUSED)
	})
}
