package appliance

import (
	"net/netip"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestHandoverSteps(t *testing.T) {
	plain := exposure.PlannedSite{VIP: exposure.VIP{Addr: netip.MustParseAddr("100.64.9.1")}, State: exposure.VIPTaking}
	active := exposure.PlannedSite{VIP: exposure.VIP{Service: "svc:a"}, State: exposure.VIPTaking}
	idle := exposure.PlannedSite{VIP: exposure.VIP{Service: "svc:b"}, State: exposure.VIPPaused}
	for name, c := range map[string]struct {
		vips                    []exposure.PlannedSite
		delay                   time.Duration
		servesOn, withdrawsLast bool
	}{
		"no VIP":                      {nil, time.Second, false, false},
		"a plain VIP cannot serve on": {[]exposure.PlannedSite{plain}, time.Second, false, true},
		"a Service":                   {[]exposure.PlannedSite{active, idle}, time.Second, true, false},
		"a Service with no delay":     {[]exposure.PlannedSite{active}, 0, false, true},
		"a Service with no clients":   {[]exposure.PlannedSite{idle}, time.Second, false, true},
		"both":                        {[]exposure.PlannedSite{plain, active}, time.Second, true, true},
		"both, with no delay":         {[]exposure.PlannedSite{plain, active}, 0, false, true},
	} {
		first := servesOn(c.vips, c.delay)
		if last := withdrawsLast(c.vips, first); first != c.servesOn || last != c.withdrawsLast {
			t.Errorf("%s: serves on: %v, withdraws last: %v", name, first, last)
		}
	}
}
