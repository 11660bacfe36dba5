package deploy

import (
	"slices"
	"strings"
	"testing"
)

func wantLines(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	for _, line := range want {
		if !slices.Contains(got, line) {
			t.Errorf("%s lacks %s:\n%s", what, line, strings.Join(got, "\n"))
		}
	}
}

func TestEachWayToADirectPath(t *testing.T) {
	const port = "containers.args=--wireguard-port=41641"
	for values, want := range map[string][]string{
		"direct: {via: NodePort}":                                    {port, "containers.args=--endpoint-service=tsappliance-0-udp", "containers.env.name=HOST_IP"},
		"direct: {via: LoadBalancer}, vips: [10.0.0.1], replicas: 2": {port, "containers.args=--endpoint-service=tsappliance-$(POD_ORDINAL)-udp"},
		"direct: {via: hostPort}":                                    {port, "containers.args=--advertise-endpoint=[$(HOST_IP)]:41641", "containers.ports.hostPort=41641"},
		"direct: {via: hostNetwork}":                                 {port, "hostNetwork=true", "dnsPolicy=ClusterFirstWithHostNet"},
		"direct: {port: 5000, endpoints: ['192.0.2.1:443']}":         {"containers.args=--wireguard-port=5000", "containers.args=--advertise-endpoint=192.0.2.1:443"},
	} {
		wantLines(t, "with "+values+" the pod", render(t, "tsappliance", "{watch: [ingress], "+values+"}")["StatefulSet/tsappliance"].pod(), want...)
	}
	if pod := render(t, "tsappliance", "{watch: [ingress], nodePerObject: true, direct: {via: hostNetwork}}")["Deployment/tsappliance"].pod(); slices.Contains(pod, port) {
		t.Error("many nodes are given one port")
	}
}

func TestEachReplicaHasAUDPServiceOfItsOwn(t *testing.T) {
	spec := render(t, "tsappliance", group+"direct: {via: NodePort, nodePort: 30100}")["Service/tsappliance-2-udp"].Spec.Rest
	selector, ports := spec["selector"], spec["ports"]
	wantLines(t, "the third Service", append(flatten("", &selector), flatten("", &ports)...),
		"statefulset.kubernetes.io/pod-name=tsappliance-2", "nodePort=30102", "protocol=UDP")
}

func TestFederatedLoginStoresNoSecret(t *testing.T) {
	objects := render(t, "tsappliance", "{watch: [ingress], auth: {clientID: id, audience: tailnet}, cleanup: {enabled: true}}")
	for _, name := range []string{"StatefulSet/tsappliance", "Job/tsappliance-cleanup"} {
		wantLines(t, name, objects[name].pod(), "containers.env.name=TS_ID_TOKEN", "volumes.projected.sources.serviceAccountToken.audience=tailnet")
	}
	for name, o := range objects {
		if o.Kind == "Secret" {
			t.Errorf("the release has %s", name)
		}
	}
}
