//go:build linux

package kube

import (
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const forwardClusterTraffic = `metadata: {annotations: {tailscale.com/experimental-forward-cluster-traffic-via-ingress: "true"}}`

func TestInClusterCallers(t *testing.T) {
	s := newSite(t, values{Watch: []string{"ingress/web", "ingress/private"}, TLSSecrets: []string{"cert"}})
	s.addService(t, "app", 8080, plain)
	s.apply(t, secureIngress("web", "app"), ingress("private", "private.example.com", "app", ""))
	s.patch(t, ingresses, "web", "metadata: {annotations: {tailscale.com/http-endpoint: enabled}}")
	ca := s.putCertificate(t)
	pod := s.newPod(t)
	pod.Sysctl(t, "ipv4/ip_unprivileged_port_start", "0")
	a := s.reach(t, pod.Start(t))
	secure := call{from: s.backend, to: at(pod.IPv4, 443), host: ownHost, ca: ca}
	open := call{from: s.backend, to: at(pod.IPv4, 80), host: ownHost}
	secure.wantNoAnswer(t)

	s.patch(t, ingresses, "web", forwardClusterTraffic)
	secure.wait(t, "app")
	open.wait(t, "app")

	// The annotation opens its own Ingress, and no other on the same port.
	s.call(a.Node4, 80).named("private.example.com").want(t, "app")
	open.named("private.example.com").wantNoAnswer(t)

	peer := s.call(a.Node4, 443).named(ownHost).trusting(ca)
	peer.path = "/login"
	if login, err := peer.do(t.Context(), lab.Patience); err != nil || login == "" {
		t.Errorf("a tailnet peer's identity is %q, %v; want a login", login, err)
	}
	neighbour := secure
	neighbour.path, neighbour.login = "/login", "admin@example.com"
	neighbour.want(t, "")

	s.patch(t, ingresses, "web", "metadata: {annotations: null}")
	secure.waitNoAnswer(t)
	s.call(a.Node4, 443).named(ownHost).trusting(ca).want(t, "app")
}

func TestInClusterPortThatCannotBeHadIsReported(t *testing.T) {
	s := newSite(t, watching("ingress/web"))
	s.addService(t, "app", 8080, plain)
	s.apply(t, ingress("web", "", "app", ""))
	s.patch(t, ingresses, "web", forwardClusterTraffic)
	pod := s.newPod(t)
	s.client = s.Client(t)
	a := waitJoined(t, pod.Start(t))
	wantText(t, "the cure", a.WaitProblem(t, exposure.ListenFailed).Cure, "ip_unprivileged_port_start")
	s.call(a.Node4, 80).wait(t, "app")

	pod.Sysctl(t, "ipv4/ip_unprivileged_port_start", "0")
	waitCured(t, a, exposure.ListenFailed)
	call{from: s.backend, to: at(pod.IPv4, 80)}.want(t, "app")
}
