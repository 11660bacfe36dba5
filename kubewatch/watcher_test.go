package kubewatch

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

const headless = `{"spec": {"clusterIP": "None", "ports": [{"port": 80}]}}`

func ingressTo(service string) string {
	return `{"spec": {"ingressClassName": "tailscale", "defaultBackend": {"service": {"name": "` + service + `", "port": {"number": 80}}}}}`
}

func endpoints(addrs ...string) string {
	var list []discoveryv1.Endpoint
	for _, addr := range addrs {
		list = append(list, discoveryv1.Endpoint{Addresses: []string{addr}})
	}
	return fmt.Sprintf(`{"addressType": "IPv4", "ports": [{"port": 8080}], "endpoints": %s}`, encode(list))
}

// watch returns a function that waits for a Spec whose Plan prints some text.
func watch(t *testing.T, client *kube.Client) (*Watcher, func(text string) exposure.Spec) {
	return watchWith(t, client, manifest.Options{Classes: manifest.DefaultClasses()})
}

func watchWith(t *testing.T, client *kube.Client, options manifest.Options) (*Watcher, func(text string) exposure.Spec) {
	selector, err := ParseSelector("ing")
	if err != nil {
		t.Fatal(err)
	}
	w := NewWatcher(client, []Selector{selector}, options, zap.NewNop())
	specs := make(chan exposure.Spec, 1024)
	assigner := exposure.Assigner{Placement: options.Placement}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		_ = w.Watch(t.Context(), func(spec exposure.Spec) { specs <- assigner.Assign(spec).HomeSpec() })
	}) // neither fails
	running.Go(func() { _ = w.Run(t.Context(), func() {}) })
	return w, func(text string) exposure.Spec {
		t.Helper()
		for last, timeout := "", time.After(time.Minute); ; {
			select {
			case spec := <-specs:
				last = exposure.Compile(spec, exposure.Facts{}).String()
				if !spec.Incomplete && strings.Contains(last, text) {
					return spec
				}
			case <-timeout:
				t.Fatalf("no Spec has %q; the last is\n%s", text, last)
			}
		}
	}
}

func TestWatcherFollowsWhatObjectsName(t *testing.T) {
	api, client := newFakeAPI(t)
	api.put(kube.KindIngress, "web", "", ingressTo("app"))
	_, await := watch(t, client)
	await(`there is no Service "app"`)
	api.put(kube.KindService, "app", "", headless)
	await("NoEndpoints")
	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints("10.0.0.1"))
	before := await("-> 10.0.0.1:8080 [")

	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints("10.0.0.1", "10.0.0.2"))
	if after := await("-> 10.0.0.1:8080, 10.0.0.2:8080 ["); after.Revision != before.Revision || &after.Sites[0] != &before.Sites[0] {
		t.Error("a further endpoint had every object translated again")
	}
	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints())
	await("NoEndpoints")
}

func TestOnlyAServiceThatIsNamedCostsATranslation(t *testing.T) {
	api, client := newFakeAPI(t)
	api.put(kube.KindIngress, "web", "", ingressTo("app"))
	api.put(kube.KindService, "app", "", headless)
	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints("10.0.0.1"))
	_, await := watchWith(t, client, manifest.Options{Classes: manifest.DefaultClasses(), AllNamespaces: true})
	await("-> 10.0.0.1:8080 [")
	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints("10.0.0.2"))
	before := await("-> 10.0.0.2:8080 [")

	api.put(kube.KindService, "other", "", headless)
	api.put(kube.KindEndpointSlice, "app-1", "app", endpoints("10.0.0.3"))
	await("-> 10.0.0.3:8080 [")
	api.put(kube.KindService, "app", "", `{"spec": {"type": "ExternalName", "externalName": "db.example", "ports": [{"port": 80}]}}`)
	if after := await("db.example"); after.Revision != before.Revision+1 {
		t.Errorf("there were %d translations, want only the one for the named Service", after.Revision-before.Revision)
	}

	api.put(kube.KindIngress, "web", "", ingressTo("later"))
	await(`there is no Service "later"`)
	api.put(kube.KindService, "later", "", headless)
	await("NoEndpoints")
}

func TestStatusIsTheOutcome(t *testing.T) {
	api, client := newFakeAPI(t)
	api.put(kube.KindService, "app", "", `{"spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}}`)
	api.put(kube.KindIngress, "web", "", ingressTo("app"))
	w, await := watch(t, client)
	spec := await("10.96.0.1")
	grants := exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: "web.tail.ts.net"}
	w.Record(ofHome(exposure.Report{Revision: spec.Revision, Plan: exposure.Compile(spec, exposure.Facts{Grants: grants})}))
	const want = `"ingress":[{"ip":"100.64.0.1","hostname":"web.tail.ts.net","ports":[{"port":80,"protocol":"TCP"}]}]`
	for deadline := time.Now().Add(time.Minute); !strings.Contains(api.status("web"), want); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the status is %s", api.status("web"))
		}
	}
}
