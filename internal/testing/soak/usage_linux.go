package soak

import (
	"fmt"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// slack is how far each measure may stay above its baseline. The heap's bytes
// leave room for WireGuard's packet buffers, which are kept up to a budget; its
// objects show a leak that would hide there.
var slack = map[string]float64{
	"go_goroutines":                12,
	"process_open_fds":             4,
	"go_memstats_heap_objects":     10000,
	"go_memstats_heap_alloc_bytes": 64 << 20,
}

// Baseline is what an appliance held before a fault.
type Baseline struct {
	appliance *lab.Appliance
	usage     map[string]float64
}

// Measure returns the appliance's present use of goroutines, descriptors and memory.
func Measure(t *testing.T, a *lab.Appliance) Baseline {
	t.Helper()
	for range 2 { // a sync.Pool outlives one collection
		a.GetAdmin(t, "/debug/pprof/heap?gc=1")
	}
	b := Baseline{a, map[string]float64{}}
	for name := range slack {
		if b.usage[name] = a.Metric(t, name); b.usage[name] == 0 {
			t.Fatalf("there is no metric %s", name)
		}
	}
	return b
}

// WaitReturned waits until the appliance holds no more than it did.
func (b Baseline) WaitReturned(t *testing.T) {
	t.Helper()
	var now Baseline
	returned := false
	defer func() {
		if t.Logf("from %v to %v", b, now); !returned {
			_, stacks := b.appliance.GetAdmin(t, "/debug/pprof/goroutine?debug=1")
			t.Logf("the commonest goroutines:\n%.4000s", stacks)
		}
	}()
	lab.WaitFor(t, "resources to return to their baseline", func() error {
		now = Measure(t, b.appliance)
		for name, allowed := range slack {
			if now.usage[name] > b.usage[name]+allowed {
				return fmt.Errorf("%s went from %.0f to %.0f", name, b.usage[name], now.usage[name])
			}
		}
		return nil
	})
	returned = true
}

func (b Baseline) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f descriptors, %.0f objects, %.1f MiB", b.usage["go_goroutines"],
		b.usage["process_open_fds"], b.usage["go_memstats_heap_objects"], b.usage["go_memstats_heap_alloc_bytes"]/(1<<20))
}
