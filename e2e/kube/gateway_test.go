//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

var httpRoutes = schema.GroupVersionResource{Group: gatewayv1.GroupName, Version: "v1", Resource: "httproutes"}

const gatewayClass = `{apiVersion: gateway.networking.k8s.io/v1, kind: GatewayClass, metadata: {name: ours}, spec: {controllerName: tsappliance.io/gateway}}`

func (c *cluster) installGatewayCRDs(t *testing.T) {
	t.Helper()
	files, err := filepath.Glob(box.GatewayCRDs(t) + "/*s.yaml")
	lab.Must(t, "list the CRDs", err)
	for _, file := range slices.DeleteFunc(files, func(file string) bool { return strings.Contains(file, "_vap_") }) {
		text, err := os.ReadFile(file)
		lab.Must(t, "read a CRD", err)
		c.installCRD(t, string(text), "v1")
	}
}

// addGateway leads its routes to the Service "app".
func (s *site) addGateway(t *testing.T) {
	t.Helper()
	s.global().apply(t, gatewayClass)
	s.apply(t, `{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge}, spec: {gatewayClassName: ours, listeners: [{name: http, port: 80, protocol: HTTP}]}}`,
		"{apiVersion: v1, kind: Service, metadata: {name: app}, spec: {ports: [{name: main, port: 5432}]}}")
	s.setEndpoint(t, "app", true)
	serveName(t, s.backend, at(s.backend.IPv4, 5432), "app")
}

// httpRoute has the host NAME.example.com. More is the rest of its rule.
func httpRoute(name, more string) string {
	return fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: %s},
spec: {parentRefs: [{name: edge}, {name: theirs}], hostnames: [%[1]s.example.com], rules: [{backendRefs: [{name: app, port: 5432}], %s}]}}`, name, more)
}

func (s *site) waitParents(t *testing.T, route string, want ...string) {
	t.Helper()
	lab.WaitFor(t, "the status of "+route, func() error {
		var got []string
		for _, parent := range get[gatewayv1.HTTPRoute](t, s.scope, httpRoutes, route).Status.Parents {
			got = append(got, fmt.Sprint(parent.ControllerName, " ", parent.ParentRef.Name, " ", parent.Conditions[0].Reason))
		}
		return differs(slices.Sorted(slices.Values(got)), want)
	})
}

func newGatewaySite(t *testing.T, watch ...string) *site {
	t.Helper()
	return newSiteWith(t, privateCluster, lab.Approving(tailnet.Options{Configure: withoutHTTPS}), values{Watch: watch, Cleanup: toggle{true}})
}

func TestGatewayAPIMayComeLateAndIsShared(t *testing.T) {
	s := newGatewaySite(t, "gateway", "service")
	s.addService(t, "db", 8080, ourBalancer)
	a := s.run(t)
	wantText(t, "the cure", a.WaitProblem(t, exposure.ResourceNotFound).Cure, "CRDs of Gateway API")
	s.call(a.Node4, 8080).wait(t, "db")

	s.installGatewayCRDs(t)
	s.addGateway(t)
	s.apply(t, httpRoute("web", ""))
	const ours, theirs = "tsappliance.io/gateway edge Accepted", "example.com/other theirs Theirs"
	s.waitParents(t, "web", ours)
	s.call(a.Node4, 80).named("web.example.com").wait(t, "app")
	waitCured(t, a, exposure.ResourceNotFound)

	s.patch(t, httpRoutes, "web", fmt.Sprintf(`status: {parents: [{controllerName: example.com/other, parentRef: {name: theirs},
  conditions: [{type: Accepted, status: "True", reason: Theirs, message: "", lastTransitionTime: %q}]}]}`, metav1.Now().UTC().Format(time.RFC3339)), "status")
	s.waitParents(t, "web", theirs, ours)

	a.Stop(t)
	job := s.install(t, values{Watch: s.watch, Cleanup: toggle{true}})["Job"]
	launch(t, s.chartPod(t, job, 0), "cleanup").WantExit(t, 0)
	s.waitParents(t, "web", theirs)
	lab.Must(t, "the requests that were forbidden", differs(s.asked(t, func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden }), nil))
}

func TestScaleOfRoutes(t *testing.T) {
	measuring(t)
	s := newGatewaySite(t, "gateway")
	s.installGatewayCRDs(t)
	s.addGateway(t)
	a := s.run(t)
	idle, routes := peakMB(t, a.Process), 0
	growTo := func(count int) {
		for ; routes < count; routes++ {
			s.apply(t, httpRoute(fmt.Sprint("r", routes), ""))
		}
		lab.WaitWithin(t, 5*time.Minute, "every status", func() error {
			time.Sleep(time.Second) // reading the log takes CPU
			return differs(len(s.asked(t, func(r request) bool { return r.ObjectRef.Resource == "httproutes" && r.isWrite() })) >= count, true)
		})
	}

	growTo(3000)
	var took []time.Duration
	for i := range 20 {
		name, began := fmt.Sprint("new", i), time.Now()
		s.apply(t, httpRoute(name, ""))
		for web := s.call(a.Node4, 80).named(name + ".example.com"); time.Since(began) < lab.Patience; time.Sleep(2 * time.Millisecond) {
			if body, _ := web.do(t.Context(), lab.Patience); body == "app" {
				break
			}
		}
		took = append(took, time.Since(began).Round(time.Millisecond))
		time.Sleep(500 * time.Millisecond) // for its status to be written, and that change to pass
	}
	slices.Sort(took)
	sent, failed := s.editUnderLoad(t, a, "r0")
	growTo(5000)
	peak := peakMB(t, a.Process)
	t.Logf("among 3,000 routes a new one answers after %v, and at most %v; %d of %d requests failed during 100 edits; 5,000 routes peak at %d MB, and none at %d",
		took[len(took)/2], took[len(took)-1], failed, sent, peak, idle)
	if took[len(took)/2] > 100*time.Millisecond || failed > 0 || peak-idle > 100 {
		t.Error("the limits are 100 ms, no failure, and 100 MB above idle")
	}
}

func (s *site) editUnderLoad(t *testing.T, a *lab.Appliance, route string) (sent, failed int64) {
	var done atomic.Bool
	var all, bad atomic.Int64
	var callers sync.WaitGroup
	for range 2 {
		callers.Go(func() {
			for web := s.call(a.Node4, 80).named(route + ".example.com"); !done.Load(); all.Add(1) {
				if body, _ := web.do(t.Context(), lab.Patience); body != "app" {
					bad.Add(1)
				}
			}
		})
	}
	for i := range 100 {
		s.apply(t, httpRoute(route, fmt.Sprintf(`filters: [{type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: Edit, value: "%d"}]}}]`, i)))
		time.Sleep(100 * time.Millisecond) // so that each edit is one of its own
	}
	done.Store(true)
	callers.Wait()
	return all.Load(), bad.Load()
}
