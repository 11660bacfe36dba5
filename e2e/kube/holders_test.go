//go:build linux

package kube

import (
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAnOlderObjectTakesNoHostEvenAfterARestart(t *testing.T) {
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, AllNamespaces: true})
	class := "ingressClassName: " + s.namespace
	rival, shop := s.sibling(t, "rival", ""), s.sibling(t, "shop", "")
	rival.addService(t, "rival", 8080, plain)
	rival.apply(t, ingress("old", "rival.example.com", "rival", class))
	shop.addService(t, "shop", 8080, plain)
	shop.apply(t, ingress("web", ownHost, "shop", class))
	a := s.reach(t, s.chartPod(t, workloads["StatefulSet"], 0).Start(t, "--drain-timeout=0"))
	web := s.call(a.Node4, 80).named(ownHost)
	web.wait(t, "shop")

	rival.apply(t, annotated(ingress("old", ownHost, "rival", class), `nginx.ingress.kubernetes.io/use-regex: "true"`))
	rival.waitEvent(t, "old", exposure.HostConflict)
	rival.waitNoAddress(t, "old")
	web.want(t, "shop")
	a.Stop(t)
	a = s.reach(t, s.chartPod(t, workloads["StatefulSet"], 0).Start(t, "--drain-timeout=0"))
	if p := a.WaitProblem(t, exposure.HostConflict); p.Namespace() != rival.namespace {
		t.Fatalf("the Problem is %s", p)
	}
	web.wait(t, "shop")

	shop.patch(t, ingresses, "web", "metadata: {annotations: {tsappliance.io/share-with: "+rival.namespace+"}}")
	web.wait(t, "rival")
}

func TestAnOlderObjectTakesNoServiceFromAReplicaThatStartsLater(t *testing.T) {
	g := newGroup(t)
	rival := g.addNamespace(t)
	rival.addDB(t, "old")
	db := g.addDB(t, "db")
	leader := g.start(t)
	leader.waitLeads(t)
	g.callService(t, db, 5432).wait(t, "db")

	rival.annotateService(t, "old", "tailscale.com/hostname: "+g.namespace+"-db")
	rival.waitEvent(t, "old", exposure.IdentityConflict)
	follower := g.start(t)
	if p := follower.WaitProblem(t, exposure.IdentityConflict); p.Namespace() != rival.namespace {
		t.Fatalf("the Problem is %s", p)
	}
	leader.Stop(t)
	follower.waitLeads(t)
	g.callService(t, db, 5432).wait(t, "db")
}
