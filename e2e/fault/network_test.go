//go:build linux

package fault

import (
	"os"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
)

func TestFaultControlGoesAway(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		s.run(t)
		traffic, round := s.send(t, s.client, steady, soak.Unharmed), 0
		s.endure(t, traffic, func() {
			s.Tailnet.ControlGate.SetShut(true)
			round++
			s.write(t, steady.yaml(), router(nthRoute(round)))
			s.waitReported(t, exposure.ControlUnreachable)
			traffic.WaitFlowing(t)

			s.Tailnet.ControlGate.SetShut(false)
			s.waitAdvertised(t, nthRoute(round))
		})
	})
}

func TestFaultRelayGoesAway(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		far := s.RelayedClient(t)
		s.run(t)
		far.Reach(t, s.a)
		direct, relayed := s.send(t, s.client, steady, soak.Unharmed), s.send(t, far, steady, soak.StaysOpen)
		s.endure(t, relayed, func() {
			s.Tailnet.RelayGate.SetShut(true)
			s.waitReported(t, exposure.RelayUnreachable)
			direct.WaitFlowing(t)
			s.Tailnet.RelayGate.SetShut(false)
		})
	})
}

func TestFaultDirectPathIsCut(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		s.run(t)
		traffic := s.send(t, s.client, steady, soak.Unharmed)
		waitPath := func(path exposure.Path) {
			t.Helper()
			s.a.WaitStatus(t, "the path to be "+string(path), func(st exposure.Status) bool {
				return slices.ContainsFunc(st.Peers, func(p exposure.Peer) bool { return p.Path == path })
			})
		}
		s.endure(t, traffic, func() {
			s.SetApart(t, s.pod, s.client, true)
			waitPath(exposure.Relayed)
			traffic.WaitFlowing(t)
			s.SetApart(t, s.pod, s.client, false)
			waitPath(exposure.Direct)
		})
	})
}

func TestFaultDNSGoesAway(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		resolver, err := os.ReadFile(s.pod.Path("/etc/resolv.conf"))
		lab.Must(t, "read the resolver's settings", err)
		s.pod.WriteFile(t, "/etc/resolv.conf", string(resolver)+"options timeout:1 attempts:1\n")
		s.run(t, "--resolve-interval", "500ms")
		traffic := s.send(t, s.client, steady, soak.Unharmed)
		s.endure(t, traffic, func() {
			s.DNS.Silent.Store(true)
			s.waitReported(t, exposure.BackendStale)
			traffic.WaitFlowing(t)
			s.DNS.Silent.Store(false)
		})
	})
}
