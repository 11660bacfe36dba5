//go:build linux

package kube

import (
	"fmt"
	"regexp"
	"testing"
)

func TestCheckJudgesALiveClusterAndWritesNothing(t *testing.T) {
	s := newGatewaySite(t, "gateway")
	s.installGatewayCRDs(t)
	s.addGateway(t)
	theirs := func(name, annotation string) string {
		return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {nginx.ingress.kubernetes.io/%s}},
spec: {ingressClassName: nginx, rules: [{host: %[1]s.example.org, http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: app, port: {name: main}}}}]}}]}}`, name, annotation)
	}
	s.apply(t, theirs("plain", "proxy-body-size: 1m"), theirs("slow", "limit-rate: '100'"), theirs("lua", "configuration-snippet: 'deny all;'"),
		`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: theirs}, spec: {gatewayClassName: envoy,
  infrastructure: {parametersRef: {group: gateway.envoyproxy.io, kind: EnvoyProxy, name: big}}, listeners: [{name: http, port: 81, protocol: HTTP}]}}`,
		"{apiVersion: v1, kind: ServiceAccount, metadata: {name: reader}}")
	s.global().apply(t,
		`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: reader},
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}, subjects: [{kind: ServiceAccount, name: reader, namespace: `+s.namespace+`}]}`)
	pod := s.barePod(t)
	s.mountToken(t, pod.Container, "reader")
	p := pod.Exec(t, "tsappliance", "check", "--cluster")
	p.WantExit(t, 1)
	for _, want := range []string{
		`the same +ingress/\S+/plain\n`, `differs +ingress/\S+/slow\n.*limit-rate`, `refused +ingress/\S+/lua\n.*configuration-snippet`,
		`refused +gateway/\S+/theirs\n(  .*\n)*  .*parametersRef`,
	} {
		if !regexp.MustCompile(want).MatchString(p.Stdout.String()) {
			t.Errorf("no %s in:\n%s", want, p.Stdout.String())
		}
	}
	if writes := s.requests(t, s.user("reader"), request.isWrite); len(writes) > 0 {
		t.Errorf("check wrote: %v", writes)
	}
}
