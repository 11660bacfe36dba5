//go:build linux

package fault

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
)

func TestFaultBackendStartsLateHangsAndDies(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		b := s.newBackend(t, victim)
		s.write(t, steady.yaml(), victim.yaml())
		s.run(t, "--udp-idle-timeout", "5s")
		traffic := s.send(t, s.client, steady, soak.Unharmed)
		s.endure(t, traffic, func() {
			affected := soak.Start(t, s.target(s.client, victim), soak.Recovers)
			defer affected.Stop()
			wantDown := func() {
				t.Helper()
				refused := s.watch(t, "tsappliance_refused_total", "protocol=tcp", "reason=backend_refused")
				failed := s.watch(t, "tsappliance_http_backend_failures_total")
				affected.WaitFailing(t)
				refused(1)
				failed(1)
			}
			wantDown()
			b.Start(t)
			affected.WaitFlowing(t)

			patient := s.send(t, s.client, victim, soak.Unharmed)
			b.Hang(func() {
				affected.WaitFailing(t)
				s.waitAtLeast(t, 4, "tsappliance_http_requests_in_flight")
				traffic.WaitFlowing(t)
			})
			patient.WaitFlowing(t)
			patient.Stop()
			affected.WaitFlowing(t)

			b.Kill()
			wantDown()
			s.waitReported(t, exposure.BackendDown)
			b.Start(t)
			affected.WaitFlowing(t)
			s.waitWell(t)
			affected.Stop()
			b.Kill() // as the next round expects it
		})
	})
}

// Files count as written only after 100 ms, so DNS sets the pace, and the files change beside it.
func TestFaultPlansChangeTenTimesASecond(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		backends := []*soak.Backend{s.newBackend(t, victim), s.newBackend(t, victim)}
		for _, b := range backends {
			b.Start(t)
		}
		s.write(t, steady.yaml(), victim.yaml())
		s.run(t, "--resolve-interval", "30ms", "--udp-idle-timeout", "5s")
		traffic, edits := s.send(t, s.client, steady, soak.Unharmed), 0
		s.endure(t, traffic, func() {
			moved := s.send(t, s.client, victim, soak.Recovers)
			defer moved.Stop()
			const changes = 50
			began, tick := time.Now(), time.NewTicker(100*time.Millisecond)
			defer tick.Stop()
			for i := range changes {
				if <-tick.C; i%3 == 0 {
					edits++
					s.write(t, steady.yaml(fmt.Sprint("/", edits)), victim.yaml(), extraPort(3000+edits%1000), router(nthRoute(edits)))
				}
				s.DNS.Set(victim.host(), backends[i%2].IPv4)
				s.waitResolved(t, backends[i%2].IPv4)
			}
			t.Logf("%d changes of address, and a third as many edits, in %v", changes, time.Since(began))
			s.waitAdvertised(t, nthRoute(edits))
			moved.WaitFlowing(t)
			for _, b := range backends { // this ends the idle connections to them
				b.Kill()
				b.Start(t)
			}
		})
	})
}

func extraPort(port int) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: extra, annotations: {tailscale.com/expose: "true"}},
  spec: {type: ExternalName, externalName: %s, ports: [{port: %d}]}}`, steady.host(), port)
}

func (s *site) waitResolved(t *testing.T, addr netip.Addr) {
	t.Helper()
	s.a.WaitStatus(t, "a Plan with "+addr.String(), func(st exposure.Status) bool {
		return slices.ContainsFunc(st.Exposures, func(e exposure.Exposure) bool {
			return len(e.Resolved) == 1 && e.Resolved[0].Host.Addr == addr
		})
	})
}
