//go:build linux

package kube

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const serviceReady = "tsappliance.io/Ready"

func (s *site) ingressStatus(t *testing.T, name string) []networkingv1.IngressLoadBalancerIngress {
	t.Helper()
	return get[networkingv1.Ingress](t, s.scope, ingresses, name).Status.LoadBalancer.Ingress
}

// waitIngress waits until an Ingress shows a, with these ports and no others.
func (s *site) waitIngress(t *testing.T, name string, a *lab.Appliance, ports ...int32) {
	t.Helper()
	want := networkingv1.IngressLoadBalancerIngress{Hostname: fqdnOf(t, a), IP: a.Node4.String()}
	for _, port := range ports {
		want.Ports = append(want.Ports, networkingv1.IngressPortStatus{Port: port, Protocol: corev1.ProtocolTCP})
	}
	want6 := want
	want6.IP = a.Node6.String()
	lab.WaitFor(t, "the status of ingress/"+name, func() error {
		return differs(s.ingressStatus(t, name), []networkingv1.IngressLoadBalancerIngress{want, want6})
	})
}

func (s *site) waitNoAddress(t *testing.T, name string) {
	t.Helper()
	lab.WaitFor(t, "the address of ingress/"+name+" to go", func() error { return differs(s.ingressStatus(t, name), nil) })
}

func (s *site) serviceStatus(t *testing.T, name string) corev1.ServiceStatus {
	t.Helper()
	return get[corev1.Service](t, s.scope, services, name).Status
}

// waitService waits until a Service is called ready, and returns its status.
func (s *site) waitService(t *testing.T, name string) (status corev1.ServiceStatus) {
	t.Helper()
	lab.WaitFor(t, "service/"+name+" to be ready", func() error {
		if status = s.serviceStatus(t, name); !meta.IsStatusConditionTrue(status.Conditions, serviceReady) {
			return fmt.Errorf("its conditions are %+v", status.Conditions)
		}
		return nil
	})
	return status
}

// eventsOf returns the Events with a reason about the object called name.
func (s *site) eventsOf(t *testing.T, name string, reason exposure.Reason) []corev1.Event {
	t.Helper()
	list, err := s.resource(events).List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + name + ",reason=" + string(reason)})
	lab.Must(t, "list Events", err)
	return convert[corev1.EventList](t, list).Items
}

// waitEvent waits for an Event, and fails if it was recorded more than once.
func (s *site) waitEvent(t *testing.T, name string, reason exposure.Reason) corev1.Event {
	t.Helper()
	var found []corev1.Event
	lab.WaitFor(t, "an Event "+string(reason)+" on "+name, func() error {
		found = s.eventsOf(t, name, reason)
		return differs(len(found) > 0, true)
	})
	if len(found) > 1 || found[0].Count > 1 || found[0].Type != corev1.EventTypeWarning {
		t.Fatalf("the Events are %+v, want one warning", found)
	}
	return found[0]
}

// state returns the content of the state Secret.
func (s *site) state(t *testing.T) map[string]string {
	t.Helper()
	data := map[string]string{}
	for key, value := range get[corev1.Secret](t, s.scope, secrets, stateSecret).Data {
		data[key] = string(value)
	}
	return data
}

func (s *site) waitState(t *testing.T, key, want string) {
	t.Helper()
	lab.WaitFor(t, key+" in the Secret", func() error { return differs(s.state(t)[key], want) })
}

func fqdnOf(t *testing.T, a *lab.Appliance) string {
	t.Helper()
	fqdn := a.Status(t).FQDN
	if fqdn == "" {
		t.Fatalf("%s has no name", a.Name)
	}
	return fqdn
}

// waitJoined is WaitReady for an appliance that may have a Problem.
func waitJoined(t *testing.T, a *lab.Appliance) *lab.Appliance {
	t.Helper()
	addrs := a.WaitStatus(t, "addresses", func(st exposure.Status) bool { return len(st.Addresses) == 2 }).Addresses
	a.Node4, a.Node6 = addrs[0], addrs[1]
	return a
}

func waitCured(t *testing.T, a *lab.Appliance, reason exposure.Reason) {
	t.Helper()
	a.WaitStatus(t, string(reason)+" to go", func(st exposure.Status) bool {
		return !slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool { return p.Reason == reason })
	})
}

// wantReadyz expects /readyz to answer with a code, and to say each of the texts.
func wantReadyz(t *testing.T, a *lab.Appliance, want int, texts ...string) {
	t.Helper()
	code, body := a.GetAdmin(t, "/readyz")
	if code != want {
		t.Errorf("/readyz: %d %s, want %d", code, body, want)
	}
	wantText(t, "/readyz", body, texts...)
}

func wantText(t *testing.T, what, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("%s is %q, want %q in it", what, got, text)
		}
	}
}
