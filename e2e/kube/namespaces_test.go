//go:build linux

package kube

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

func TestANamespaceIsHeldToItsSettings(t *testing.T) {
	const settings = `[{"labels": {"trusted": "true"}, "hosts": ["*"]}, {"namespaces": ["*"], "hosts": []}]`
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, NamespaceSelector: "site=SITE", NamespaceSettings: []byte(settings)})
	selected, class := "site: "+s.namespace, "ingressClassName: "+s.namespace
	shop, blog := s.sibling(t, "shop", selected+`, trusted: "true"`), s.sibling(t, "blog", selected)
	shop.addService(t, "shop", 8080, plain)
	blog.addService(t, "blog", 8081, plain)
	blog.apply(t, ingress("theft", "shop.example.com", "blog", class), ingress("web", "blog.example.com", "blog", class))
	shop.apply(t, ingress("web", "shop.example.com", "shop", class))
	pod := s.chartPod(t, workloads["StatefulSet"], 0)
	pod.WriteFile(t, "/etc/tsappliance/namespaces/settings.json", settings)
	a := s.reach(t, pod.Start(t))
	s.call(a.Node4, 80).named("shop.example.com").wait(t, "shop")
	blog.waitEvent(t, "theft", exposure.NotAllowed)

	// A label needs no restart.
	blog.delete(t, ingresses, "theft")
	s.sibling(t, "blog", selected+`, trusted: "true"`)
	s.call(a.Node4, 80).named("blog.example.com").wait(t, "blog")
}

// TestScaleOfAGreedyNamespace has one namespace name 1,500 missing Secrets, fill the limit of rules, and edit without a pause.
func TestScaleOfAGreedyNamespace(t *testing.T) {
	measuring(t)
	s, workloads := newWideSite(t, values{Watch: []string{"ingress"}, AllNamespaces: true, AnyTLSSecret: true})
	shop, blog, class := s.sibling(t, "shop", ""), s.sibling(t, "blog", ""), "ingressClassName: "+s.namespace
	shop.addService(t, "shop", 8080, plain)
	blog.addService(t, "blog", 8081, plain)
	list := func(format string, count int) string {
		var items []string
		for i := range count {
			items = append(items, fmt.Sprintf(format, i))
		}
		return strings.Join(items, ", ")
	}
	const head = "{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s}, spec: {%s, %s}}"
	for i := range 6 {
		entries := list(fmt.Sprintf("{hosts: [h%%[1]d.s%[1]d.example.com], secretName: s%[1]d-%%[1]d}", i), 250)
		blog.apply(t, fmt.Sprintf(head, fmt.Sprint("secrets", i), class, "rules: [{host: blog.example.com}], tls: ["+entries+"]"))
	}
	shop.apply(t, ingress("web", "shop.example.com", "shop", class))
	pod := s.chartPod(t, workloads["StatefulSet"], 0)
	pod.Env = append(pod.Env, "GOMEMLIMIT=224MiB") // the collector's, under a limit of 256 MiB
	a := pod.Start(t, fmt.Sprint("--max-rules=", manifest.RulesWithin(256<<20)))
	began := time.Now() // Start may have had to build the program
	s.reach(t, a)
	s.call(a.Node4, 80).named("shop.example.com").wait(t, "shop")
	started := time.Since(began)

	paths := list("{path: /p%d, pathType: Prefix, backend: {service: {name: blog, port: {name: main}}}}", 1000)
	for i := range 30 {
		blog.apply(t, fmt.Sprintf(head, fmt.Sprint("big", i), class, fmt.Sprintf("rules: [{host: big%d.example.com, http: {paths: [%s]}}]", i, paths)))
	}
	var done atomic.Bool
	var editor sync.WaitGroup
	editor.Go(func() {
		for i := 0; !done.Load(); i++ {
			blog.patch(t, ingresses, "secrets0", fmt.Sprintf("metadata: {annotations: {edit: e%d}}", i))
			time.Sleep(100 * time.Millisecond)
		}
	})
	var took []time.Duration
	for i := range 10 {
		host, began := fmt.Sprintf("new%d.example.com", i), time.Now()
		shop.apply(t, ingress(fmt.Sprint("new", i), host, "shop", class))
		s.call(a.Node4, 80).named(host).wait(t, "shop")
		took = append(took, time.Since(began).Round(time.Millisecond))
	}
	done.Store(true)
	editor.Wait()
	slices.Sort(took)
	t.Logf("the other namespace is served after %v, and a new Ingress of it after %v, and at most %v; the peak is %d MB",
		started.Round(100*time.Millisecond), took[len(took)/2], took[len(took)-1], peakMB(t, a.Process))
	if started > 5*time.Second || took[len(took)/2] > 2*time.Second || peakMB(t, a.Process) > 256 {
		t.Error("the limits are 5 s, 2 s and 256 MB")
	}
}
