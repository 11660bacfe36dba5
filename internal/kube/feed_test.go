package kube_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func inShop(kind kube.Kind, name string) kube.Ref {
	return kube.Ref{Kind: kind, Namespace: "shop", Name: name}
}

// follow runs a Feed until the test ends. It returns a function that waits for a state, as describe writes it.
func follow(t *testing.T, api *kubestub.Server, ref kube.Ref, run func(*kube.Feed, context.Context)) (await func(string)) {
	var feed *kube.Feed
	var announced atomic.Pointer[string]
	feed = kube.NewFeed(api.Client("pod", "shop"), ref, kube.New[metav1.PartialObjectMetadata], zap.NewNop(), func() {
		announced.Store(new(describe(feed.State())))
	})
	var running sync.WaitGroup
	running.Go(func() { run(feed, t.Context()) })
	t.Cleanup(running.Wait)
	return func(want string) {
		t.Helper()
		api.Await("the feed announces "+want, func() bool { return announced.Load() != nil && *announced.Load() == want })
	}
}

func describe(state kube.FeedState) string {
	words := []string{"unsynced"}
	if state.Synced {
		words[0] = "synced"
	}
	for _, object := range state.Objects {
		words = append(words, object.GetName())
	}
	return strings.TrimSpace(strings.Join(append(words, string(state.Problem.Reason)), " "))
}

func unavailable(kubestub.Request) error { return apierrors.NewServiceUnavailable("starting") }

func TestAFeedKeepsItsObjectsThroughAnOutageAndThenCatchesUp(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	api.Put(inShop(kube.KindService, "b"), `{}`)
	api.Put(kube.Ref{Kind: kube.KindService, Namespace: "other", Name: "x"}, `{}`)
	await := follow(t, api, inShop(kube.KindService, ""), (*kube.Feed).Run)
	await("synced b")
	api.Put(inShop(kube.KindService, "c"), `{}`)
	api.Put(inShop(kube.KindService, "a"), `{}`)
	api.Delete(inShop(kube.KindService, "b"))
	await("synced a c")

	api.Admit(unavailable)
	api.Compact()
	api.Delete(inShop(kube.KindService, "a"))
	await("synced a c " + string(exposure.APIUnreachable))
	api.Admit(nil)
	await("synced c")
}

func TestAFeedOfOneNameNeedsRightsOnlyToThat(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	api.Put(inShop(kube.KindSecret, "ours"), `{}`)
	api.Put(inShop(kube.KindSecret, "theirs"), `{}`)
	api.Admit(func(r kubestub.Request) error {
		if r.Name != "ours" {
			return r.Forbidden()
		}
		return nil
	})
	follow(t, api, inShop(kube.KindSecret, "ours"), (*kube.Feed).Run)("synced ours")
	follow(t, api, inShop(kube.KindSecret, "theirs"), (*kube.Feed).Run)("unsynced " + string(exposure.MissingPermission))
}

func TestEndpointSlicesAreFollowedByTheirService(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	api.Put(inShop(kube.KindEndpointSlice, "web-x1"), `{"metadata": {"labels": {"kubernetes.io/service-name": "web"}}}`)
	api.Put(inShop(kube.KindEndpointSlice, "web"), `{"metadata": {"labels": {"kubernetes.io/service-name": "db"}}}`)
	follow(t, api, inShop(kube.KindEndpointSlice, "web"), (*kube.Feed).Run)("synced web-x1")
}

func TestAPollNeedsOnlyTheRightToGet(t *testing.T) {
	t.Parallel()
	api, ref := kubestub.Start(t), inShop(kube.KindSecret, "tls")
	await := follow(t, api, ref, func(f *kube.Feed, ctx context.Context) {
		f.Poll(ctx, func() time.Duration { return 20 * time.Millisecond })
	})
	await("synced")
	api.Put(ref, `{}`)
	await("synced tls")
	api.Admit(kubestub.Request.Forbidden)
	await("synced tls " + string(exposure.MissingPermission))
	api.Delete(ref)
	api.Admit(nil)
	await("synced")
	if others := api.Count("list") + api.Count("watch"); others > 0 {
		t.Errorf("it made %d lists and watches", others)
	}
}

const policy kube.Kind = "securitypolicy"

func TestAForeignPolicyIsFoundLateAndAtAnyVersion(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	await := follow(t, api, inShop(policy, ""), (*kube.Feed).Run)
	await("synced")
	if api.Count("list") > 0 {
		t.Error("a kind that the cluster lacks is listed")
	}
	api.Put(inShop(policy, "login"), `{}`)
	api.Install(policy, "gateway.envoyproxy.io/v7")
	await("synced login")
	api.Install(policy, "")
	api.Compact()
	await("synced")
}

func TestFailingDiscoveryDoesNotMeanThatThereIsNoPolicy(t *testing.T) {
	t.Parallel()
	api := kubestub.Start(t)
	api.Admit(unavailable)
	follow(t, api, inShop(policy, ""), (*kube.Feed).Run)("unsynced " + string(exposure.APIUnreachable))
}

func TestEachRefusalIsExplained(t *testing.T) {
	t.Parallel()
	always := func(err error) func(kubestub.Request) error { return func(kubestub.Request) error { return err } }
	resource := schema.GroupResource{Resource: "secrets"}
	for name, c := range map[string]struct {
		refuse func(kubestub.Request) error
		reason exposure.Reason
		says   string
	}{
		"no right": {kubestub.Request.Forbidden, exposure.MissingPermission,
			`Role in shop: {apiGroups: [""], resources: [secrets], verbs: [patch, list], resourceNames: [state]}`},
		"a quota":          {always(apierrors.NewForbidden(resource, "state", errors.New("exceeded quota"))), exposure.StateNotSaved, "exceeded quota"},
		"no CRD":           {always(apierrors.NewNotFound(resource, "")), exposure.ResourceNotFound, "install its CRD"},
		"a stale token":    {always(apierrors.NewUnauthorized("expired")), exposure.APIUnreachable, "credentials"},
		"too many":         {always(apierrors.NewTooManyRequests("slow down", 0)), exposure.APIUnreachable, "gives no answer"},
		"a server's fault": {unavailable, exposure.APIUnreachable, "gives no answer"},
	} {
		api, ref := kubestub.Start(t), inShop(kube.KindSecret, "state")
		api.Admit(c.refuse)
		err := api.Client("pod", "shop").Merge(t.Context(), ref, new(corev1.Secret))
		got := kube.Access{Ref: ref, Verbs: []string{"patch", "list"}}.Explain(err, exposure.StateNotSaved)
		if got.Reason != c.reason || !strings.Contains(got.String(), c.says) {
			t.Errorf("%s: got %s: %s", name, got.Reason, got)
		}
	}
}
