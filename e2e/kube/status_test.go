//go:build linux

package kube

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestIngressShowsOnlyThePortsThatAreServed(t *testing.T) {
	s := newSite(t, values{Watch: []string{"ingress/web"}, TLSSecrets: []string{"cert"}})
	s.addService(t, "app", 8080, plain)
	s.apply(t, secureIngress("web", "app"))
	s.patch(t, ingresses, "web", "metadata: {annotations: {tailscale.com/http-endpoint: enabled}}")
	s.patch(t, ingresses, "web", `status: {loadBalancer: {ingress: [
  {hostname: earlier.example.com, ip: 100.64.9.9, ports: [{port: 443, protocol: TCP}]}, {ip: 100.64.9.10}]}}`, "status")
	s.client = s.Client(t)
	a := waitJoined(t, s.newPod(t).Start(t))
	s.waitIngress(t, "web", a, 80)
	s.call(a.Node4, 80).named(ownHost).wait(t, "app")

	ca := s.putCertificate(t)
	s.waitIngress(t, "web", a, 80, 443)
	s.call(a.Node4, 443).named(ownHost).trusting(ca).want(t, "app")

	s.patch(t, ingresses, "web", "metadata: {annotations: null}")
	s.waitIngress(t, "web", a, 443)

	// The next pod has the same address, and still does not believe the 443 that it finds.
	a.Stop(t)
	s.delete(t, secrets, "cert")
	next := waitJoined(t, s.newPod(t).Start(t))
	lab.Must(t, "the address", differs(next.Node4.String(), a.Node4.String()))
	s.waitNoAddress(t, "web")
}

func TestStatusStaysThroughARollout(t *testing.T) {
	s := newSite(t, watching("service/db", "ingress/web"))
	s.addService(t, "db", 5432, ourBalancer)
	s.apply(t, ingress("web", "", "db", ""))
	a := s.newPod(t).Run(t)
	s.waitIngress(t, "web", a, 80)
	service, web := s.waitService(t, "db"), s.ingressStatus(t, "web")
	lab.Must(t, "the Service's addresses", differs(service.LoadBalancer.Ingress,
		[]corev1.LoadBalancerIngress{{Hostname: fqdnOf(t, a), IP: a.Node4.String(), IPMode: new(corev1.LoadBalancerIPModeProxy)}}))
	versions := func() []string {
		return []string{
			get[corev1.Service](t, s.scope, services, "db").ResourceVersion,
			get[networkingv1.Ingress](t, s.scope, ingresses, "web").ResourceVersion,
		}
	}
	before := versions()

	a.Stop(t)
	lab.Must(t, "the Service's status after SIGTERM", differs(s.serviceStatus(t, "db"), service))
	lab.Must(t, "the Ingress's status after SIGTERM", differs(s.ingressStatus(t, "web"), web))

	s.newPod(t).Run(t)
	s.waitQuiet(t)
	lab.Must(t, "the objects' versions under the next pod", differs(versions(), before))
}

func TestEachProblemIsOneEvent(t *testing.T) {
	s := newSite(t, watching("ingress/broken", "ingress/secure"))
	s.addService(t, "app", 8080, plain)
	s.apply(t, ingress("broken", "broken.example.com", "absent", ""), ingress("secure", "", "app", "tls: [{hosts: [shop]}]"))
	wantEvents := func() {
		t.Helper()
		event := s.waitEvent(t, "broken", exposure.InvalidIngressBackend)
		wantText(t, "the Event's message", event.Message, "absent", "spec.rules[0]")
		// kubectl describe finds Events by UID.
		lab.Must(t, "the Event's object", differs(event.InvolvedObject.UID, get[networkingv1.Ingress](t, s.scope, ingresses, "broken").UID))
		s.waitEvent(t, "secure", exposure.HTTPSNotEnabled)
	}
	a := s.newPod(t).Start(t)
	wantEvents()

	s.patch(t, ingresses, "broken", "metadata: {labels: {edited: once}}")
	s.waitQuiet(t)
	wantEvents()

	a.Stop(t)
	a = s.newPod(t).Start(t)
	a.WaitProblem(t, exposure.InvalidIngressBackend)
	a.WaitProblem(t, exposure.HTTPSNotEnabled)
	s.waitQuiet(t)
	wantEvents()
}

// waitQuiet waits until the appliance has written nothing for a while, and
// returns what it has written.
func (s *site) waitQuiet(t *testing.T) (writes []request) {
	t.Helper()
	const quiet = 2 * time.Second
	since := time.Now()
	lab.WaitFor(t, "the writes to end", func() error {
		if now := s.asked(t, request.isWrite); len(now) != len(writes) {
			writes, since = now, time.Now()
		}
		if time.Since(since) < quiet {
			return fmt.Errorf("the latest are %v", writes[max(0, len(writes)-5):])
		}
		return nil
	})
	return writes
}

func TestSettledApplianceWritesNothing(t *testing.T) {
	s := newSite(t, watching("service/db", "ingress/web", "ingress/broken", "connector/lan"))
	s.addService(t, "db", 5432, ourBalancer)
	s.apply(t, ingress("web", "", "db", ""), ingress("broken", "broken.example.com", "absent", ""),
		connector("lan", "subnetRouter: {advertiseRoutes: ["+lab.LAN.String()+"]}"))
	s.client = s.Client(t)
	a := waitJoined(t, s.newPod(t).Start(t))
	s.waitIngress(t, "web", a, 80)
	s.waitService(t, "db")
	s.waitEvent(t, "broken", exposure.InvalidIngressBackend)
	s.call(a.Node4, 5432).wait(t, "db")
	lab.WaitFor(t, "the client among the stored peers", func() error { return differs(s.state(t)["tsappliance-peers"] != "", true) })
	settled := len(s.waitQuiet(t))
	if settled == 0 {
		t.Fatal("the audit log shows no write at all, so it would miss the next")
	}

	// None of this is news: a new peer that sends nothing, traffic, and edits that change nothing served.
	s.Client(t)
	// It lasts longer than the appliance waits to repeat a write.
	for i := range 6 {
		s.call(a.Node4, 80).want(t, "db")
		s.patch(t, ingresses, "web", fmt.Sprintf(`metadata: {labels: {edit: "%d"}}`, i))
		time.Sleep(time.Second)
	}
	lab.Must(t, "the writes once settled", differs(s.asked(t, request.isWrite)[settled:], nil))
}
