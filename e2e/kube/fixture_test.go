//go:build linux

package kube

import (
	"crypto/x509"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	// ownHost is a name in the user's own domain, for which a TLS Secret is needed.
	ownHost = "web.example.com"
	// ourBalancer is the part of a Service's spec that asks for an address of ours.
	ourBalancer = "type: LoadBalancer, loadBalancerClass: tsappliance, allocateLoadBalancerNodePorts: false"
	plain       = "type: ClusterIP"
)

// addService creates a Service with one port, on which the backend answers with
// the Service's name. More is the rest of its spec.
func (s *site) addService(t *testing.T, name string, port uint16, more string) {
	t.Helper()
	s.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {ports: [{name: main, port: %d}], %s}}", name, port, more))
	ip := s.clusterIP(t, name)
	// A Service that is made again may draw the address of a deleted one.
	if !slices.Contains(s.taken, ip) {
		s.taken = append(s.taken, ip)
		s.backend.AddAddr(t, "lan", netip.PrefixFrom(ip, ip.BitLen()))
	}
	serveName(t, s.backend, at(ip, port), name)
}

func (s *site) clusterIP(t *testing.T, service string) netip.Addr {
	t.Helper()
	ip, err := netip.ParseAddr(get[corev1.Service](t, s.scope, services, service).Spec.ClusterIP)
	lab.Must(t, "read the ClusterIP", err)
	return ip
}

// ingress leads host, or with "" every host, to a Service. More is the rest of its spec.
func ingress(name, host, service, more string) string {
	return fmt.Sprintf(`
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: %s}
spec: {rules: [{host: %q, http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: %s, port: {name: main}}}}]}}], %s}`,
		name, host, service, more)
}

// secureIngress serves ownHost with the certificate of the Secret "cert".
func secureIngress(name, service string) string {
	return ingress(name, ownHost, service, "tls: [{hosts: ["+ownHost+"], secretName: cert}]")
}

func connector(name, spec string) string {
	return fmt.Sprintf("{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: %s}, spec: {%s}}", name, spec)
}

// putCertificate writes a new certificate for ownHost to the Secret "cert". The
// roots that it returns verify this certificate and no other.
func (s *site) putCertificate(t *testing.T) *x509.CertPool {
	t.Helper()
	ca, err := pki.NewAuthority("web")
	lab.Must(t, "make an authority", err)
	cert, err := ca.Issue(time.Now().AddDate(0, 3, 0), ownHost)
	lab.Must(t, "issue a certificate", err)
	s.apply(t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: cert}, type: kubernetes.io/tls, stringData: {tls.crt: %q, tls.key: %q}}",
		cert.CertPEM, cert.KeyPEM))
	return ca.Pool()
}
