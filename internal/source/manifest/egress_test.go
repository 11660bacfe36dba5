package manifest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

var egressCluster = Options{InCluster: true, Egress: EgressOptions{Pods: map[string]string{"app": "egress"}, Namespace: "default"}}

func egressService(name, annotations, ports string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s, annotations: {%s}}, spec: {selector: {app: egress}, ports: [%s]}}\n---\n",
		name, annotations, ports)
}

func socketsOf(spec exposure.Spec) string {
	var sockets []string
	for _, e := range exposure.Compile(spec, exposure.Facts{}).Outbound.Sockets {
		sockets = append(sockets, fmt.Sprintf("%s/%d>%s", e.Socket.Protocol, e.Socket.Addr.Port(), e.Target))
	}
	return strings.Join(sockets, " ")
}

func TestCallersOfAnEgressServiceNeverReachAnothersTarget(t *testing.T) {
	const fqdn, port = "tailscale.com/tailnet-fqdn: ", "{port: 5432}"
	production := egressService("production", fqdn+"prod", port)
	for _, c := range []struct{ other, want string }{
		{egressService("staging", fqdn+"stage", "{port: 5432, targetPort: 5433}"), "tcp/5432>prod:5432 tcp/5433>stage:5432"},
		{egressService("staging", fqdn+"stage", "{port: 5432, protocol: UDP}"), "tcp/5432>prod:5432 udp/5432>stage:5432"},
		{egressService("alias", fqdn+"prod", port), "tcp/5432>prod:5432"},
		{egressService("staging", fqdn+"stage", port+", {port: 80}"), "tcp/80>stage:80"},
		{egressService("staging", fqdn+"prod", "{port: 6432, targetPort: 5432}"), ""},
		// The callers of these arrive too, though the Service is refused or is not ours.
		{egressService("staging", fqdn+"'not a name'", port), ""},
		{egressService("staging", fqdn+"prod, tsappliance.io/allow: ann", port), ""},
		{egressService("staging", fqdn+"stage, tailscale.com/proxy-group: theirs", port), ""},
		{egressService("staging", "tailscale.io/tailnet-fqdn: stage", port), ""},
	} {
		for _, opts := range []Options{{}, egressCluster} {
			spec, _ := translateText(t, production+c.other, opts)
			if got := socketsOf(spec); got != c.want {
				t.Errorf("beside %s(in a cluster: %t) the sockets are %q, want %q", c.other, opts.InCluster, got, c.want)
			}
		}
	}
}

func TestAProxyServiceLeavesAPortThatAnotherServiceLeadsTo(t *testing.T) {
	objects, err := Decode("", []byte(`{apiVersion: v1, kind: Service, metadata: {name: production, annotations: {tailscale.com/tailnet-fqdn: prod}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 5432}]}}`))
	must(t, err)
	_, needs := translateHome(objects, egressCluster)
	proxy := needs.ProxyServices.Save[0]
	port := proxy.Spec.Ports[0].TargetPort.IntVal
	objects = append(objects, &Object{Ref: kube.RefOf(kube.KindService, proxy), Role: Candidate, Value: proxy})
	if spec, _ := translateHome(objects, egressCluster); socketsOf(spec) != fmt.Sprintf("tcp/%d>prod:5432", port) {
		t.Fatalf("the sockets are %q", socketsOf(spec))
	}

	staging, err := Decode("", []byte(egressService("staging", "tailscale.com/tailnet-fqdn: stage", fmt.Sprintf("{port: 5432, targetPort: %d}", port))))
	must(t, err)
	spec, needs := translateHome(append(objects, staging...), egressCluster)
	if socketsOf(spec) != "" || len(needs.ProxyServices.Save) != 1 || needs.ProxyServices.Save[0].Spec.Ports[0].TargetPort.IntVal == port {
		t.Errorf("the sockets are %q, and the proxy Services to save %v; want none, and one on another port", socketsOf(spec), needs.ProxyServices.Save)
	}
}
