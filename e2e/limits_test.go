//go:build linux

package e2e

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// Each limit is 2 for a peer and 3 overall. The greedy peer uses both of its
// addresses, which must not double its share.
func testLimits(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	greedy, other := s.client, s.Client(t)
	serveEcho(t, s.backend, 7)
	serveName(t, s.backend, 80, "backend")
	start := func(t *testing.T, args ...string) *lab.Appliance {
		a := s.PodFor(t, e).Run(t, append(args, "--dnat", s.backend.IPv4.String())...)
		greedy.Reach(t, a)
		other.Reach(t, a)
		return a
	}

	t.Run("flows", func(t *testing.T) {
		a := start(t, "--max-flows", "3", "--max-flows-per-peer", "2")
		first, second := openEcho(t, greedy, "tcp", at(a.Node4, 7)), openEcho(t, greedy, "tcp", at(a.Node6, 7))
		wantRefusedAs(t, a, "peer_flow_limit", greedy, "tcp", at(a.Node4, 80))
		openEcho(t, other, "tcp", at(a.Node4, 7))
		wantRefusedAs(t, a, "flow_limit", other, "tcp", at(a.Node4, 80))
		pass(t, second, second, "unharmed")

		lab.Must(t, "close", first.Close())
		waitName(t, greedy, at(a.Node4, 80), "backend")
	})

	t.Run("UDP sessions", func(t *testing.T) {
		a := start(t, "--max-udp-sessions", "3", "--max-udp-sessions-per-peer", "2")
		first := openEcho(t, greedy, "udp", at(a.Node4, 7))
		openEcho(t, greedy, "udp", at(a.Node6, 7))
		wantRefusedAs(t, a, "peer_session_limit", greedy, "udp", at(a.Node4, 80))
		openEcho(t, other, "udp", at(a.Node4, 7))
		wantRefusedAs(t, a, "session_limit", other, "udp", at(a.Node4, 80))
		pass(t, first, first, "unharmed")
		wantName(t, greedy, "tcp", at(a.Node4, 80), "backend")
	})

	t.Run("pending dials", func(t *testing.T) {
		a := start(t, "--max-pending-dials", "3", "--max-pending-dials-per-peer", "2",
			"--dial-timeout", "5m", "--tcp", "81="+at(lab.Silent, 80).String())
		dialInBackground(t, greedy, at(a.Node4, 81))
		dialInBackground(t, greedy, at(a.Node6, 81))
		a.WaitMetric(t, 2, "tsappliance_pending_dials")
		wantCounted(t, a, "tcp", "peer_dial_limit", func() { wantDropped(t, greedy, at(a.Node4, 80)) })
		wantName(t, other, "tcp", at(a.Node4, 80), "backend")

		dialInBackground(t, other, at(a.Node4, 81))
		a.WaitMetric(t, 3, "tsappliance_pending_dials")
		wantCounted(t, a, "tcp", "dial_limit", func() { wantDropped(t, other, at(a.Node4, 81)) })
	})

	t.Run("shares", func(t *testing.T) {
		const all = 4
		a := start(t, "--max-flows", "8", "--max-udp-sessions", "4", "--max-pending-dials", "4",
			"--dial-timeout", "5m", "--tcp", "81="+at(lab.Silent, 80).String())
		for range all {
			openEcho(t, greedy, "udp", at(a.Node4, 7))
			openEcho(t, greedy, "tcp", at(a.Node4, 7))
		}
		openEcho(t, other, "udp", at(a.Node4, 7))
		a.WaitMetric(t, 1, "tsappliance_refused_total", "protocol=udp", "reason=gave_way")

		var dials sync.WaitGroup
		t.Cleanup(dials.Wait)
		for range all {
			dials.Go(func() { _, _ = askName(t.Context(), greedy, "tcp", at(a.Node4, 81)) }) // it gives way, or ends with the test
		}
		a.WaitMetric(t, all, "tsappliance_pending_dials")
		wantName(t, other, "tcp", at(a.Node4, 80), "backend")
	})
}

// dialInBackground keeps sending SYNs until the test ends.
func dialInBackground(t *testing.T, c *lab.Client, to netip.AddrPort) {
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	wg.Go(func() {
		if name, err := askName(t.Context(), c, "tcp", to); context.Cause(t.Context()) == nil {
			t.Errorf("the dial to %s ended early: %q, %v", to, name, err)
		}
	})
}
