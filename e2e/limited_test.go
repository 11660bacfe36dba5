//go:build linux

package e2e

import (
	"regexp"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestTheAuthoritysRateLimitIsShownAndWaitedOut(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	pebble := s.usePebble(t, longLife)
	ends := time.Now().Add(8 * time.Second)
	pebble.LimitOrders(time.Until(ends))
	a := s.pod.Start(t, "--https", s.toApp(443))

	problem := a.WaitProblem(t, exposure.CertificateFailed)
	shown := regexp.MustCompile(`429 .* until (\S+)$`).FindStringSubmatch(problem.Message)
	if shown == nil {
		t.Fatalf("%v does not say until when", problem)
	}
	until, err := time.Parse(time.RFC3339, shown[1])
	if err != nil || until.Before(ends) || until.After(ends.Add(5*time.Second)) {
		t.Errorf("%v, and the limit ends at %v: %v", problem, ends, err)
	}
	lab.Must(t, "tell other hosts too", contains(problem.Cure, shown[1], "50 new certificates a week"))

	waitSettled(t, a)
	lab.Must(t, "order once", checkOrders(pebble, 1))
	if refused := pebble.Refused(); refused != 1 {
		t.Errorf("%d orders came during the limit, want only the first", refused)
	}
}
