//go:build linux

package fault

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
)

// runEgress starts a backend on the client, and returns the way to it for a program of the pod.
func (s *site) runEgress(t *testing.T) (*soak.Backend, soak.Target) {
	t.Helper()
	peer := soak.NewBackend(t, s.client.Host, victim.port)
	peer.Start(t)
	to := func(port uint16) string { return fmt.Sprintf("%d=%s:%[1]d", port, s.client.Name) }
	s.pod.Flags = append(s.pod.Flags, "--egress", to(victim.port), "--egress-udp", to(victim.port), "--egress", to(soak.WebPort))
	s.run(t)
	s.waitWell(t)
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	return peer, soak.Target{
		From: s.pod.Host, Echo: netip.AddrPortFrom(loopback, victim.port), Web: netip.AddrPortFrom(loopback, soak.WebPort), Host: victim.host(),
	}
}

func TestFaultEgressLosesControlAndItsDirectPath(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		_, target := s.runEgress(t)
		traffic, round := soak.Start(t, target, soak.StaysOpen), 0
		traffic.WaitFlowing(t)
		s.endure(t, traffic, func() {
			s.Tailnet.ControlGate.SetShut(true)
			round++
			s.write(t, steady.yaml(), router(nthRoute(round)))
			s.waitReported(t, exposure.ControlUnreachable)
			traffic.WaitFlowing(t)
			s.SetApart(t, s.pod, s.client, true)
			traffic.WaitFlowing(t)
			s.SetApart(t, s.pod, s.client, false)
			s.Tailnet.ControlGate.SetShut(false)
		})
	})
}

func TestFaultEgressTargetDies(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		peer, target := s.runEgress(t)
		inbound, outbound := s.send(t, s.client, steady, soak.Unharmed), soak.Start(t, target, soak.Recovers)
		outbound.WaitFlowing(t)
		s.endure(t, outbound, func() {
			peer.Kill()
			outbound.WaitFailing(t)
			s.waitReported(t, exposure.BackendDown)
			inbound.WaitFlowing(t)
			peer.Start(t)
		})
	})
}
