//go:build linux

package kube

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestAnotherBalancersAddressStays(t *testing.T) {
	s := newSite(t, watching("service/public"))
	s.addService(t, "public", 5432, plain)
	s.patch(t, services, "public", "spec: {type: LoadBalancer}")
	s.patch(t, services, "public", "status: {loadBalancer: {ingress: [{hostname: lb.example.com}]}}", "status")
	s.newPod(t).Run(t)
	lab.Must(t, "the addresses", differs(s.waitService(t, "public").LoadBalancer.Ingress, []corev1.LoadBalancerIngress{{Hostname: "lb.example.com"}}))
}

func TestAnotherWritersSecretKeyStays(t *testing.T) {
	s := newSite(t, watching("ingress"))
	s.apply(t, "{apiVersion: v1, kind: Secret, metadata: {name: state}, stringData: {authkey: old}}")
	s.newPod(t).Run(t)
	id := s.state(t)["device_id"]
	s.patch(t, secrets, "state", "stringData: {authkey: new, device_id: spoilt}")
	s.waitState(t, "device_id", id)
	lab.Must(t, "the other key", differs(s.state(t)["authkey"], "new"))
}

func TestAnEarlierWritersConnectorStatusGoes(t *testing.T) {
	s := newSite(t, watching("connector/exit"))
	s.apply(t, connector("exit", "exitNode: true"))
	s.patch(t, connectors, "exit", "status: {subnetRoutes: 10.0.0.0/8}", "status")
	s.newPod(t).Run(t)
	lab.WaitFor(t, "the old routes to go", func() error {
		return differs(get[connectorObject](t, s.scope, connectors, "exit").Status.roles, roles{IsExitNode: true})
	})
}

func TestContestedStatusIsReported(t *testing.T) {
	s := newSite(t, watching("service/db"))
	s.addService(t, "db", 5432, ourBalancer)
	a := s.newPod(t).Run(t)
	lab.WaitFor(t, "the appliance to notice", func() error {
		s.patch(t, services, "db", "status: {loadBalancer: {ingress: [{hostname: rival.dev.ts.net}]}}", "status")
		problems := a.Status(t).Problems
		if !slices.ContainsFunc(problems, func(p exposure.Problem) bool { return p.Reason == exposure.StatusNotWritten }) {
			return fmt.Errorf("its Problems are %v", problems)
		}
		return nil
	})
}

func TestDeletingTheOldestObjectKeepsTheName(t *testing.T) {
	s := newSite(t, watching("ingress/a", "ingress/b"))
	s.addService(t, "app", 8080, plain)
	s.apply(t, ingress("a", "a.example.com", "app", ""), ingress("b", "b.example.com", "app", ""))
	a := s.newPod(t).Run(t)
	name := a.Status(t).Hostname
	wantText(t, "the name", name, "-a-ingress")
	s.delete(t, ingresses, "a")
	a.WaitProblem(t, exposure.ResourceNotFound)
	lab.Must(t, "the name", differs(a.Status(t).Hostname, name))
	s.waitEvent(t, a.Name, exposure.ResourceNotFound) // on the pod
}
