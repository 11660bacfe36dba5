//go:build linux

package fault

import (
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so the number of CPUs is too low a default.
	if err := flag.Set("test.parallel", "8"); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// service is a backend's name in DNS and in HTTP, and the port of its echo, there and on the node.
type service struct {
	name string
	port uint16
}

// A fault that singles out a backend takes the victim.
var steady, victim = service{"steady", 1007}, service{"victim", 2007}

func (v service) host() string { return v.name + ".example.com" }

// yaml exposes the service, over HTTP at / and at more paths.
func (v service) yaml(more ...string) string {
	var paths []string
	for _, path := range append(more, "/") {
		paths = append(paths, fmt.Sprintf("{path: %s, pathType: Prefix, backend: {service: {name: %s-web, port: {number: %d}}}}", path, v.name, soak.WebPort))
	}
	return fmt.Sprintf(`
{apiVersion: v1, kind: Service, metadata: {name: %[1]s, annotations: {tailscale.com/expose: "true"}}, spec: {type: ExternalName, externalName: %[2]s,
  ports: [{name: tcp, port: %[3]d}, {name: udp, protocol: UDP, port: %[3]d}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s-web}, spec: {type: ExternalName, externalName: %[2]s, ports: [{port: %[4]d}]}}
---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %[1]s}, spec: {rules: [{host: %[2]s, http: {paths: [%[5]s]}}]}}
`, v.name, v.host(), v.port, soak.WebPort, strings.Join(paths, ", "))
}

// site is a client, a pod, and the steady backend behind it.
type site struct {
	*lab.Lab
	client  *lab.Client
	pod     *lab.Pod
	backend *soak.Backend
	// a is the latest process, and node the address that the first one got.
	a    *lab.Appliance
	node netip.Addr
}

// onEachEngine runs test twice, beside every other test.
func onEachEngine(t *testing.T, test func(*testing.T, *site)) {
	t.Parallel()
	for _, e := range []lab.Engine{lab.Userspace, lab.NFTables} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			// Without HTTPS on the tailnet, no certificate is ordered.
			l := lab.New(t, lab.Approving(tailnet.Options{Configure: func(c *testcontrol.Server) { c.DNSConfig = nil }}))
			s := &site{Lab: l, client: l.Client(t), pod: l.PodFor(t, e)}
			s.backend = s.newBackend(t, steady)
			s.backend.Start(t)
			// The budget of packet buffers follows the number of CPUs.
			s.pod.Env = append(s.pod.Env, "GOMAXPROCS=2")
			s.pod.Flags = append(s.pod.Flags, "-f", "/manifests")
			s.write(t, steady.yaml())
			test(t, s)
		})
	}
}

func (s *site) newBackend(t *testing.T, v service) *soak.Backend {
	t.Helper()
	b := soak.NewBackend(t, s.Backend(t), v.port)
	s.DNS.Set(v.host(), b.IPv4)
	return b
}

// write replaces the manifests at one stroke.
func (s *site) write(t *testing.T, docs ...string) {
	t.Helper()
	s.pod.WriteFile(t, "/next", strings.Join(docs, "\n---\n"))
	lab.Must(t, "make the directory", os.MkdirAll(s.pod.Path("/manifests"), 0o755))
	lab.Must(t, "replace the manifests", os.Rename(s.pod.Path("/next"), s.pod.Path("/manifests/all.yaml")))
}

// run starts a process, which must be the same node as any before it.
func (s *site) run(t *testing.T, args ...string) {
	t.Helper()
	if s.a = s.pod.Run(t, args...); !s.node.IsValid() {
		s.node = s.a.Node4
	}
	s.wantSameNode(t)
	s.client.Reach(t, s.a)
}

func (s *site) wantSameNode(t *testing.T) {
	t.Helper()
	nodes := 0
	for _, n := range s.Tailnet.Control.AllNodes() {
		if n.Hostinfo.Valid() && n.Hostinfo.Hostname() == s.pod.Name {
			nodes++
		}
	}
	if addrs := s.a.Status(t).Addresses; nodes != 1 || !slices.Contains(addrs, s.node) {
		t.Fatalf("control has %d such nodes, and this one is at %v; want one, at %v", nodes, addrs, s.node)
	}
}

func (s *site) at(port uint16) netip.AddrPort { return netip.AddrPortFrom(s.node, port) }

func (s *site) target(from *lab.Client, v service) soak.Target {
	return soak.Target{From: from.Host, Echo: s.at(v.port), Web: s.at(80), Host: v.host()}
}

// send starts traffic and waits until it flows.
func (s *site) send(t *testing.T, from *lab.Client, v service, promise soak.Promise) *soak.Traffic {
	t.Helper()
	traffic := soak.Start(t, s.target(from, v), promise)
	traffic.WaitFlowing(t)
	return traffic
}

// endure repeats a fault, which also mends what it broke, and then expects all to be as before.
func (s *site) endure(t *testing.T, traffic *soak.Traffic, fault func()) {
	t.Helper()
	baseline := soak.Measure(t, s.a)
	soak.Repeat(t, func() {
		fault()
		s.waitWell(t)
		traffic.WaitFlowing(t)
	})
	s.wantSameNode(t)
	baseline.WaitReturned(t)
}

func (s *site) waitWell(t *testing.T) {
	t.Helper()
	s.a.WaitStatus(t, "readiness and no problem", func(st exposure.Status) bool { return st.Ready && len(st.Problems) == 0 })
}

// waitReported expects a Problem in all three places, from an appliance that stays ready.
func (s *site) waitReported(t *testing.T, reason exposure.Reason) {
	t.Helper()
	s.a.WaitProblem(t, reason)
	if code, body := s.a.GetAdmin(t, "/readyz"); code != http.StatusOK || !strings.Contains(body, string(reason)) {
		t.Errorf("/readyz: %d %s; want 200 and %s", code, body, reason)
	}
	if s.a.Metric(t, "tsappliance_problems", "reason="+string(reason)) == 0 {
		t.Errorf("tsappliance_problems lacks %s", reason)
	}
}

// watch returns a function that waits until a metric has risen by some amount.
func (s *site) watch(t *testing.T, name string, labels ...string) (waitRisen func(by float64)) {
	t.Helper()
	before := s.a.Metric(t, name, labels...)
	return func(by float64) {
		t.Helper()
		s.waitAtLeast(t, before+by, name, labels...)
	}
}

func (s *site) waitAtLeast(t *testing.T, want float64, name string, labels ...string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprint(name, labels, " to reach ", want), func() error {
		if got := s.a.Metric(t, name, labels...); got < want {
			return fmt.Errorf("it is %v", got)
		}
		return nil
	})
}

// router is a Connector. Its route is part of the node's state.
func router(route netip.Prefix) string {
	return fmt.Sprintf("{apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: router}, spec: {subnetRouter: {advertiseRoutes: [%s]}}}", route)
}

// nthRoute differs from the one before it.
func nthRoute(n int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 99, byte(n), 0}), 24)
}

func (s *site) waitAdvertised(t *testing.T, route netip.Prefix) {
	t.Helper()
	lab.WaitFor(t, "control to hear of "+route.String(), func() error {
		if got := s.Tailnet.Node(s.pod.Name).Hostinfo.RoutableIPs().AsSlice(); !slices.Contains(got, route) {
			return fmt.Errorf("it has %v", got)
		}
		return nil
	})
}
