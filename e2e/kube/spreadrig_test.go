//go:build linux

package kube

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// appsApart lets the clients reach the apps, which do not see each other.
const appsApart = `{"tagOwners": {"tag:app": [], "tag:member": []}, "acls": [{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]}]}`

var spreadValues = values{Watch: []string{"ingress", "service"}, NodePerObject: true, Cleanup: toggle{true}}

// spreadSite has the chart's pods share some apps.
type spreadSite struct {
	*site
	workloads map[string]corev1.PodSpec
	// headscale is nil on the test control server.
	headscale *lab.Headscale
	authKey   string
	// apps are hostnames, and addrs is set once they have all joined.
	apps  []string
	addrs map[string]netip.Addr
}

func newSpreadSite(t *testing.T, in func(*testing.T) *cluster) *spreadSite {
	s := &spreadSite{site: newSiteWith(t, in, lab.Approving(tailnet.Options{Configure: withoutHTTPS}), spreadValues)}
	return s.prepare(t)
}

func spreadSiteOnHeadscale(t *testing.T, c *cluster) *spreadSite {
	h := lab.NewHeadscale(t, appsApart)
	s := &spreadSite{site: newSiteIn(t, c, h.Lab(), spreadValues), headscale: h, authKey: h.AuthKey(t, "tag:app", "--reusable")}
	s.controlURL = h.URL()
	return s.prepare(t)
}

// onBothControls runs a test on the test control server and on headscale.
func onBothControls(t *testing.T, test func(*testing.T, *spreadSite)) {
	c := sharedCluster(t)
	t.Parallel()
	t.Run("test control", func(t *testing.T) { test(t, newSpreadSite(t, sharedCluster)) })
	t.Run("headscale", func(t *testing.T) {
		t.Parallel()
		test(t, spreadSiteOnHeadscale(t, c))
	})
}

func (s *spreadSite) prepare(t *testing.T) *spreadSite {
	s.watch, s.workloads = nil, s.install(t, spreadValues)
	s.addService(t, "web", 8080, plain)
	return s
}

// addApps adds Ingresses that all answer "web". Each is named as its node.
func (s *spreadSite) addApps(t *testing.T, count int) {
	for range count {
		name := fmt.Sprint("app", len(s.apps))
		s.apply(t, annotated(ingress(name, "", "web", "ingressClassName: tsappliance"), "tailscale.com/hostname: "+name))
		s.apps = append(s.apps, name)
	}
}

func (s *spreadSite) podOf(t *testing.T, workload string) *lab.Pod {
	p := s.chartPod(t, s.workloads[workload], 0)
	if s.authKey != "" {
		p.Env = append(p.Env, "TS_AUTHKEY="+s.authKey)
	}
	return p
}

// startPods returns them once each is ready.
func (s *spreadSite) startPods(t *testing.T, count int, args ...string) (pods []*lab.Appliance) {
	for range count {
		pods = append(pods, s.podOf(t, "Deployment").Start(t, args...))
	}
	for _, a := range pods {
		a.WaitReady(t)
	}
	return pods
}

func (s *spreadSite) allReady(t *testing.T, a *lab.Appliance) error {
	status := a.Status(t)
	if ready := len(slices.DeleteFunc(status.Nodes, func(n exposure.NodeStatus) bool { return !n.Ready })); ready != len(s.apps) {
		return fmt.Errorf("%d of %d are ready, and the Problems are %v", ready, len(s.apps), status.Problems)
	}
	return nil
}

// join waits until all apps serve a client, which joins last: headscale stops telling one that falls behind.
func (s *spreadSite) join(t *testing.T, a *lab.Appliance) {
	lab.WaitWithin(t, 2*lab.Patience, "every app", func() error { return s.allReady(t, a) })
	s.addrs = a.WaitNodes(t, s.apps...)
	if s.client == nil && s.headscale != nil {
		s.client = s.headscale.Client(t, "tag:member")
	} else if s.client == nil {
		s.client = s.Client(t)
	}
	s.waitServed(t)
}

func (s *spreadSite) waitServed(t *testing.T) {
	t.Helper()
	for _, app := range s.apps {
		if !strings.HasPrefix(app, "db") {
			s.call(s.addrs[app], 80).wait(t, "web")
		}
	}
}

// runsIn returns the apps whose nodes run in a process, by its own metrics.
func runsIn(t *testing.T, a *lab.Appliance) (apps []string) {
	t.Helper()
	_, body := a.GetAdmin(t, "/metrics")
	for line := range strings.Lines(body) {
		if labels, isNode := strings.CutPrefix(line, `tsappliance_node_ready{node="`); isNode {
			object, _, _ := strings.Cut(labels, `"`)
			apps = append(apps, object[strings.LastIndexByte(object, '/')+1:])
		}
	}
	return apps
}

// waitOnlyIn waits until the pods run each app once between them, and their status says so. Each must have some.
func (s *spreadSite) waitOnlyIn(t *testing.T, pods ...*lab.Appliance) {
	t.Helper()
	lab.WaitWithin(t, 2*lab.Patience, "each app to run once", func() error {
		where, shown := map[string]string{}, map[string]string{}
		for _, a := range pods {
			apps := runsIn(t, a)
			if len(apps) == 0 {
				return fmt.Errorf("%s runs none", a.Name)
			}
			for _, app := range apps {
				where[app] += a.Name
			}
		}
		for _, n := range pods[len(pods)-1].Status(t).Nodes {
			if n.Ready {
				shown[n.Hostname] += n.Pod
			}
		}
		if len(where) != len(s.apps) {
			return fmt.Errorf("only these run: %v", where)
		}
		return differs(shown, where)
	})
}

// appLoad is what the requests to one app have found.
type appLoad struct {
	sent     int
	failures []error
	answered time.Time
	// silence is the longest time between two answers.
	silence time.Duration
}

// startLoad has the client open a connection to each app at an interval, and wait 10 s for each answer.
func (s *spreadSite) startLoad(t *testing.T, interval time.Duration, apps ...string) (stop func() map[string]*appLoad) {
	ctx, cancel := context.WithCancel(t.Context())
	var mu sync.Mutex
	var running sync.WaitGroup
	loads := map[string]*appLoad{}
	for i, app := range apps {
		load, web := &appLoad{answered: time.Now()}, s.call(s.addrs[app], 80)
		loads[app] = load
		ask := func() {
			got, err := web.do(t.Context(), 10*time.Second)
			mu.Lock()
			defer mu.Unlock()
			load.sent++
			if err != nil || got != "web" {
				load.failures = append(load.failures, fmt.Errorf("at %s: %q, %w", time.Now().Format(time.StampMilli), got, err))
				return
			}
			load.silence = max(load.silence, time.Since(load.answered))
			load.answered = time.Now()
		}
		running.Go(func() {
			for wait := interval * time.Duration(i) / time.Duration(len(apps)); retry.Sleep(ctx, wait, nil); wait = interval {
				running.Go(ask)
			}
		})
	}
	stop = sync.OnceValue(func() map[string]*appLoad {
		cancel()
		running.Wait()
		return loads
	})
	t.Cleanup(func() { stop() })
	return stop
}

func wantNoFailure(t *testing.T, loads map[string]*appLoad) {
	t.Helper()
	for _, app := range slices.Sorted(maps.Keys(loads)) {
		if load := loads[app]; load.sent == 0 || len(load.failures) > 0 {
			t.Errorf("%d of %d requests to %s failed: %v", len(load.failures), load.sent, app, load.failures[:min(len(load.failures), 2)])
		}
	}
}
