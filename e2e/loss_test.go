//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// loseTunnelPackets drops that share of the UDP which reaches h from outside, until stop.
func loseTunnelPackets(t *testing.T, h *lab.Host, percent int) (lost func() int, stop func()) {
	h.Command(t, "nft", fmt.Sprintf(`add table inet lossy; add chain inet lossy input { type filter hook input priority 0; };
		add counter inet lossy lost;
		add rule inet lossy input iifname "wan" meta l4proto udp numgen random mod 100 <= %d counter name lost drop`, percent-1))
	lost = func() (packets int) {
		listing := h.Command(t, "nft", "list", "counter", "inet", "lossy", "lost")
		_, count, _ := strings.Cut(listing, "packets ")
		_, err := fmt.Sscan(count, &packets)
		lab.Must(t, "read the counter", err)
		return packets
	}
	return lost, func() { h.Command(t, "nft", "delete", "table", "inet", "lossy") }
}

// The answer comes after the client's FIN, so a bare ACK follows each FIN that is lost.
func testClosedConnectionsAreNotCountedAfterLoss(t *testing.T, e lab.Engine) {
	const connections, request, answer = 200, "request", "the answer"
	s := newSiteFor(t, e)
	s.backend.ServeTCP(t, everywhere(80), func(conn net.Conn) {
		_, _ = io.ReadFull(conn, make([]byte, len(request))) // the client checks what arrives
		_, _ = io.WriteString(conn, answer)
		_, _ = io.Copy(io.Discard, conn)
	})
	a := s.dnat(t, "--drain-timeout", forever)
	lostUp, _ := loseTunnelPackets(t, s.pod.Host, 5)
	lostDown, _ := loseTunnelPackets(t, s.client.Host, 5)

	var wg sync.WaitGroup
	for range connections {
		conn := s.client.Dial(t, "tcp", at(a.Node4, 80)).(*net.TCPConn)
		_, err := io.WriteString(conn, request)
		lab.Must(t, "send", errors.Join(err, conn.CloseWrite()))
		wg.Go(func() {
			got, err := io.ReadAll(conn)
			if err != nil || string(got) != answer {
				t.Errorf("read %q, %v", got, err)
			}
		})
	}
	wg.Wait()
	if lostUp() == 0 || lostDown() == 0 {
		t.Fatal("no packet was lost")
	}
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
	a.WaitMetric(t, float64(connections*len(request)), "tsappliance_bytes_total", "direction=to_backend")
	a.WaitMetric(t, float64(connections*len(answer)), "tsappliance_bytes_total", "direction=to_client")
	a.Stop(t)
}

// Nothing repeats a reset, so only a probe can find that the client has gone.
func testDrainDoesNotWaitForALostReset(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	a := s.dnat(t, "--drain-timeout", forever)
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)
	lab.Must(t, "leave the probing to the appliance", server.SetKeepAlive(false))
	pass(t, client, server, "hello")

	lost, stop := loseTunnelPackets(t, s.pod.Host, 100)
	lab.Must(t, "reset", errors.Join(client.SetLinger(0), client.Close()))
	lab.Must(t, "set a deadline", server.SetDeadline(time.Now().Add(silence)))
	wantReadError(t, server, os.ErrDeadlineExceeded)
	if lost() == 0 {
		t.Fatal("no packet was lost")
	}
	stop()
	a.Stop(t)
}
