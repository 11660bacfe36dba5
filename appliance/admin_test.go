package appliance

import (
	"net/http"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestAdminPages(t *testing.T) {
	t.Parallel()
	cfg := configFor(t, startTailnet(t, tailnet.Options{}))
	cfg.Sources = []Source{Fixed(exposure.Spec{Problems: []exposure.Problem{{Reason: exposure.BackendUnresolved, Message: "db.internal", Cure: "the cure"}}})}
	r := start(t, cfg)
	r.awaitProblem(exposure.NothingServed)
	const rebound = "rebound.example"
	for _, c := range []struct {
		path, host string
		code       int
		has, lacks string
	}{
		{"/livez", rebound, http.StatusOK, "ok", "db.internal"},
		{"/healthz", rebound, http.StatusOK, "ok", "db.internal"},
		{"/readyz", "localhost:9002", http.StatusServiceUnavailable, "BackendUnresolved: db.internal; the cure", "ok"},
		{"/readyz", rebound, http.StatusServiceUnavailable, "BackendUnresolved: the cure", "db.internal"},
		{"/metrics", rebound, http.StatusOK, `tsappliance_problems{reason="BackendUnresolved"} 1`, "db.internal"},
		{"/metrics", rebound, http.StatusOK, "tailscaled_advertised_routes 0", "\ntsappliance_ready 1"},
		{"/status", "", http.StatusOK, "db.internal", "null"},
		{"/status", rebound, http.StatusForbidden, "loopback only", "db.internal"},
		{"/debug/pprof/heap", rebound, http.StatusForbidden, "loopback only", "heap"},
	} {
		if code, body := r.adminPage(c.path, c.host); code != c.code || !strings.Contains(body, c.has) || strings.Contains(body, c.lacks) {
			t.Errorf("%s as %q: %d %.300q; want %d with %q and without %q", c.path, c.host, code, body, c.code, c.has, c.lacks)
		}
	}
}
