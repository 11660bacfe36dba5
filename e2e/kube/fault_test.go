//go:build linux

package kube

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// The other faults are in package fault. The engines take turns at this one, since an API server is dear.
func TestFaultAPIServerGoesAway(t *testing.T) {
	const echoPort = 7
	s := newSiteWith(t, privateCluster, tailnet.Options{Configure: withoutHTTPS}, watching("service/echo", "ingress/web"))
	soak.NewBackend(t, s.backend, echoPort).Start(t)
	for name, ports := range map[string]string{
		"echo": fmt.Sprintf("{name: tcp, port: %d}, {name: udp, protocol: UDP, port: %[1]d}", echoPort),
		"app":  fmt.Sprintf("{name: main, port: %d}", soak.WebPort),
	} {
		s.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {type: ExternalName, externalName: backend.test, ports: [%s]}}", name, ports))
	}
	s.DNS.Set("backend.test", s.backend.IPv4)
	s.apply(t, ingress("web", "", "app", ""))

	for _, e := range []lab.Engine{lab.Userspace, lab.NFTables} {
		a := s.reach(t, s.newPodFor(t, e).Start(t, "--drain-timeout", "0"))
		node := a.Node4
		traffic := soak.Start(t, soak.Target{From: s.client.Host, Echo: at(node, echoPort), Web: at(node, 80), Host: string(e)}, soak.Unharmed)
		traffic.WaitFlowing(t)
		s.waitQuiet(t)
		baseline := soak.Measure(t, a)
		soak.Repeat(t, func() {
			s.server.kill()
			a.WaitProblem(t, exposure.APIUnreachable)
			wantReadyz(t, a, http.StatusOK, string(exposure.APIUnreachable))
			traffic.WaitFlowing(t)

			s.startServer(t)
			waitCured(t, a, exposure.APIUnreachable)
			traffic.WaitFlowing(t)
		})
		baseline.WaitReturned(t)
		traffic.Stop()
		a.Stop(t)
	}
	// Both pods took their identity from one Secret.
	lab.Must(t, "the nodes, with the client", differs(len(s.Tailnet.Control.AllNodes()), 2))
}

// newPodFor is newPod with the privileges and flags of an engine.
func (s *site) newPodFor(t *testing.T, e lab.Engine) *lab.Pod {
	t.Helper()
	usual := s.newPod(t)
	if e == lab.Userspace {
		return usual
	}
	kubeconfig, err := os.ReadFile(usual.Path("/kubeconfig"))
	lab.Must(t, "read the kubeconfig", err)
	p := s.PodFor(t, e)
	p.WriteFile(t, "/kubeconfig", string(kubeconfig))
	p.ServeTCP(t, apiAddr, func(conn net.Conn) { s.relay(t, conn) })
	p.Env, p.Flags = usual.Env, append(usual.Flags, "--engine", "kernel", "--firewall", e.Firewall())
	return p
}
