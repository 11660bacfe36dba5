package kube

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// refusalGrace is how long a Feed of foreign policies vouches for its last list while it is refused a new one.
// An API server that is starting refuses everyone for a moment.
const refusalGrace = 10 * time.Second

// awaitResource waits until the cluster has a kind that it may lack, and returns that at a version which is served.
// Meanwhile the Feed is synced, and empty. If discovery fails, it returns the last, so that a list can tell.
func (f *Feed) awaitResource(ctx context.Context, last schema.GroupVersionResource) schema.GroupVersionResource {
	for {
		version, err := f.client.discovery.version(ctx, last)
		switch {
		case version != "":
			last.Version = version
			return last
		case err != nil && last.Version != "":
			return last
		case last.Version != "":
			last.Version = ""
			f.update(func() { f.objects, f.synced, f.listed, f.problem = nil, true, false, exposure.Problem{} })
		}
		if !retry.Sleep(ctx, f.client.discovery.untilNext(), nil) {
			return last
		}
	}
}

// vouchesDespite reports whether what a Feed of foreign policies last saw can still stand for them all. The caller holds f.mu.
func (f *Feed) vouchesDespite(problem exposure.Problem) bool {
	if problem.Reason == "" {
		f.refusedSince = time.Time{}
		return true
	} else if problem.Reason != exposure.MissingPermission {
		return f.listed
	}
	if f.refusedSince.IsZero() {
		f.refusedSince = time.Now()
	}
	return f.listed && time.Since(f.refusedSince) < refusalGrace
}
