package kubewatch

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

// watchEverywhere returns a function that waits for a complete Spec which meets a condition.
func watchEverywhere(t *testing.T, api *kubestub.Server, options manifest.Options) func(what string, meets func(exposure.Spec) bool) {
	options.Classes, options.AllNamespaces = manifest.DefaultClasses(), true
	w := NewWatcher(api.Client("pod", "edge"), []Selector{{kind: kube.KindIngress}}, options, zap.NewNop())
	var latest atomic.Pointer[exposure.Spec]
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = w.Watch(t.Context(), func(spec exposure.Spec) { latest.Store(&spec) }) }) // it never fails
	return func(what string, meets func(exposure.Spec) bool) {
		t.Helper()
		api.Await(what, func() bool {
			spec := latest.Load()
			return spec != nil && !spec.Incomplete && meets(*spec)
		})
	}
}

func putIngressNaming(api *kubestub.Server, namespace, name string, secrets int) {
	var entries []string
	for i := range secrets {
		entries = append(entries, fmt.Sprintf(`{"hosts": ["%s-%d.example"], "secretName": "%[1]s-%[2]d"}`, name, i))
	}
	api.Put(kube.Ref{Kind: kube.KindIngress, Namespace: namespace, Name: name},
		`{"spec": {"ingressClassName": "tailscale", "tls": [`+strings.Join(entries, ", ")+`]}}`)
}

func TestOneNamespacesSecretsHoldUpNoOther(t *testing.T) {
	t.Parallel()
	for _, polls := range []bool{true, false} {
		t.Run(fmt.Sprint("polls=", polls), func(t *testing.T) {
			t.Parallel()
			api := kubestub.Start(t)
			for i := range 6 {
				putIngressNaming(api, "blog", fmt.Sprint("many", i), 250)
			}
			putIngressNaming(api, "shop", "web", 1)
			api.Put(kube.Ref{Kind: kube.KindSecret, Namespace: "shop", Name: "web-0"}, `{}`)
			// Past a few, blog's Secrets get no answer until the test ends.
			var asked atomic.Int64
			api.Admit(func(r kubestub.Request) error {
				if r.Kind == kube.KindSecret && r.Namespace == "blog" && r.Verb != "watch" && asked.Add(1) > startShare {
					<-t.Context().Done()
				}
				return nil
			})
			await := watchEverywhere(t, api, manifest.Options{AnySecret: polls})
			hasRead := func(secret string) func(exposure.Spec) bool {
				return func(spec exposure.Spec) bool {
					return slices.ContainsFunc(spec.Objects, func(o exposure.Object) bool {
						return strings.Contains(o.Site.Certificates[0].Missing, `"`+secret+`" has no usable`)
					})
				}
			}
			await("shop starts with its Secret", hasRead("web-0"))
			api.Put(kube.Ref{Kind: kube.KindSecret, Namespace: "shop", Name: "next-0"}, `{}`)
			putIngressNaming(api, "shop", "next", 1)
			await("shop's next Secret is read", hasRead("next-0"))
			if got := asked.Load(); got > 2*startShare {
				t.Errorf("blog has made %d requests, though few were answered", got)
			}
		})
	}
}

func TestEachNamespaceHasAShareOfTheFeeds(t *testing.T) {
	for most, options := range map[int]manifest.Options{maxFeeds: {}, maxPolled: {AnySecret: true}} {
		small := kube.Ref{Kind: kube.KindSecret, Namespace: "shop", Name: "tls"}
		named := map[kube.Ref]bool{small: true}
		for i := range most {
			named[kube.Ref{Kind: kube.KindSecret, Namespace: "blog", Name: fmt.Sprint("s", i)}] = true
		}
		wanted, problems := (&Watcher{options: options}).wanted(named)
		if !wanted[small] || len(wanted) != most || len(problems) != 1 || !strings.Contains(problems[0].Message, "blog") {
			t.Errorf("of %d, %d are read, shop's %t; the Problems are %v", most, len(wanted), wanted[small], problems)
		}
	}
	intervals := pollIntervals{counts: map[string]int{"blog": 1500, "shop": 3}}
	if shop, blog := intervals.of("shop"), intervals.of("blog"); shop != 10*time.Second || blog < 6*time.Minute {
		t.Errorf("shop's Secrets are read every %s, and blog's every %s", shop, blog)
	}
}

func TestSettingsFollowANamespacesLabels(t *testing.T) {
	t.Parallel()
	settings, err := tenancy.Parse([]byte(`[{labels: {closed: "true"}, maxApps: 0}]`))
	if err != nil {
		t.Fatal(err)
	}
	api, namespace := kubestub.Start(t), kube.Ref{Kind: kube.KindNamespace, Name: "shop"}
	putIngressNaming(api, "shop", "web", 0)
	await := watchEverywhere(t, api, manifest.Options{Settings: settings})
	says := func(text string) func(exposure.Spec) bool {
		return func(spec exposure.Spec) bool { return strings.Contains(fmt.Sprint(spec.Objects[0].Problems[0]), text) }
	}
	await("the labels are not known", says("are not known"))
	api.Put(namespace, `{}`)
	await("the object is judged by itself", says("NoValidBackends"))
	api.Put(namespace, `{"metadata": {"labels": {"closed": "true"}}}`)
	await("the label refuses it", says("maxApps is 0"))
}
