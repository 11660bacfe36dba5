//go:build linux

package kube

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// addPods starts backends that answer with their numbers, on one port.
func (s *site) addPods(t *testing.T, count int) (addrs []netip.Addr) {
	for i := range count {
		addrs = append(addrs, netip.AddrFrom4([4]byte{10, 7, 0, byte(150 + i)}))
		s.backend.AddAddr(t, "lan", netip.PrefixFrom(addrs[i], 32))
		serveName(t, s.backend, at(addrs[i], 9000), strconv.Itoa(i))
	}
	return addrs
}

func (s *site) setPods(t *testing.T, service string, addrs ...netip.Addr) {
	var endpoints []string
	for _, addr := range addrs {
		endpoints = append(endpoints, "{addresses: ["+addr.String()+"]}")
	}
	s.apply(t, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: main, port: 9000}],
metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}}, endpoints: [%s]}`, service, strings.Join(endpoints, ", ")))
}

// waitAnswers waits until many calls get just the wanted answers, in order.
func (c call) waitAnswers(t *testing.T, want ...string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprint("the answers ", want), func() error {
		answers := map[string]bool{}
		for range 40 {
			got, _ := c.do(t.Context(), time.Second)
			answers[strings.TrimSpace(got)] = true
		}
		return differs(slices.Sorted(maps.Keys(answers)), want)
	})
}

func TestRequestsGoToReadyPods(t *testing.T) {
	s := newSite(t, watching("ingress/web"))
	s.addService(t, "app", 8080, plain)
	pods := s.addPods(t, 3)
	s.setPods(t, "app", pods...)
	s.apply(t, ingress("web", "", "app", ""))
	a := s.run(t)
	web := s.call(a.Node4, 80)
	web.waitAnswers(t, "0", "1", "2")
	s.setPods(t, "app", pods[1:]...)
	web.waitAnswers(t, "1", "2")

	s.setPods(t, "app")
	web.waitAnswers(t, "no backend is available")
	a.WaitProblem(t, exposure.NoEndpoints)
	a.WaitMetric(t, 1, "tsappliance_ready")

	s.setPods(t, "app", s.backend.IPv4) // nothing listens there
	web.waitAnswers(t, "the backend did not answer")
	if p := a.WaitProblem(t, exposure.BackendDown); !strings.Contains(p.Message, "connection refused") {
		t.Errorf("the Problem is %s", p)
	}
	if status := a.Status(t); !status.Ready || status.Exposures[0].State != exposure.Down {
		t.Errorf("the status is %+v", status)
	}
	a.WaitMetric(t, 1, "tsappliance_backend_endpoints", "state=down")
	serveName(t, s.backend, at(s.backend.IPv4, 9000), "back")
	a.WaitMetric(t, 0, "tsappliance_problems", "reason=BackendDown")

	s.apply(t, annotated(ingress("web", "", "app", ""), `nginx.ingress.kubernetes.io/service-upstream: "true"`))
	web.waitAnswers(t, "app")
}

func TestSessionAffinityFollowsTheTailnetClient(t *testing.T) {
	s := newSite(t, watching("service/db", "ingress/web"))
	s.addService(t, "db", 5432, ourBalancer+", sessionAffinity: ClientIP")
	s.setPods(t, "db", s.addPods(t, 4)...)
	s.apply(t, ingress("web", "", "db", ""))
	a := s.run(t)
	first, err := s.call(a.Node4, 5432).do(t.Context(), lab.Patience)
	if err != nil || first == "db" {
		t.Fatalf("got %q, %v", first, err)
	}
	for _, port := range []uint16{5432, 80} {
		for range 20 {
			s.call(a.Node4, port).want(t, first)
		}
	}
}

func TestWithoutTheRightToSlicesTheClusterIPIsUsed(t *testing.T) {
	s := newSite(t, watching("ingress/web"))
	s.addService(t, "app", 8080, plain)
	s.setPods(t, "app", s.addPods(t, 1)...)
	s.apply(t, ingress("web", "", "app", ""), "{apiVersion: v1, kind: ServiceAccount, metadata: {name: older}}")
	s.grant(t, "older", "older", `
  {apiGroups: [networking.k8s.io], resources: [ingresses, ingresses/status], verbs: [list, watch, patch]},
  {apiGroups: [""], resources: [services, secrets, events], verbs: [get, list, watch, patch, create]}`)
	a := s.reach(t, s.newPodAs(t, "older").Start(t))
	s.call(a.Node4, 80).want(t, "app")
	if p := a.WaitProblem(t, exposure.MissingPermission); !p.Warning || !strings.Contains(p.Cure, "endpointslices") {
		t.Errorf("the Problem is %+v", p)
	}
}
