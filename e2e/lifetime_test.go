//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func testDeadPeerIsReapedAndIdlePeerIsKept(t *testing.T, e lab.Engine) {
	const timeout = 3 * time.Second
	s := newSiteFor(t, e)
	doomed := s.Client(t)
	a := s.dnat(t, "--peer-timeout", timeout.String())
	doomed.Reach(t, a)
	liveClient, liveServer := wire{s.client, a.Node4, s.backend}.connect(t)
	idleSince := time.Now()
	_, idleServer := wire{doomed, a.Node4, s.backend}.connect(t)
	_, busyServer := wire{doomed, a.Node6, s.backend}.connect(t)

	doomed.Daemon.Kill(t)
	// Keep-alives stop while data is unacknowledged, so this one needs another timer.
	_, err := io.WriteString(busyServer, "are you there?")
	lab.Must(t, "write", err)
	wantReadError(t, idleServer, syscall.ECONNRESET)
	wantReadError(t, busyServer, syscall.ECONNRESET)
	a.WaitMetric(t, 1, "tsappliance_flows", "protocol=tcp")

	time.Sleep(time.Until(idleSince.Add(3 * timeout)))
	pass(t, liveClient, liveServer, "still")
	pass(t, liveServer, liveClient, "here")
}

func testUDPSessionExpiresOnlyWhenIdle(t *testing.T, e lab.Engine) {
	const timeout = 2 * time.Second
	s := newSiteFor(t, e)
	a := s.dnat(t, "--udp-idle-timeout", timeout.String())
	server := s.backend.ListenUDP(t, 7)
	lab.Must(t, "set a deadline", server.SetDeadline(time.Now().Add(lab.Patience)))
	client := s.client.Dial(t, "udp", at(a.Node4, 7))
	buf := make([]byte, 10)
	send := func() netip.AddrPort {
		_, err := io.WriteString(client, "up")
		lab.Must(t, "send", err)
		_, from, err := server.ReadFromUDPAddrPort(buf)
		lab.Must(t, "receive", err)
		return from
	}

	// Traffic in either direction alone keeps the session.
	session := send()
	for end := time.Now().Add(timeout * 3 / 2); time.Now().Before(end); time.Sleep(timeout / 10) {
		if from := send(); from != session {
			t.Fatalf("the session moved from %s to %s while in use", session, from)
		}
	}
	for end := time.Now().Add(timeout * 3 / 2); time.Now().Before(end); time.Sleep(timeout / 10) {
		_, err := server.WriteToUDPAddrPort([]byte("down"), session)
		lab.Must(t, "reply", err)
		_, err = client.Read(buf)
		lab.Must(t, "receive a reply", err)
	}
	a.WaitMetric(t, 1, "tsappliance_flows_total", "protocol=udp")

	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=udp")
	send()
	a.WaitMetric(t, 2, "tsappliance_flows_total", "protocol=udp")
}

// The backend closes first, which leaves each of the client's ports in
// TIME-WAIT on the appliance when the client comes round to it again.
func TestConnectionsReuseTheClientsPorts(t *testing.T) {
	const ports, count = 200, 3000
	s := newSite(t)
	a := s.dnat(t)
	s.backend.ServeTCP(t, everywhere(80), say("bye"))
	s.client.Sysctl(t, "ipv4/ip_local_port_range", fmt.Sprint(20000, 20000+ports-1))

	for i := range count {
		to := at([]netip.Addr{a.Node4, a.Node6}[i%2], 80)
		conn, err := s.client.DialContext(t.Context(), "tcp", to.String())
		if err == nil {
			err = errors.Join(readFarewell(conn), conn.Close())
		}
		if err != nil {
			t.Fatalf("connection %d, to %s: %v", i, to, err)
		}
	}
	a.WaitMetric(t, 0, "tsappliance_refused_total", "protocol=tcp", "reason=handshake_failed")
	a.WaitMetric(t, float64(count), "tsappliance_flows_total", "protocol=tcp")
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

func readFarewell(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		return err
	}
	got, err := io.ReadAll(conn)
	if err == nil && string(got) != "bye" {
		err = fmt.Errorf("read %q", got)
	}
	return err
}
