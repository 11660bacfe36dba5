package appliance

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/absence"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// keeper decides when a group's leader lets go of a Service that no object asks for, and of its certificate.
type keeper struct {
	group       keptGroup
	forgetAfter time.Duration
	counting    atomic.Bool
	// ledger belongs to the loop. It is nil unless this replica leads.
	ledger *absence.Ledger
}

// keptGroup is where the replicas have their certificates, and leave the times for the next leader.
type keptGroup interface {
	CertifiedServices() []exposure.ServiceName
	Missing() map[string]time.Duration
	ShareMissing(times map[string]time.Duration, due []exposure.ServiceName)
}

// run has the loop turn for as long as time is counted.
func (k *keeper) run(ctx context.Context, changed func()) error {
	for k.forgetAfter > 0 && retry.Sleep(ctx, absence.Interval(k.forgetAfter), nil) {
		if k.counting.Load() {
			changed()
		}
	}
	return nil
}

// rest is for a replica that does not lead.
func (k *keeper) rest() {
	k.ledger = nil
	k.counting.Store(false)
}

// review returns the Services whose time is up, and a warning for each that is kept. unwanted are
// the group's Services that the last Spec lacked. Unless listed, the API has yet to say which those are.
func (k *keeper) review(now time.Time, spec exposure.Spec, unwanted []exposure.ServiceName, listed bool) (due []exposure.ServiceName, kept []exposure.Problem) {
	if k.ledger == nil {
		k.ledger = absence.New(k.forgetAfter, k.group.Missing())
	}
	stored := map[exposure.ServiceName]string{}
	if !listed {
		for name := range k.ledger.Saved() {
			stored[exposure.ServiceName(name)] = name
		}
	}
	for _, name := range k.group.CertifiedServices() {
		stored[name] = "the certificate of " + string(name)
	}
	for _, name := range unwanted {
		stored[name] = string(name)
	}
	for _, s := range spec.Services {
		delete(stored, s.Name)
	}
	for _, site := range spec.Sites {
		delete(stored, site.VIP.Service)
	}
	doubt, certain := spec.Doubt(), map[string]bool{}
	for name := range stored {
		if spec.Inventory.Held[string(name)] == "" {
			certain[string(name)] = doubt == ""
		}
	}
	k.ledger.Review(now, certain)
	k.counting.Store(k.ledger.Counting())
	waiting := fmt.Sprintf("no object asks for it, but that has yet to last for %v of running time", k.forgetAfter)
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if k.ledger.Due(string(name)) {
			due = append(due, name)
			continue
		}
		message := stored[name] + " is kept: " + cmp.Or(spec.Inventory.Held[string(name)], doubt, waiting)
		kept = append(kept, exposure.NewProblem(exposure.Origin{}, exposure.ServiceKept, message,
			"restore its object, or wait for --forget-after once the other problems are mended").AsWarning())
	}
	k.group.ShareMissing(k.ledger.Saved(), due)
	return due, kept
}
