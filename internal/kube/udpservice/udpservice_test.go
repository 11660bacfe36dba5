package udpservice

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestEndpointsOfAService(t *testing.T) {
	const port = "ports: [{port: 53, protocol: UDP, targetPort: 53}, {port: 443, protocol: UDP, targetPort: 41641, nodePort: 30001}]"
	for fields, want := range map[string]string{
		"spec: {type: NodePort, " + port + "}":           "[:30001 10.0.0.9:30001]",
		"spec: {externalIPs: [192.0.2.7], " + port + "}": "[192.0.2.7:443]",
		"spec: {type: LoadBalancer, " + port + "}":       "no address outside the cluster",
		"spec: {type: LoadBalancer, " + port + `}, status: {loadBalancer: {ingress: [{ip: "2001:db8::1"}, {hostname: lb.example.com}]}}`: "[[2001:db8::1]:443 lb.example.com:443]",
		"spec: {type: NodePort, ports: [{port: 41641, protocol: TCP, targetPort: 41641}]}":                                               "no UDP port that leads to 41641",
	} {
		var service corev1.Service
		if err := yaml.Unmarshal([]byte("{metadata: {name: udp}, "+fields+"}"), &service); err != nil {
			t.Fatal(err)
		}
		endpoints, err := Options{WireGuardPort: 41641, HostAddr: netip.MustParseAddr("10.0.0.9")}.endpointsOf(&service)
		if got := fmt.Sprint(endpoints, err); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", fields, got, want)
		}
	}
}
