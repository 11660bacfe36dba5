//go:build linux

package kube

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestNoObjectLeadsToLoopbackOrTheAdminPort(t *testing.T) {
	s := newSite(t, watching("ingress/web", "service/front"))
	pod := s.newPod(t)
	pod.WriteFile(t, "/etc/hosts", "127.0.0.1 localhost\n")
	serveName(t, pod.Host, at(netip.MustParseAddr("127.0.0.1"), 8080), "private")
	serveName(t, s.backend, at(s.backend.IPv4, 8080), "app")
	leadTo := func(host any, port uint16) {
		s.apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: app},
spec: {type: ExternalName, externalName: "%s", ports: [{name: main, port: %d}]}}`, host, port))
	}
	leadTo(s.backend.IPv4, 8080)
	s.addService(t, "front", 5432, ourBalancer)
	s.apply(t, ingress("web", "", "app", ""))
	a := s.reach(t, pod.Start(t))
	web, front := s.call(a.Node4, 80), s.call(a.Node4, 5432)
	for _, to := range []struct {
		host any
		port uint16
	}{{"localhost", 8080}, {"127.0.0.1", 8080}, {"localhost", a.Admin.Port()}, {pod.IPv4, a.Admin.Port()}} {
		leadTo(to.host, to.port)
		a.WaitProblem(t, exposure.BackendForbidden)
		web.waitAnswers(t, "no backend is available")
		leadTo(s.backend.IPv4, 8080)
		web.wait(t, "app")
		waitCured(t, a, exposure.BackendForbidden)
	}

	// The Service's pods turn out to be the appliance itself.
	front.want(t, "front")
	s.apply(t, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: main, port: %d}],
metadata: {name: front, labels: {kubernetes.io/service-name: front}}, endpoints: [{addresses: [%s]}]}`, a.Admin.Port(), pod.IPv4))
	a.WaitProblem(t, exposure.BackendForbidden)
	front.wantNoAnswer(t)
}
