//go:build linux

package e2e

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// Keep-alives stop while data is unacknowledged, and the kernel alone would go
// on sending the query for a quarter of an hour.
func testSilentBackendIsReapedWithAQueryInFlight(t *testing.T, e lab.Engine) {
	const timeout = 3 * time.Second
	s := newSiteFor(t, e)
	a := s.dnat(t, "--peer-timeout", timeout.String())
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)
	pass(t, server, client, "ready")

	s.backend.Mute(t, s.pod.IPv4)
	start := time.Now()
	_, err := io.WriteString(client, "are you there?")
	lab.Must(t, "write", err)
	wantReadError(t, client, syscall.ECONNRESET)
	if took := time.Since(start); took < timeout*2/3 {
		t.Errorf("reset after %v, before the timeout of %v", took, timeout)
	}
	a.WaitMetric(t, 0, "tsappliance_flows", "protocol=tcp")
}

// A FIN would tell the backend that an upload that was cut short is complete.
func TestKilledApplianceResetsTheBackend(t *testing.T) {
	s := newSite(t)
	a := s.dnat(t)
	client, server := wire{s.client, a.Node4, s.backend}.connect(t)
	pass(t, client, server, "the first half")
	a.Kill(t)
	wantReadError(t, server, syscall.ECONNRESET)
}
