//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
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

func TestStatusOfAGatewayAndARouteUnderOtherTags(t *testing.T) {
	gateways := schema.GroupVersionResource{Group: gatewayv1.GroupName, Version: "v1", Resource: "gateways"}
	for _, flag := range []string{"--node-per-object=false", "--node-per-object"} {
		t.Run(flag, func(t *testing.T) {
			s := newSiteWith(t, privateCluster, lab.Approving(tailnet.Options{Configure: withoutHTTPS}), values{Watch: []string{"gateway"}, NodePerObject: true})
			s.installGatewayCRDs(t)
			s.addGateway(t)
			s.apply(t, httpRoute("open", ""), httpRoute("vault", ""))
			s.newPod(t).Start(t, flag, "--tags", "tag:web")
			waitFor := func(want string) {
				t.Helper()
				lab.WaitFor(t, "the statuses", func() error {
					gateway := get[gatewayv1.Gateway](t, s.scope, gateways, "edge").Status
					got := fmt.Sprint("programmed ", meta.IsStatusConditionTrue(gateway.Conditions, "Programmed"), len(gateway.Addresses) > 0)
					for _, name := range []string{"open", "vault"} {
						for _, parent := range get[gatewayv1.HTTPRoute](t, s.scope, httpRoutes, name).Status.Parents {
							got += fmt.Sprint(", ", name, " ", meta.IsStatusConditionTrue(parent.Conditions, "Accepted"))
						}
					}
					return differs(got, want)
				})
			}
			waitFor("programmed true true, open true, vault true")
			s.patch(t, httpRoutes, "vault", "metadata: {annotations: {tailscale.com/tags: tag:secret}}")
			waitFor("programmed true true, open true, vault false")
			s.patch(t, httpRoutes, "vault", "metadata: {annotations: {tailscale.com/tags: tag:web}}")
			s.patch(t, gateways, "edge", "metadata: {annotations: {tailscale.com/tags: tag:secret}}")
			waitFor("programmed false false, open true, vault true")
		})
	}
}
