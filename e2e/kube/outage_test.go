//go:build linux

package kube

import (
	"net/http"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestTrafficOutlivesTheAPIServer(t *testing.T) {
	s := newSiteWith(t, privateCluster, tailnet.Options{Configure: withoutHTTPS}, watching("service/db", "ingress/web"))
	s.addService(t, "db", 5432, plain)
	s.addService(t, "app", 8080, plain)
	s.apply(t, ingress("web", "", "app", ""))
	a := s.run(t)
	wantAlive := s.call(a.Node4, 5432).open(t, "db")

	// client-go lists again after a watch that ends young, which would hide how it treats an old one.
	s.waitQuiet(t)
	s.server.kill()
	// The relay now takes each connection and closes it, as a load balancer would.
	t.Run("is reported", func(t *testing.T) {
		if p := a.WaitProblem(t, exposure.APIUnreachable); !p.Warning {
			t.Errorf("%v is not a warning", p)
		}
	})
	wantReadyz(t, a, http.StatusOK)
	wantAlive()
	s.call(a.Node4, 5432).want(t, "db")
	s.call(a.Node4, 80).want(t, "app")

	// This change is made before the pod is back, so no watch delivers it.
	s.cutOff.Store(true)
	s.startServer(t)
	s.apply(t, ingress("web", "", "db", ""))
	s.call(a.Node4, 80).want(t, "app")
	s.cutOff.Store(false)
	s.call(a.Node4, 80).wait(t, "db")
	waitCured(t, a, exposure.APIUnreachable)

	s.apply(t, ingress("web", "", "app", ""))
	s.call(a.Node4, 80).wait(t, "app")
	wantAlive()
}

func TestNothingIsServedBeforeTheFirstFullSync(t *testing.T) {
	s := newSite(t, watching("service/db"))
	s.addService(t, "db", 5432, plain)
	s.apply(t, ingress("web", "", "db", ""))
	// With its state in a directory, the node could join without the API server.
	pod := s.newPodWithDir(t)
	a := s.reach(t, pod.Start(t))
	db := s.call(a.Node4, 5432)
	db.want(t, "db")
	a.Stop(t)
	wantNothing := func() {
		t.Helper()
		wantReadyz(t, a, http.StatusServiceUnavailable)
		db.wantNoAnswer(t)
		lab.Must(t, "the number of exposures", differs(len(a.Status(t).Exposures), 0))
	}

	s.cutOff.Store(true)
	a = pod.Start(t, "--watch", "ingress/web")
	a.WaitProblem(t, exposure.APIUnreachable)
	wantNothing()

	// Now it can read the Service, but not yet the Ingress.
	s.cutOff.Store(false)
	a.WaitProblem(t, exposure.MissingPermission)
	waitCured(t, a, exposure.APIUnreachable)
	wantNothing()

	s.install(t, watching("service/db", "ingress/web"))
	s.reach(t, a)
	db.want(t, "db")
	s.call(a.Node4, 80).want(t, "db")
}
