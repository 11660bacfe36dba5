package kubewatch

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// feeds are the open watches. Only Watch uses them.
type feeds struct {
	client  *kube.Client
	options manifest.Options
	log     *zap.Logger
	wake    chan struct{}
	roots   map[kube.Ref]manifest.Role
	running sync.WaitGroup

	byRef map[kube.Ref]*feed
	refs  []kube.Ref // sorted
	// backendKinds are those of which only the objects that others name matter.
	backendKinds []kube.Kind
	// othersChanged is set by a change of any other kind.
	othersChanged atomic.Bool

	shares    map[string]*namespaceShare
	intervals pollIntervals
	// hasPublished is set from the first complete Spec on.
	hasPublished bool
}

type feed struct {
	*kube.Feed
	stop context.CancelFunc
	// seen is what the last translation saw.
	seen kube.FeedState
	// isSettled is set if that translation had an answer, or could do without.
	isSettled bool

	started     time.Time
	isFromStart bool
}

func (f *feed) look() kube.FeedState {
	f.seen = f.State()
	return f.seen
}

func (w *Watcher) newFeeds() *feeds {
	f := &feeds{client: w.client, options: w.options, log: w.log, wake: w.wake, roots: w.roots, byRef: map[kube.Ref]*feed{}}
	f.shares, f.intervals.counts = map[string]*namespaceShare{}, map[string]int{}
	f.backendKinds = []kube.Kind{kube.KindEndpointSlice}
	for root := range w.roots {
		if root.Kind == kube.KindService {
			return f
		}
	}
	f.backendKinds = append(f.backendKinds, kube.KindService)
	return f
}

// follow makes wanted the open feeds.
func (f *feeds) follow(ctx context.Context, wanted map[kube.Ref]bool) {
	started := false
	for ref := range wanted {
		if f.byRef[ref] == nil {
			f.start(ctx, ref)
			started = true
		}
	}
	stopped := false
	for ref, unwanted := range f.byRef {
		if !wanted[ref] {
			unwanted.stop()
			f.leaveShare(ref, unwanted)
			delete(f.byRef, ref)
			stopped = true
		}
	}
	if stopped { // a feed's Problem, or the wait for it, goes with it
		f.othersChanged.Store(true)
		retry.Wake(f.wake)
	}
	if started || stopped {
		f.refs = slices.SortedFunc(maps.Keys(f.byRef), compareRefs)
	}
}

func (f *feeds) start(ctx context.Context, ref kube.Ref) {
	ctx, stop := context.WithCancel(ctx)
	watch := kube.NewFeed(f.client, ref, manifest.Constructor(ref.Kind), f.log, func() {
		if !slices.Contains(f.backendKinds, ref.Kind) {
			f.othersChanged.Store(true)
		}
		retry.Wake(f.wake)
	})
	f.byRef[ref] = &feed{Feed: watch, stop: stop, started: time.Now(), isFromStart: !f.hasPublished}
	if _, isRoot := f.roots[ref]; !isRoot && ref.Name != "" {
		f.joinShare(ref, f.byRef[ref])
	}
	if ref == namespaces && !f.options.Settings.UsesLabels() {
		watch.Labels = f.options.NamespaceSelector
	}
	f.running.Go(func() {
		if !isPolled(ref, f.options) {
			watch.Run(ctx)
			return
		}
		f.intervals.add(ref.Namespace, 1)
		defer f.intervals.add(ref.Namespace, -1)
		watch.Poll(ctx, func() time.Duration { return f.intervals.of(ref.Namespace) })
	})
}

func (f *feeds) joinShare(ref kube.Ref, one *feed) {
	if f.shares[ref.Namespace] == nil {
		f.shares[ref.Namespace] = &namespaceShare{turns: kube.NewTurns()}
	}
	share := f.shares[ref.Namespace]
	one.Turns = share.turns
	share.open++
	share.started++
}

func (f *feeds) leaveShare(ref kube.Ref, one *feed) {
	if one.Turns == nil {
		return
	}
	share := f.shares[ref.Namespace]
	share.open--
	if share.open == 0 {
		delete(f.shares, ref.Namespace)
	}
}

func isPolled(ref kube.Ref, options manifest.Options) bool {
	return ref.Kind == kube.KindSecret && options.AnySecret
}

// onlyBackendsChanged is about the time since its last call.
func (f *feeds) onlyBackendsChanged() bool {
	if f.othersChanged.Swap(false) {
		return false
	}
	for ref, one := range f.byRef {
		if !slices.Contains(f.backendKinds, ref.Kind) {
			continue
		}
		if now := one.State(); now.Synced != one.seen.Synced || now.Problem != one.seen.Problem {
			return false
		}
	}
	return true
}

func (f *feeds) objectsOf(kind kube.Kind) (all []metav1.Object) {
	for _, ref := range f.refs {
		if ref.Kind == kind && f.byRef[ref].seen.Problem.Reason != exposure.MissingPermission {
			all = append(all, f.byRef[ref].State().Objects...)
		}
	}
	return all
}
