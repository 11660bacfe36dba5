//go:build linux

package kube

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

func TestEachObjectOfAGroupHasItsOwnService(t *testing.T) {
	g := newGroup(t)
	other := g.addNamespace(t)
	shop, blog, db := g.addWeb(t, "shop", ""), g.addWeb(t, "blog", "blog.example.com"), g.addDB(t, "db")
	farShop, farDB := other.addWeb(t, "far-shop", ""), other.addDB(t, "far-db")
	// These two are of our class, which counts for less than their group.
	g.addService(t, "theirs", 5432, ourBalancer)
	g.annotateService(t, "theirs", "tailscale.com/proxy-group: another")
	g.apply(t, annotated(ingress("theirs", "", "shop", "ingressClassName: tsappliance"), "tailscale.com/proxy-group: another"))
	r := g.start(t)
	g.waitAdverts(t, r, shop, blog, db, farShop, farDB)
	g.waitServices(t, shop, blog, db, farShop, farDB)

	toShop, toBlog, toDB := g.callService(t, shop, 80), g.callService(t, blog, 80), g.callService(t, db, 5432)
	toShop.wait(t, "shop")
	toBlog.named("blog.example.com").wait(t, "blog")
	toDB.wait(t, "db")
	g.callService(t, farShop, 80).wait(t, "far-shop")
	g.callService(t, farDB, 5432).wait(t, "far-db")
	_, shop6 := g.vips(t, shop)
	g.call(shop6, 80).wait(t, "shop")

	// Access rules name a VIP, so nothing of another may be reached through it.
	for _, host := range []string{"blog.example.com", nameInDNS(blog), nameInDNS(farShop), toBlog.to.Addr().String()} {
		if got, _ := toShop.named(host).do(t.Context(), lab.Patience); got == "blog" || got == "far-shop" {
			t.Errorf("%s is answered by %s", toShop.named(host), got)
		}
	}
	for _, c := range []call{
		toBlog.named(nameInDNS(shop)), toBlog.named(toShop.to.Addr().String()), g.callService(t, shop, 5432), g.callService(t, db, 80),
		g.call(r.Node4, 80), g.call(r.Node4, 80).named(nameInDNS(shop)), g.call(r.Node4, 5432),
	} {
		c.wantNoAnswer(t)
	}

	waitShown(t, g.shownOnIngress, "shop", g.bothEntries(t, shop)...)
	waitShown(t, g.shownOnService, "db", g.entry(t, db))
	waitShown(t, other.shownOnIngress, "far-shop", g.bothEntries(t, farShop)...)
	waitShown(t, other.shownOnService, "far-db", g.entry(t, farDB))
	strays := g.requests(t, g.user(r.account), func(r request) bool { return r.isWrite() && r.ObjectRef.Name == "theirs" })
	lab.Must(t, "the writes to another group's objects", differs(strays, nil))
}

func TestAdvertsFollowTheObjects(t *testing.T) {
	g := newGroup(t)
	shop, db := g.addWeb(t, "shop", ""), g.addDB(t, "db")
	r := g.start(t)
	g.waitAdverts(t, r, shop, db)
	toShop, toDB := g.callService(t, shop, 80), g.callService(t, db, 5432)
	toShop.wait(t, "shop")
	toDB.wait(t, "db")
	flows := []func(){toShop.open(t, "shop"), toDB.open(t, "db")}
	waitAlso := func(more ...string) {
		t.Helper()
		g.waitAdverts(t, r, append(more, shop, db)...)
		for _, wantAlive := range flows {
			wantAlive()
		}
	}

	// Without a ready endpoint it is defined, but neither advertised nor shown.
	g.addService(t, "cache", 5432, ourBalancer)
	g.setEndpoint(t, "cache", false)
	g.annotateService(t, "cache", inGroup+", tailscale.com/hostname: cache")
	toCache := g.callService(t, "svc:cache", 5432)
	r.WaitMetric(t, 1, "tsappliance_vips", "state=no-backend")
	blog := g.addWeb(t, "blog", "")
	waitShown(t, g.shownOnIngress, "blog", g.bothEntries(t, blog)...)
	waitAlso(blog)
	lab.Must(t, "the status of a Service that is not served", differs(g.shownOnService(t, "cache"), nil))

	g.setEndpoint(t, "cache", true)
	waitShown(t, g.shownOnService, "cache", g.entry(t, "svc:cache"))
	toCache.wait(t, "cache")
	waitAlso(blog, "svc:cache")

	toBlog := g.callService(t, blog, 80)
	g.delete(t, ingresses, "blog")
	toBlog.waitNoAnswer(t)
	waitAlso("svc:cache")

	g.setEndpoint(t, "cache", false)
	waitAlso()

	r.Kill(t)
	g.setEndpoint(t, "cache", true)
	g.delete(t, ingresses, "shop")
	r.startAgain(t)
	g.waitAdverts(t, r, db, "svc:cache")
	toDB.wait(t, "db")

	// An object that leaves the group loses its Service and its status.
	g.annotateService(t, "cache", "tailscale.com/proxy-group: another")
	g.waitAdverts(t, r, db)
	g.waitServices(t, db)
	waitShown(t, g.shownOnService, "cache")
}

func TestGroupHoldsTwoHundredServices(t *testing.T) {
	const pairs = 100
	g := newGroup(t)
	var all []string
	for i := range pairs {
		all = append(all, g.addWeb(t, fmt.Sprint("web", i), ""), g.addDB(t, fmt.Sprint("db", i)))
	}
	start := time.Now()
	r := g.start(t)
	g.waitAdverts(t, r, all...)
	g.waitServices(t, all...)
	t.Logf("%d Services were defined and advertised after %v", len(all), time.Since(start))
	for i := range pairs {
		waitShown(t, g.shownOnIngress, fmt.Sprint("web", i), g.bothEntries(t, all[2*i])...)
		waitShown(t, g.shownOnService, fmt.Sprint("db", i), g.entry(t, all[2*i+1]))
	}
	t.Logf("every status was written after %v", time.Since(start))
	for i := range pairs {
		g.callService(t, all[2*i], 80).wait(t, fmt.Sprint("web", i))
		g.callService(t, all[2*i+1], 5432).wait(t, fmt.Sprint("db", i))
	}
	lab.Must(t, "the number of API writes", differs(len(g.api.Requests(tsapi.Request.IsWrite)), len(all)))
	wantAlive := g.callService(t, all[1], 5432).open(t, "db0")
	settled := len(g.statusWrites(t, r))

	start = time.Now()
	old := all[len(all)-1]
	all[len(all)-1] = "svc:renamed"
	changed := fmt.Sprint("db", pairs-1)
	g.annotateService(t, changed, "tailscale.com/hostname: renamed")
	waitShown(t, g.shownOnService, changed, g.entry(t, "svc:renamed"))
	g.callService(t, "svc:renamed", 5432).wait(t, changed)
	t.Logf("one rename was served and shown after %v", time.Since(start))
	g.waitServices(t, all...)
	g.waitAdverts(t, r, all...)
	// Whatever the rename set off has happened by the time that a later change has.
	g.annotateService(t, changed, "tailscale.com/tags: 'tag:db'")
	g.waitDefined(t, "svc:renamed", tagged("tag:db"))
	wantAlive()

	var writes []string
	for _, w := range g.api.Requests(tsapi.Request.IsWrite)[len(all):] {
		writes = append(writes, w.Method+" "+w.Service())
	}
	slices.Sort(writes)
	lab.Must(t, "the API writes", differs(strings.Join(writes, ", "), "DELETE "+old+", PUT svc:renamed, PUT svc:renamed"))
	strays := slices.DeleteFunc(g.statusWrites(t, r)[settled:], func(r request) bool { return r.ObjectRef.Name == changed })
	lab.Must(t, "the status writes to other objects", differs(strays, nil))
}
