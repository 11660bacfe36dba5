//go:build linux

package e2e

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// exposed is a Service that leads TCP and UDP ports to addr.
func exposed(name, annotations string, addr netip.Addr, ports ...uint16) string {
	var list string
	for _, port := range ports {
		list += fmt.Sprintf("{name: t%[1]d, port: %[1]d}, {name: u%[1]d, port: %[1]d, protocol: UDP}, ", port)
	}
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s, annotations: {tailscale.com/expose: "true", %s}}, spec: {clusterIP: "%s", ports: [%s]}}`,
		name, annotations, addr, list)
}

// waitAnswer asks on one UDP socket until the answer is want.
func waitAnswer(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	buf := make([]byte, 100)
	lab.WaitFor(t, "the session to reach "+want, func() error {
		lab.Must(t, "set a deadline", conn.SetDeadline(time.Now().Add(silence)))
		if _, err := io.WriteString(conn, "who?"); err != nil {
			return err
		}
		n, err := conn.Read(buf)
		if err == nil && string(buf[:n]) != want {
			err = fmt.Errorf("it reaches %s", buf[:n])
		}
		return err
	})
}

func testChangedBackend(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, tailnet.Options{})
	next := s.Backend(t)
	serveName(t, s.backend, 53, "old")
	serveName(t, next, 53, "new")
	ln := s.backend.ListenTCP(t, 7)
	a := s.serve(t, exposed("db", "", s.backend.IPv4, 7, 53))
	client, session := s.client.Dial(t, "tcp", at(a.Node4, 7)), s.client.Dial(t, "udp", at(a.Node4, 53))
	server := lab.Accept(t, ln)
	waitAnswer(t, session, "old")

	// An IPv6 backend takes the session from the kernel to the relay.
	for _, step := range []struct {
		name string
		addr netip.Addr
	}{{"new", next.IPv4}, {"old", s.backend.IPv6}, {"new", next.IPv4}} {
		s.write(t, exposed("db", "", step.addr, 7, 53))
		waitName(t, s.client, at(a.Node4, 53), step.name)
		waitAnswer(t, session, step.name)
		pass(t, client, server, "still")
		pass(t, server, client, "open")
	}

	s.write(t, exposed("db", "", next.IPv4, 80))
	wantReadError(t, client, syscall.ECONNRESET)
	wantReadError(t, server, syscall.ECONNRESET)
	a.WaitMetric(t, 0, "tsappliance_flows")
	lab.Must(t, "set a deadline", session.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := io.WriteString(session, "who?")
	lab.Must(t, "send", err)
	wantReadError(t, session, syscall.ECONNREFUSED)
}

func testFlappingDNS(t *testing.T, e lab.Engine) {
	const name = "db.test"
	s := newSiteFor(t, e)
	hosts := []*lab.Host{s.backend, s.Backend(t)}
	for _, h := range hosts {
		serveName(t, h, 80, h.Name)
		serveEcho(t, h, 7)
	}
	s.DNS.Set(name, hosts[1].IPv4)
	a := s.run(t, "--dnat", name, "--resolve-interval", "10ms")
	open, session := openEcho(t, s.client, "tcp", at(a.Node4, 7)), s.client.Dial(t, "udp", at(a.Node4, 80))
	before := s.footprint(t)
	for i := range 100 {
		h := hosts[i%2]
		s.DNS.Set(name, h.IPv4)
		a.WaitStatus(t, "the new address", func(st exposure.Status) bool {
			return fmt.Sprint(st.Exposures[0].Resolved) == fmt.Sprint([]netip.Addr{h.IPv4})
		})
		wantName(t, s.client, "tcp", at(a.Node4, 80), h.Name)
		waitAnswer(t, session, h.Name)
	}
	lab.Must(t, "set a deadline", open.SetDeadline(time.Now().Add(lab.Patience)))
	pass(t, open, open, "unharmed")
	s.waitFootprint(t, before)
	client, server := wire{s.client, a.Node4, hosts[1]}.connect(t)
	s.wantCarrier(t, client, server.RemoteAddr(), byNAT)
}

// The backend's link takes 1500 bytes and the tunnel 1280, and nothing can tell it so.
func testLargeTransfersWithoutICMP(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	for _, h := range []*lab.Host{s.backend, s.client.Host} {
		h.Command(t, "nft", `add table inet deaf; add chain inet deaf input { type filter hook input priority 0; };
			add rule inet deaf input icmp type destination-unreachable drop; add rule inet deaf input icmpv6 type packet-too-big drop`)
	}
	s.DNS.Set("db.test", s.backend.IPv4, s.backend.IPv6)
	a := s.run(t, "--dnat", "db.test")
	for _, addr := range []netip.Addr{a.Node4, a.Node6} {
		w := wire{s.client, addr, s.backend}
		w.bulk(t)
		w.datagrams(t, 1400, 4000)
	}
}

func testPayloadIsCounted(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	a := s.dnat(t)
	w := wire{s.client, a.Node4, s.backend}
	w.bulk(t)
	w.datagrams(t, 100, 4000)
	wantRefused(t, s.client, "tcp", at(a.Node4, 9))
	for protocol, size := range map[string]float64{"protocol=tcp": transferSize, "protocol=udp": 4100} {
		a.WaitMetric(t, 1, "tsappliance_flows_total", protocol)
		a.WaitMetric(t, size, "tsappliance_bytes_total", protocol, "direction=to_backend")
		a.WaitMetric(t, size, "tsappliance_bytes_total", protocol, "direction=to_client")
	}
	a.WaitMetric(t, 1, "tsappliance_refused_total")
}

// Some clusters number their pods from 100.64.0.0/10. Here the name server even has
// the client's address, and the reverse path filter is strict.
func testHostsInTheTailnetsRange(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, tailnet.Options{})
	pod, backend := netip.MustParseAddr("100.100.7.1"), netip.MustParseAddr("100.100.7.2")
	s.pod.AddAddr(t, "lan", netip.PrefixFrom(pod, 10))
	s.pod.Sysctl(t, "ipv4/conf/all/rp_filter", "1")
	resolver := s.Backend(t)
	resolver.AddAddr(t, "lan", netip.PrefixFrom(s.client.Node4, 10))
	s.backend.AddAddr(t, "lan", netip.PrefixFrom(backend, 10))
	resolver.ServeDNS(t, s.client.Node4).Set("db.test", backend)
	s.pod.WriteFile(t, "/etc/resolv.conf", "nameserver "+s.client.Node4.String()+"\n")

	a := s.run(t, "--dnat", "db.test", "--http", "81=http://"+at(backend, appPort).String())
	s.checkWire(a.Node4, s.backend, byNAT)(t)
	header := s.browser(t, a, http1).seen(t, s.plain+":81").Header
	if got := header.Values("X-Forwarded-For"); !slices.Equal(got, []string{s.client.Node4.String()}) {
		t.Errorf("the request is from %v", got)
	}
}

func testPortRanges(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	for _, port := range []uint16{9999, 10000, 15000, 20000, 20001, 7001} {
		serveName(t, s.backend, port, fmt.Sprint(port))
	}
	to := s.backend.IPv4.String()
	a := s.run(t, "--udp", "10000-20000="+to, "--tcp", "10000-20000="+to, "--tcp", "80-82="+to+":7000-7002", "--tcp", "90-92="+to+":7001")
	for _, network := range []string{"tcp", "udp"} {
		for _, port := range []uint16{10000, 15000, 20000} {
			wantName(t, s.client, network, at(a.Node4, port), fmt.Sprint(port))
		}
		wantRefused(t, s.client, network, at(a.Node4, 9999))
		wantRefused(t, s.client, network, at(a.Node4, 20001))
	}
	for _, port := range []uint16{81, 90, 92} {
		wantName(t, s.client, "tcp", at(a.Node4, port), "7001")
	}
	if exposures := a.Status(t).Exposures; len(exposures) != 6 {
		t.Errorf("status lists %d exposures, want one for each range that keeps its backend, and three more", len(exposures))
	}
}
