//go:build linux

package e2e

import (
	"encoding/json"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func wantAdmin(t *testing.T, a *lab.Appliance, path string, want int, parts ...string) {
	t.Helper()
	code, body := a.GetAdmin(t, path)
	if code != want {
		t.Errorf("%s: %d %s, want %d", path, code, body, want)
	}
	lab.Must(t, path, contains(body, parts...))
}

// runStatus runs `tsappliance status` in the pod, as a health check would.
func runStatus(t *testing.T, a *lab.Appliance, args ...string) (stdout string, code int) {
	t.Helper()
	p := a.Exec(t, "tsappliance", append([]string{"status"}, args...)...)
	code = p.Wait(t)
	return p.Stdout.String(), code
}

func testAdminEndpoints(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	a := s.dnat(t, "--tcp", "84=hidden.test:80")
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)
	pass(t, client, server, "12345")
	pass(t, server, client, "123")

	t.Run("on loopback", func(t *testing.T) {
		if a.Admin.Port() != 9002 {
			t.Errorf("the default port is %d, want 9002", a.Admin.Port())
		}
		for _, path := range []string{"/livez", "/healthz", "/readyz", "/debug/pprof/"} {
			wantAdmin(t, a, path, http.StatusOK)
		}
		wantAdmin(t, a, "/status", http.StatusOK, s.backend.IPv4.String(), "hidden.test", s.client.Name)
	})

	t.Run("metrics", func(t *testing.T) {
		wantAdmin(t, a, "/metrics", http.StatusOK, "\ntailscaled_inbound_bytes_total")
		a.WaitMetric(t, 1, "tsappliance_ready")
		a.WaitMetric(t, 1, "tsappliance_flows", "protocol=tcp")
		a.WaitMetric(t, 1, "tsappliance_flows_total", "protocol=tcp")
		a.WaitMetric(t, 5, "tsappliance_bytes_total", "protocol=tcp", "direction=to_backend")
		a.WaitMetric(t, 3, "tsappliance_bytes_total", "protocol=tcp", "direction=to_client")
	})

	t.Run("from another host", func(t *testing.T) {
		private := []string{s.backend.IPv4.String(), "hidden.test", s.client.Name, s.client.Node4.String(), s.client.IPv4.String()}
		for path, want := range map[string]int{
			"/livez": http.StatusOK, "/healthz": http.StatusOK, "/readyz": http.StatusOK, "/metrics": http.StatusOK,
			"/status": http.StatusForbidden, "/debug/pprof/": http.StatusForbidden, "/debug/pprof/heap": http.StatusForbidden,
		} {
			code, body, err := s.backend.Get(t.Context(), "http://"+at(s.pod.IPv4, a.Admin.Port()).String()+path)
			if err != nil || code != want {
				t.Errorf("%s: %d, %v; want %d", path, code, err, want)
			}
			for _, detail := range private {
				if strings.Contains(body, detail) {
					t.Errorf("%s names %s", path, detail)
				}
			}
		}
	})

	t.Run("the log is JSON", func(t *testing.T) {
		for line := range strings.Lines(a.Stderr.String()) {
			if !json.Valid([]byte(line)) {
				t.Errorf("not JSON: %s", line)
			}
		}
	})
}

func TestUnreadyWithoutABackend(t *testing.T) {
	s := newSite(t)
	a := s.pod.Start(t, "--dnat", "hidden.test")
	problem := a.WaitProblem(t, exposure.BackendUnresolved)
	a.WaitStatus(t, "an address", func(st exposure.Status) bool { return len(st.Addresses) > 0 })

	wantAdmin(t, a, "/healthz", http.StatusOK)
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, string(problem.Reason), "hidden.test")
	code, body, err := s.backend.Get(t.Context(), "http://"+at(s.pod.IPv4, a.Admin.Port()).String()+"/readyz")
	if err != nil || code != http.StatusServiceUnavailable || !strings.Contains(body, problem.Cure) || strings.Contains(body, "hidden.test") {
		t.Errorf("/readyz from another host: %d %q, %v; want 503 with the cure and without the name", code, body, err)
	}
	if out, code := runStatus(t, a); code == 0 || !strings.Contains(out, problem.Cure) {
		t.Errorf("status exited with %d, want a failure and the cure:\n%s", code, out)
	}
}

func TestStatusTellsDirectFromRelayed(t *testing.T) {
	s := newSite(t)
	far := s.RelayedClient(t)
	serveName(t, s.backend, 80, "backend")
	target := at(s.backend.IPv4, 80).String()
	a := s.run(t, "--tcp", "8080="+target, "--admin-addr", "127.0.0.1:0")
	far.Reach(t, a)
	wantName(t, s.client, "tcp", at(a.Node4, 8080), "backend")
	wantName(t, far, "tcp", at(a.Node4, 8080), "backend")

	bothPaths := func(st exposure.Status) bool {
		return pathTo(st, s.client.Node4) == exposure.Direct && pathTo(st, far.Node4) == exposure.Relayed
	}
	a.WaitStatus(t, "one direct and one relayed peer", bothPaths)

	out, code := runStatus(t, a, "--admin-addr", a.Admin.String(), "-o", "json")
	var st exposure.Status
	lab.Must(t, "decode "+out, json.Unmarshal([]byte(out), &st))
	if code != 0 || !st.Ready || !bothPaths(st) || len(st.Exposures) != 1 || st.Exposures[0].String() != "tcp/8080 -> "+target+" [serving]" {
		t.Errorf("status -o json exited with %d:\n%s", code, out)
	}

	out, code = runStatus(t, a, "--admin-addr", a.Admin.String())
	if code != 0 {
		t.Errorf("status exited with %d", code)
	}
	lab.Must(t, "the table", contains(out, a.Node4.String(), a.Node6.String(), "tcp/8080", target, "direct", "relayed"))
}

func pathTo(st exposure.Status, addr netip.Addr) exposure.Path {
	for _, peer := range st.Peers {
		if slices.Contains(peer.Addresses, addr) {
			return peer.Path
		}
	}
	return ""
}
