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
		vips  []exposure.PlannedSite
		delay time.Duration
		want  handover
	}{
		"no VIP":                      {nil, time.Second, handover{}},
		"a plain VIP cannot serve on": {[]exposure.PlannedSite{plain}, time.Second, handover{true, false, true, true}},
		"a Service":                   {[]exposure.PlannedSite{active, idle}, time.Second, handover{true, true, false, false}},
		"a Service with no delay":     {[]exposure.PlannedSite{active}, 0, handover{true, false, true, false}},
		"a Service with no clients":   {[]exposure.PlannedSite{idle}, time.Second, handover{true, false, true, false}},
		"both":                        {[]exposure.PlannedSite{plain, active}, time.Second, handover{true, true, true, true}},
		"both, with no delay":         {[]exposure.PlannedSite{plain, active}, 0, handover{true, false, true, true}},
	} {
		if got := handoverFor(c.vips, c.delay); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
