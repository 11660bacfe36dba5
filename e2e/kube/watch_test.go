//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestBeingNamedIsEnough(t *testing.T) {
	s := newSite(t, watching("service/db", "ingress/web"))
	s.addService(t, "db", 5432, plain)
	s.addService(t, "app", 8080, plain)
	s.addService(t, "unnamed", 6000, ourBalancer)
	s.apply(t, ingress("web", "a.example.com", "app", "ingressClassName: nginx"), ingress("unnamed", "b.example.com", "app", "ingressClassName: tsappliance"))
	a := s.run(t)

	s.call(a.Node4, 5432).want(t, "db")
	s.call(a.Node4, 80).named("a.example.com").want(t, "app")
	s.call(a.Node4, 80).named("b.example.com").wantNoAnswer(t)
	s.call(a.Node4, 6000).wantNoAnswer(t)
	s.call(a.Node4, 8080).wantNoAnswer(t) // a backend is not itself exposed

	s.waitIngress(t, "web", a, 80)
	lab.Must(t, "the addresses of a ClusterIP Service", differs(s.waitService(t, "db").LoadBalancer.Ingress, nil))
	refused := s.asked(t, func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden })
	lab.Must(t, "the requests that the chart's Role refused", differs(refused, nil))
}

func TestWatchingAKindTakesOurClassOnly(t *testing.T) {
	s := newSite(t, watching("service", "ingress"))
	s.addService(t, "ours", 5001, ourBalancer)
	s.addService(t, "cloud", 5002, "type: LoadBalancer, allocateLoadBalancerNodePorts: false")
	s.addService(t, "app", 5003, plain)
	s.apply(t,
		ingress("ours", "ours.example.com", "app", "ingressClassName: tsappliance"),
		ingress("theirs", "theirs.example.com", "app", "ingressClassName: nginx"),
		ingress("classless", "classless.example.com", "app", ""))
	a := s.run(t)
	web := s.call(a.Node4, 80)

	s.call(a.Node4, 5001).want(t, "ours")
	web.named("ours.example.com").want(t, "app")
	for _, c := range []call{s.call(a.Node4, 5002), s.call(a.Node4, 5003), web.named("theirs.example.com"), web.named("classless.example.com")} {
		c.wantNoAnswer(t)
	}
	a.WaitMetric(t, 1, "tsappliance_resources", "kind=ingress")
	a.WaitMetric(t, 1, "tsappliance_resources", "kind=service")

	s.patch(t, services, "app", `metadata: {annotations: {tailscale.com/expose: "true"}}`)
	s.call(a.Node4, 5003).wait(t, "app")
	a.WaitMetric(t, 2, "tsappliance_resources", "kind=service")

	// An Ingress that is handed to another controller loses our address.
	s.waitIngress(t, "ours", a, 80)
	s.patch(t, ingresses, "ours", "spec: {ingressClassName: nginx}")
	web.named("ours.example.com").waitNoAnswer(t)
	lab.WaitFor(t, "the status to go", func() error { return differs(s.ingressStatus(t, "ours"), nil) })

	strays := s.asked(t, func(r request) bool {
		return r.isWrite() && (r.ObjectRef.Name == "cloud" || r.ObjectRef.Name == "theirs" || r.ObjectRef.Name == "classless")
	})
	lab.Must(t, "the writes to other controllers' objects", differs(strays, nil))
}

func TestChangesApplyLive(t *testing.T) {
	s := newSite(t, watching("service/db", "service/cache", "ingress/web"))
	s.addService(t, "db", 5432, plain)
	s.addService(t, "cache", 6379, plain)
	s.addService(t, "blue", 8080, plain)
	s.addService(t, "green", 8080, plain)
	s.apply(t, ingress("web", "", "blue", ""))
	a := s.run(t)
	wantAlive := s.call(a.Node4, 5432).open(t, "db")
	s.call(a.Node4, 80).want(t, "blue")

	// A busy machine may delay any one change, but hardly all of them.
	fastest := lab.Patience
	for _, backend := range []string{"green", "blue", "green"} {
		s.apply(t, ingress("web", "", backend, ""))
		start := time.Now()
		s.call(a.Node4, 80).wait(t, backend)
		fastest = min(fastest, time.Since(start))
		wantAlive()
	}
	if fastest > time.Second {
		t.Errorf("the fastest change took %v, want a second at most", fastest)
	}

	serveName(t, s.backend, at(s.clusterIP(t, "cache"), 6380), "cache")
	s.patch(t, services, "cache", "spec: {ports: [{port: 6380}]}")
	s.call(a.Node4, 6380).wait(t, "cache")
	s.call(a.Node4, 6379).wantNoAnswer(t)
	wantAlive()

	// The Ingress itself does not change here, only the Service behind it.
	s.delete(t, services, "green")
	a.WaitProblem(t, exposure.InvalidIngressBackend)
	s.call(a.Node4, 80).wantNoAnswer(t)
	s.addService(t, "green", 9090, plain)
	s.call(a.Node4, 80).wait(t, "green")
	wantAlive()
}

func endpointSlice(name, service string, addr netip.Addr, ready bool) string {
	return fmt.Sprintf(`
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: %s, labels: {kubernetes.io/service-name: %s}}
addressType: IPv4
ports: [{name: main, port: 8080}]
endpoints: [{addresses: [%s], conditions: {ready: %t, serving: %[4]t}}]`, name, service, addr, ready)
}

func TestHeadlessServiceFollowsItsEndpoints(t *testing.T) {
	s := newSite(t, watching("service/db", "ingress/web"))
	one, two := s.backend, s.Backend(t)
	serveName(t, one, at(one.IPv4, 8080), "one")
	serveName(t, two, at(two.IPv4, 8080), "two")
	s.apply(t, "{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {clusterIP: None, ports: [{name: main, port: 5432, targetPort: sql}]}}",
		ingress("web", "", "db", ""),
		endpointSlice("db-1", "db", one.IPv4, true), endpointSlice("db-2", "db", two.IPv4, false), endpointSlice("other-1", "other", two.IPv4, true))
	a := s.run(t)
	wantOnly := func(name string) {
		t.Helper()
		for range 4 {
			s.call(a.Node4, 5432).want(t, name)
			s.call(a.Node4, 80).want(t, name)
		}
	}
	wantOnly("one")

	s.apply(t, endpointSlice("db-1", "db", one.IPv4, false))
	a.WaitProblem(t, exposure.NoEndpoints)
	s.call(a.Node4, 5432).wantNoAnswer(t)

	s.apply(t, endpointSlice("db-2", "db", two.IPv4, true))
	waitCured(t, a, exposure.NoEndpoints)
	wantOnly("two")
}

func TestTLSSecretIsFollowedByName(t *testing.T) {
	s := newSite(t, values{Watch: []string{"ingress/web"}, TLSSecrets: []string{"cert"}})
	s.addService(t, "app", 8080, plain)
	s.apply(t, secureIngress("web", "app"), "{apiVersion: v1, kind: Secret, metadata: {name: unrelated}}")
	first := s.putCertificate(t)
	a := s.run(t)
	web := s.call(a.Node4, 443).named(ownHost)
	web.trusting(first).want(t, "app")

	second := s.putCertificate(t)
	web.trusting(second).wait(t, "app")
	web.trusting(first).wantNoAnswer(t)

	names := map[string]bool{}
	for _, r := range s.asked(t, func(r request) bool { return r.ObjectRef.Resource == "secrets" }) {
		names[r.ObjectRef.Name] = true // empty for a list of all
	}
	lab.Must(t, "the Secrets asked for", differs(names, map[string]bool{"cert": true, stateSecret: true}))
}

func TestDeletedResourceStopsTrafficAndKeepsIdentity(t *testing.T) {
	s := newSite(t, watching("service/db"))
	s.addService(t, "db", 5432, plain)
	s.patch(t, services, "db", "metadata: {annotations: {tailscale.com/hostname: chosen}}")
	a := s.run(t)
	s.call(a.Node4, 5432).want(t, "db")
	before := a.Status(t)
	wantText(t, "the node's name", before.FQDN, "chosen.")
	wantSame := func(a *lab.Appliance) {
		t.Helper()
		if now := waitJoined(t, a).Status(t); now.FQDN != before.FQDN || now.Addresses[0] != before.Addresses[0] || s.Tailnet.Node("chosen") == nil {
			t.Fatalf("the node is %s at %v, and was %s at %v; control has %v", now.FQDN, now.Addresses, before.FQDN, before.Addresses, s.Tailnet.Control.AllNodes())
		}
	}

	s.delete(t, services, "db")
	a.WaitProblem(t, exposure.ResourceNotFound)
	s.call(a.Node4, 5432).wantNoAnswer(t)
	wantSame(a)

	a.Stop(t)
	a = a.Start(t)
	a.WaitProblem(t, exposure.ResourceNotFound)
	wantSame(a)

	s.addService(t, "db", 5433, plain)
	s.patch(t, services, "db", "metadata: {annotations: {tailscale.com/hostname: chosen}}")
	s.reach(t, a)
	s.call(a.Node4, 5433).wait(t, "db")
	lab.Must(t, "the address", differs(a.Node4.String(), before.Addresses[0].String()))
}

// Following each cure to the letter must be enough.
func TestMissingPermissionNamesTheRule(t *testing.T) {
	s := newSite(t, watching("service/db"))
	s.addService(t, "db", 5432, plain)
	s.apply(t, secureIngress("web", "db"))
	ca := s.putCertificate(t)
	a := s.newPod(t).Start(t, "--watch", "ingress/web")
	follow := func(role string, readiness int, texts ...string) {
		t.Helper()
		var cure string
		a.WaitStatus(t, "a rule for "+texts[0], func(st exposure.Status) bool {
			for _, p := range st.Problems {
				if cure = p.Cure; p.Reason == exposure.MissingPermission && strings.Contains(cure, texts[0]) {
					return true
				}
			}
			return false
		})
		wantText(t, "the cure", cure, texts...)
		wantReadyz(t, a, readiness, string(exposure.MissingPermission), cure)
		s.grant(t, release, role, cure[max(0, strings.Index(cure, "{")):])
	}
	follow("read-ingress", http.StatusServiceUnavailable, "[ingresses]", "networking.k8s.io", "list", "watch", "[web]")
	follow("read-secret", http.StatusServiceUnavailable, "[secrets]", "list", "watch", "[cert]")
	// By now everything is served, and only the status is missing.
	follow("write-status", http.StatusOK, "[ingresses/status]", "patch", "[web]")

	waitCured(t, a, exposure.MissingPermission)
	s.reach(t, a)
	s.call(a.Node4, 443).named(ownHost).trusting(ca).want(t, "db")
	s.waitIngress(t, "web", a, 443)
}

func TestOperatorsObjectIsLeftAlone(t *testing.T) {
	s := newSite(t, watching("service/held", "service/free"))
	s.addService(t, "held", 5001, ourBalancer)
	s.addService(t, "free", 5002, ourBalancer)
	s.patch(t, services, "held", "metadata: {finalizers: [tailscale.com/finalizer]}")
	s.patch(t, services, "held", "status: {loadBalancer: {ingress: [{hostname: operator.example.com}]}}", "status")
	a := waitJoined(t, s.newPod(t).Start(t))
	s.client = s.Client(t)

	a.WaitProblem(t, exposure.ManagedByOperator)
	s.waitEvent(t, "held", exposure.ManagedByOperator)
	s.waitService(t, "free")
	s.call(a.Node4, 5002).wait(t, "free")
	s.call(a.Node4, 5001).wantNoAnswer(t)
	lab.Must(t, "the writes to it", differs(s.asked(t, func(r request) bool { return r.isWrite() && r.ObjectRef.Name == "held" }), nil))

	s.patch(t, services, "held", "metadata: {finalizers: null}")
	s.call(a.Node4, 5001).wait(t, "held")
	if got := s.waitService(t, "held").LoadBalancer.Ingress; len(got) != 1 || got[0].Hostname != fqdnOf(t, a) {
		t.Errorf("once released its addresses are %+v, want ours alone", got)
	}
}
