//go:build linux

package e2e

import (
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// forever is a drain timeout that no test waits for.
const forever = "1h"

func testDrainLetsOpenFlowsFinish(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t, "--drain-timeout", forever)
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)

	a.Signal(t, syscall.SIGTERM)
	a.WaitProblem(t, exposure.Draining)
	wantAdmin(t, a, "/readyz", http.StatusServiceUnavailable, string(exposure.Draining))
	wantAdmin(t, a, "/livez", http.StatusOK)
	// Nobody else answers at this address, so it is served until the exit.
	wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
	wantName(t, s.client, "udp", at(a.Node4, 80), "backend")

	// The backend is done well before the client has it all, and the exit must
	// not cut off what is still on its way.
	if err := transfer(client, server, 1); err != nil {
		t.Fatalf("upload while draining: %v", err)
	}
	if err := transfer(server, client, 2); err != nil {
		t.Fatalf("download while draining: %v", err)
	}
	a.WantExit(t, 0)
}

func testDrainResetsWhatOutlastsTheTimeout(t *testing.T, e lab.Engine) {
	const timeout = 2 * time.Second
	s := newSiteFor(t, e)
	a := s.dnat(t, "--drain-timeout", timeout.String())
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)

	start := time.Now()
	a.Signal(t, syscall.SIGTERM)
	wantReadError(t, client, syscall.ECONNRESET)
	if took := time.Since(start); took < timeout {
		t.Errorf("reset after %v, before the timeout of %v", took, timeout)
	}
	wantReadError(t, server, syscall.ECONNRESET)
	a.WantExit(t, 0)
}

// A UDP session has no end to wait for, so one that has gone quiet is idle too.
func testIdleApplianceExitsAtOnce(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t, "--drain-timeout", forever)
	wantName(t, s.client, "tcp", at(a.Node4, 80), "backend")
	wantName(t, s.client, "udp", at(a.Node4, 80), "backend")
	a.Stop(t)
}
