//go:build linux

package kube

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const ourPods = "{app.kubernetes.io/name: tsappliance, app.kubernetes.io/instance: tsappliance, app.kubernetes.io/component: appliance}"

// egressSite has one pod of the chart. Nothing here follows selectors, so the tests say when it is ready.
type egressSite struct {
	*site
	a         *lab.Appliance
	workloads map[string]corev1.PodSpec
}

func newEgressSite(t *testing.T) *egressSite {
	s := &egressSite{site: newSite(t, watching("egress"))}
	s.workloads = s.install(t, values{Watch: s.watch, Cleanup: toggle{true}})
	s.a = s.reach(t, s.chartPod(t, s.workloads["StatefulSet"], 0).Start(t, "--handover-delay=0s"))
	serveName(t, s.client.Host, at(s.client.Node4, 443), "peer")
	return s
}

// placeholder is a Service as the operator's users write it.
func (s *egressSite) placeholder(name, more string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s, annotations: {tailscale.com/tailnet-fqdn: %s.%s, %s}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 443}]}}`, name, s.client.Name, tailnet.Domain, more)
}

// proxyOf waits until a Service leads to one of the appliance's, and returns that.
func (s *egressSite) proxyOf(t *testing.T, name string) (proxy corev1.Service) {
	t.Helper()
	lab.WaitFor(t, "the proxy Service of "+name, func() error {
		target := get[corev1.Service](t, s.scope, services, name).Spec.ExternalName
		proxyName, _ := strings.CutSuffix(target, "."+s.namespace+".svc.cluster.local")
		o, err := s.resource(services).Get(t.Context(), proxyName, metav1.GetOptions{})
		if err == nil {
			proxy = convert[corev1.Service](t, o)
		}
		return err
	})
	return proxy
}

func (s *egressSite) markReady(t *testing.T, service corev1.Service) {
	port := service.Spec.Ports[0]
	s.apply(t, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: %q, port: %d}],
metadata: {name: %s, labels: {%s: %[3]s}}, endpoints: [{addresses: [%[5]s]}]}`, port.Name, port.TargetPort.IntVal, service.Name, discoveryv1.LabelServiceName, s.a.IPv4))
}

func (s *egressSite) waitCondition(t *testing.T, name, kind, reason string) {
	t.Helper()
	lab.WaitFor(t, kind+" of "+name, func() error {
		c := meta.FindStatusCondition(get[corev1.Service](t, s.scope, services, name).Status.Conditions, kind)
		if c == nil || c.Reason != reason {
			return fmt.Errorf("it is %+v", c)
		}
		return nil
	})
}

// wantCarried calls as kube-proxy would.
func (s *egressSite) wantCarried(t *testing.T, service corev1.Service) {
	t.Helper()
	conn := s.backend.Dial(t, "tcp", netip.AddrPortFrom(s.a.IPv4, uint16(service.Spec.Ports[0].TargetPort.IntVal)))
	_, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	lab.Must(t, "ask", errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	if got, err := io.ReadAll(conn); !strings.Contains(string(got), "peer") {
		t.Errorf("%s answers %q, %v", service.Name, got, err)
	}
}

func TestEachEgressServiceThatIsReadyConnects(t *testing.T) {
	s := newEgressSite(t)
	var all []string
	for i := range 50 {
		all = append(all, s.placeholder(fmt.Sprint("db", i), ""))
	}
	s.apply(t, all...)
	for i := range all {
		name := fmt.Sprint("db", i)
		proxy := s.proxyOf(t, name)
		s.waitCondition(t, name, "TailscaleProxyReady", "ProxyPending")
		s.markReady(t, proxy)
		s.waitCondition(t, name, "TailscaleProxyReady", "ProxyCreated")
		s.wantCarried(t, proxy)
	}

	s.a.Stop(t)
	launch(t, s.chartPod(t, s.workloads["Job"], 0), "cleanup").WantExit(t, 0)
	left, err := s.resource(services).List(t.Context(), metav1.ListOptions{})
	lab.Must(t, "list the Services", err)
	lab.Must(t, "the number of Services", differs(len(left.Items), len(all)))
	lab.Must(t, "the conditions", differs(get[corev1.Service](t, s.scope, services, "db0").Status.Conditions, nil))
	for _, account := range []string{release, cleanupAccount} {
		refused := s.requests(t, s.user(account), func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden })
		lab.Must(t, "the requests that "+account+" was refused", differs(refused, nil))
	}
}

func TestEgressServiceHeals(t *testing.T) {
	s := newEgressSite(t)
	service := s.placeholder("db", "tailscale.com/proxy-group: "+release)
	s.apply(t, service, s.placeholder("theirs", "tailscale.com/proxy-group: another"))
	first := s.proxyOf(t, "db")
	s.markReady(t, first)
	for _, harm := range []func(){
		func() { s.delete(t, services, first.Name) },
		func() { s.patch(t, services, first.Name, "spec: {selector: {app: other}}") },
		func() { s.apply(t, service) },
	} {
		harm()
		lab.WaitFor(t, "the selector", func() error { return differs(s.proxyOf(t, "db").Spec.Selector, first.Spec.Selector) })
		s.waitCondition(t, "db", "TailscaleEgressSvcReady", "ReadyToRouteTraffic")
		s.a.WaitStatus(t, "the port", func(st exposure.Status) bool {
			return len(st.Exposures) == 1 && st.Exposures[0].State == exposure.Serving
		})
		s.wantCarried(t, s.proxyOf(t, "db"))
	}
	lab.Must(t, "another group's Service", differs(get[corev1.Service](t, s.scope, services, "theirs").Spec.ExternalName, "placeholder"))

	s.patch(t, services, "db", "metadata: {annotations: {tailscale.com/tailnet-ip: 100.64.0.1}}")
	s.waitCondition(t, "db", "TailscaleEgressSvcValid", "EgressSvcInvalid")
	s.patch(t, services, "db", "metadata: {annotations: {tailscale.com/tailnet-ip: null, tailscale.com/tailnet-fqdn: absent.example.test}}")
	s.a.WaitProblem(t, exposure.TargetUnresolved)
	s.waitCondition(t, "db", "TailscaleEgressSvcReady", "NotReadyToRouteTraffic")

	s.delete(t, services, "db")
	lab.WaitFor(t, "the proxy Service to go", func() error {
		_, err := s.resource(services).Get(t.Context(), first.Name, metav1.GetOptions{})
		return differs(err != nil, true)
	})
}

func TestEgressServiceThatSelectsOurPodsIsNeverChanged(t *testing.T) {
	s := newEgressSite(t)
	s.apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: db, annotations: {tailscale.com/tailnet-ip: %s}},
  spec: {selector: %s, ports: [{port: 443, targetPort: 8443}]}}`, s.client.Node4, ourPods))
	service := get[corev1.Service](t, s.scope, services, "db")
	s.markReady(t, service)
	s.waitCondition(t, "db", "TailscaleProxyReady", "ProxyCreated")
	s.wantCarried(t, service)
	writes := s.asked(t, func(r request) bool {
		return r.isWrite() && r.ObjectRef.Resource == "services" && r.ObjectRef.Subresource == ""
	})
	lab.Must(t, "the writes of Services", differs(writes, nil))
}
