//go:build linux

package kube

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

const (
	ownerAnnotation = "tailscale.com/owner-references"
	otherCluster    = "another-cluster"
)

// ownedByAnother is a Service as the operator of another cluster makes it.
const theirTags = `tailscale.com/tags: "tag:theirs"`

func ownedByAnother(name string) api.Service {
	return api.Service{
		Name: name, Comment: "theirs", Ports: []string{"do-not-validate"}, Tags: []string{"tag:theirs"},
		Annotations: map[string]string{ownerAnnotation: `{"ownerRefs":[{"operatorID":"` + otherCluster + `"}]}`, "note": "kept"},
	}
}

func ownedBy(want ...string) func(api.Service) error {
	return func(s api.Service) error {
		var value struct{ OwnerRefs []struct{ OperatorID string } }
		err := json.Unmarshal([]byte(s.Annotations[ownerAnnotation]), &value)
		var got []string
		for _, ref := range value.OwnerRefs {
			got = append(got, ref.OperatorID)
		}
		return errors.Join(err, differs(got, want))
	}
}

func tagged(want ...string) func(api.Service) error {
	return func(s api.Service) error { return differs(s.Tags, want) }
}

// sharedValue returns a value of the shared Secret, which must be there.
func (g *group) sharedValue(t *testing.T, key string) string {
	t.Helper()
	value := get[corev1.Secret](t, g.scope, secrets, sharedSecret).Data[key]
	if len(value) == 0 {
		t.Fatalf("the shared Secret has no %s", key)
	}
	return string(value)
}

func (g *group) writesTo(name string) []tsapi.Request {
	return g.api.Requests(func(r tsapi.Request) bool { return r.IsWrite() && r.Service() == name })
}

func TestServicesAreCreatedUpdatedAndDeleted(t *testing.T) {
	g := newGroup(t)
	db, shop := g.addDB(t, "db"), g.addWeb(t, "shop", "")
	r := g.start(t)
	created := g.waitDefined(t, db, nil)
	lab.Must(t, "the new Service", errors.Join(
		differs(created.Ports, []string{"do-not-validate"}), tagged("tag:k8s")(created), ownedBy(g.sharedValue(t, "owner-id"))(created)))
	if ports := g.waitDefined(t, shop, nil).Ports; !slices.Contains(ports, "tcp:80") {
		t.Errorf("the ports of an Ingress without TLS are %v, want tcp:80 among them", ports)
	}

	g.annotateService(t, "db", "tailscale.com/tags: 'tag:a,tag:b'")
	created.Tags = []string{"tag:a", "tag:b"}
	g.waitDefined(t, db, func(s api.Service) error { return differs(s, created) })
	g.callService(t, db, 5432).wait(t, "db")

	// Someone else is quicker to delete it, and the 404 counts as success.
	g.api.Inject(func(r tsapi.Request) *tsapi.Fault {
		if r.Method == http.MethodDelete && r.Service() == shop {
			g.api.Delete(shop)
		}
		return nil
	})
	g.delete(t, ingresses, "shop")
	g.waitServices(t, db)
	g.delete(t, services, "db")
	g.waitServices(t)
	g.waitAdverts(t, r)
	lab.Must(t, "the number of writes to each", differs([]int{len(g.writesTo(db)), len(g.writesTo(shop))}, []int{3, 2}))
	lab.Must(t, "the problems", differs(len(r.Status(t).Problems), 0))
}

func TestServiceIsSharedWithAnotherCluster(t *testing.T) {
	g := newGroup(t)
	db, cache := g.addDB(t, "db"), g.addDB(t, "cache")
	theirs := g.api.Put(ownedByAnother(db))
	g.api.Put(ownedByAnother(cache))
	r := g.start(t)

	// Other tags would mean other access rules than the objects ask for.
	r.WaitProblem(t, exposure.ServiceNotOwned)
	lab.Must(t, "the adverts under other tags", g.checkAdverts(r))
	lab.Must(t, "the writes under other tags", differs(g.writesTo(db), nil))
	g.annotateService(t, "db", theirTags)
	g.annotateService(t, "cache", theirTags)
	g.waitAdverts(t, r, db, cache)
	us := g.sharedValue(t, "owner-id")
	joined := g.waitDefined(t, db, ownedBy(otherCluster, us))
	lab.Must(t, "the first owner's tags", tagged("tag:theirs")(joined))
	g.callService(t, db, 5432).wait(t, "db")

	g.delete(t, services, "db")
	g.waitDefined(t, db, func(s api.Service) error { return differs(s, theirs) })
	g.waitAdverts(t, r, cache)

	// The other cluster leaves first, so that this one is the last.
	left := g.waitDefined(t, cache, ownedBy(otherCluster, us))
	left.Annotations[ownerAnnotation] = `{"ownerRefs":[{"operatorID":"` + us + `"}]}`
	g.api.Put(left)
	g.delete(t, services, "cache")
	g.waitServices(t, db)
}

func TestSharingAServiceKeepsTheOtherOwnersHosts(t *testing.T) {
	g := newGroup(t)
	shop := g.addWeb(t, "shop", "")
	theirs := ownedByAnother(shop)
	theirs.Ports, theirs.Tags = []string{"tcp:443"}, []string{"tag:k8s"}
	g.api.Put(theirs)
	vip, _ := g.vips(t, shop)
	// Like the operator's, their host offers no more ports than it serves.
	host := g.Client(t)
	host.HostService(t, shop, 443)
	routedToThem := func() error { return differs(g.client.Router(t, vip), host.Name) }
	lab.WaitFor(t, "a route to their host", routedToThem)

	r := g.start(t)
	g.waitAdverts(t, r, shop)
	joined := g.waitDefined(t, shop, ownedBy(otherCluster, g.sharedValue(t, "owner-id")))
	lab.Must(t, "the ports", differs(joined.Ports, theirs.Ports))
	wantText(t, "the Problem", r.WaitProblem(t, exposure.ServicePortsDiffer).Message, "tcp:80")

	// Control would choose their host again only if it still qualified.
	g.Tailnet.PreferHost(tailcfg.ServiceName(shop), r.Name)
	lab.WaitFor(t, "a route to ours", func() error { return differs(g.client.Router(t, vip), r.Name) })
	r.Stop(t)
	lab.WaitFor(t, "a route to their host again", routedToThem)
}

func TestForeignServiceIsLeftAlone(t *testing.T) {
	g := newGroup(t)
	byHand, ofResource, garbled := g.addDB(t, "by-hand"), g.addDB(t, "of-resource"), g.addDB(t, "garbled")
	foreign := []string{byHand, ofResource, garbled, "svc:unrelated"}
	g.api.Put(api.Service{Name: byHand})
	g.api.Put(api.Service{Name: ofResource, Annotations: map[string]string{
		ownerAnnotation: `{"ownerRefs":[{"operatorID":"x","resource":{"kind":"ProxyGroup","name":"api","uid":"1"}}]}`,
	}})
	g.api.Put(api.Service{Name: garbled, Annotations: map[string]string{ownerAnnotation: "{"}})
	g.api.Put(ownedByAnother("svc:unrelated"))
	db := g.addDB(t, "db")

	// Until the API has answered, nothing says whose they are.
	g.api.Inject(failing(tsapi.Fault{Code: http.StatusBadGateway}))
	leader, follower := g.startPair(t)
	leader.WaitProblem(t, exposure.ServiceNotSynced)
	lab.Must(t, "the adverts before any answer", errors.Join(g.checkAdverts(leader), g.checkAdverts(follower)))
	g.api.Inject(nil)

	waitShown(t, g.shownOnService, "db", g.entry(t, db))
	leader.WaitProblem(t, exposure.ServiceNotOwned)
	g.waitAdverts(t, leader, db)
	g.waitAdverts(t, follower, db)
	for _, name := range []string{"by-hand", "of-resource", "garbled"} {
		wantText(t, "the Event's message", g.waitEvent(t, name, exposure.ServiceNotOwned).Message, "svc:"+g.namespace+"-"+name)
		lab.Must(t, "the status of "+name, differs(g.shownOnService(t, name), nil))
		g.delete(t, services, name)
	}
	g.delete(t, services, "db")
	g.waitServices(t, foreign...)
	for _, name := range foreign {
		lab.Must(t, "the writes to "+name, differs(g.writesTo(name), nil))
	}
}

func TestOrphansAreCollected(t *testing.T) {
	g := newGroup(t)
	db, shop, kept := g.addDB(t, "db"), g.addWeb(t, "shop", ""), g.addDB(t, "kept")
	first := g.start(t)
	g.waitAdverts(t, first, db, shop, kept)
	g.waitServices(t, db, shop, kept)
	first.Stop(t)
	g.waitServices(t, db, shop, kept)

	g.annotateService(t, "db", "tailscale.com/hostname: renamed")
	g.delete(t, ingresses, "shop")
	// This one is a new node, and has never heard of the old names.
	second := g.start(t)
	g.waitServices(t, "svc:renamed", kept)
	g.waitAdverts(t, second, "svc:renamed", kept)
	g.callService(t, "svc:renamed", 5432).wait(t, "db")
	waitShown(t, g.shownOnService, "db", g.entry(t, "svc:renamed"))
	lab.Must(t, "the number of writes to the unchanged one", differs(len(g.writesTo(kept)), 1))
}

// failing answers every request about Services with a fault.
func failing(fault tsapi.Fault) func(tsapi.Request) *tsapi.Fault {
	return func(r tsapi.Request) *tsapi.Fault {
		if r.AboutServices() {
			return &fault
		}
		return nil
	}
}

func TestAPIFailuresBackOff(t *testing.T) {
	g := newGroup(t)
	db, cache := g.addDB(t, "db"), g.addDB(t, "cache")
	r := g.start(t)
	g.callService(t, db, 5432).wait(t, "db")
	// The object whose tags change is not served meanwhile. The other one is.
	toCache := g.callService(t, cache, 5432)
	toCache.wait(t, "cache")
	wantAlive := toCache.open(t, "cache")
	for i, fault := range []tsapi.Fault{
		{Code: http.StatusTooManyRequests, RetryAfter: 3 * time.Second},
		{Code: http.StatusInternalServerError},
		{Code: http.StatusBadGateway, Body: "<html>Bad gateway</html>"},
		{Code: http.StatusOK, Body: "<html>Log in to this network</html>"},
	} {
		before := len(g.api.Requests(tsapi.Request.AboutServices))
		g.api.Inject(failing(fault))
		tag := fmt.Sprint("tag:try", i)
		g.annotateService(t, "db", "tailscale.com/tags: '"+tag+"'")
		r.WaitProblem(t, exposure.ServiceNotSynced)
		// A change is no reason to ask sooner.
		g.annotateService(t, "db", "tailscale.com/tags: '"+tag+",tag:more'")
		var tries []tsapi.Request
		lab.WaitFor(t, "a second try", func() error {
			tries = g.api.Requests(tsapi.Request.AboutServices)[before:]
			return differs(len(tries) >= 2, true)
		})
		g.api.Inject(nil)
		if gap, least := tries[1].Time.Sub(tries[0].Time), max(fault.RetryAfter, 750*time.Millisecond); gap < least {
			t.Errorf("%+v: %v followed %v after %v, want at least %v", fault, tries[1], tries[0], gap, least)
		}
		toCache.want(t, "cache")
		wantAlive()
		g.waitDefined(t, db, func(s api.Service) error {
			return differs(slices.Sorted(slices.Values(s.Tags)), []string{"tag:more", tag})
		})
		waitCured(t, r.Appliance, exposure.ServiceNotSynced)
	}
}

func TestTrafficOutlivesTheTailscaleAPI(t *testing.T) {
	g := newGroup(t)
	db, shop := g.addDB(t, "db"), g.addWeb(t, "shop", "")
	r := g.start(t)
	toDB, toShop, entry := g.callService(t, db, 5432), g.callService(t, shop, 80), g.entry(t, db)
	toDB.wait(t, "db")
	toShop.wait(t, "shop")
	wantAlive := toDB.open(t, "db")

	g.api.Inject(func(tsapi.Request) *tsapi.Fault { return new(tsapi.Fault) })
	// Withdrawing needs no API.
	g.delete(t, ingresses, "shop")
	r.WaitProblem(t, exposure.ServiceNotSynced)
	g.waitAdverts(t, r, db)
	toShop.waitNoAnswer(t)
	wantAlive()
	wantReadyz(t, r.Appliance, http.StatusOK)

	r.Kill(t)
	r.startAgain(t)
	r.WaitReady(t)
	toDB.wait(t, "db")
	r.WaitProblem(t, exposure.ServiceNotSynced)
	waitShown(t, g.shownOnService, "db", entry)

	g.api.Inject(nil)
	g.waitServices(t, db)
	waitCured(t, r.Appliance, exposure.ServiceNotSynced)
	toDB.want(t, "db")
}

func TestCleanupReleasesTheGroup(t *testing.T) {
	g := newGroup(t)
	shop, db := g.addWeb(t, "shop", ""), g.addDB(t, "db")
	g.annotateService(t, "db", theirTags)
	theirs := g.api.Put(ownedByAnother(db))
	g.api.Put(api.Service{Name: "svc:unrelated"})
	leader, follower := g.startPair(t)
	waitShown(t, g.shownOnIngress, "shop", g.bothEntries(t, shop)...)
	waitShown(t, g.shownOnService, "db", g.entry(t, db))
	g.allowShared(t, "delete, get, list, watch, patch, create")
	follower.Stop(t)
	launch(t, follower.Pod, "cleanup").WantExit(t, 0)
	lab.Must(t, "the writes while a replica runs", differs(len(g.writesTo(shop)), 1))
	lab.Must(t, "the status while a replica runs", differs(len(g.shownOnIngress(t, "shop")), 2))
	leader.Stop(t)

	// The second round finds everything gone, and must put nothing back.
	for range 2 {
		for _, p := range []*lab.Process{launch(t, leader.Pod, "cleanup"), launch(t, follower.Pod, "cleanup")} {
			p.WantExit(t, 0)
		}
		g.waitServices(t, db, "svc:unrelated")
		g.waitDefined(t, db, func(s api.Service) error { return differs(s, theirs) })
		lab.Must(t, "the status", differs(slices.Concat(g.shownOnIngress(t, "shop"), g.shownOnService(t, "db")), nil))
		for resource, names := range map[schema.GroupVersionResource][]string{secrets: slices.Concat(sharedSecrets, accounts), leases: {groupName}} {
			for _, name := range names {
				if _, err := g.resource(resource).Get(t.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
					t.Errorf("get %s/%s: %v, want it gone", resource.Resource, name, err)
				}
			}
		}
	}
}
