//go:build linux

package kube

import (
	"net/http"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

func TestAServiceIsNotHostedUntilItHasItsObjectsTags(t *testing.T) {
	g := newGroup(t)
	db, cache := g.addDB(t, "db"), g.addDB(t, "cache")
	g.annotateService(t, "db", "tailscale.com/tags: tag:web")
	leader, follower := g.startPair(t)
	g.callService(t, db, 5432).wait(t, "db")
	g.waitAdverts(t, follower, cache, db)
	entry := g.entry(t, db)

	g.api.Inject(func(r tsapi.Request) *tsapi.Fault {
		if r.IsWrite() && r.AboutServices() {
			return &tsapi.Fault{Code: http.StatusBadRequest, Body: `{"message": "the tag is not permitted"}`}
		}
		return nil
	})
	g.annotateService(t, "db", "tailscale.com/tags: tag:secret")
	for _, r := range []*replica{leader, follower} {
		lab.Must(t, "the Problem is a warning", differs(r.WaitProblem(t, exposure.TagsDiffer).Warning, false))
		g.waitAdverts(t, r, cache)
	}
	waitShown(t, g.shownOnService, "db")
	g.callService(t, db, 5432).waitNoAnswer(t)
	g.callService(t, cache, 5432).wait(t, "cache")

	g.api.Inject(nil)
	g.waitDefined(t, db, tagged("tag:secret"))
	waitShown(t, g.shownOnService, "db", entry)
	g.callService(t, db, 5432).wait(t, "db")
}

func TestIgnoringTagsLeavesThoseOfAService(t *testing.T) {
	g := newGroup(t)
	g.flags = append(g.flags, "--ignore-object-tags")
	db, cache := g.addDB(t, "db"), g.addDB(t, "cache")
	g.annotateService(t, "db", "tailscale.com/tags: tag:secret")
	g.annotateService(t, "cache", "tailscale.com/tags: tag:secret")
	g.api.Put(ownedByAnother(db))
	g.waitAdverts(t, g.start(t), cache, db)
	g.waitDefined(t, db, tagged("tag:theirs"))
	g.waitDefined(t, cache, tagged("tag:k8s"))
}
