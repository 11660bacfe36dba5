// Package kubewatch turns the objects of a Kubernetes API server into Specs, and writes
// back their status and Events.
//
// It adds no finalizer, and stays within its namespaces. Nothing in it is on the
// path of traffic, so an API server that is down stops none. A [Watcher] runs until
// its context ends.
package kubewatch

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/manifest"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// holdTime is how long a change waits for an object that it newly names, so
	// that its rule does not answer 503 meanwhile.
	holdTime = 500 * time.Millisecond
	// reviewInterval is how often unchanged objects are translated again, since
	// certificates expire.
	reviewInterval = time.Hour
	// maxFeeds bounds the open watches.
	maxFeeds = 2000
)

// Watcher is a source of Specs in an API server, and records there what became of them.
type Watcher struct {
	client  *kube.Client
	options manifest.Options
	log     *zap.Logger
	roots   map[manifest.Ref]manifest.Role
	wake    chan struct{}

	// latest is what the newest Spec was made from.
	latest atomic.Pointer[inputs]
	writer *writer
	// lastGood belongs to Watch.
	lastGood manifest.LastGood
}

type inputs struct {
	revision uint64
	objects  []*manifest.Object
	exposed  map[string]bool
}

// NewWatcher returns a Watcher for the selected objects and all that they name.
func NewWatcher(from *Client, selectors []Selector, options manifest.Options, log *zap.Logger) *Watcher {
	client := (*kube.Client)(from)
	options.InCluster = true
	w := &Watcher{client: client, options: options, log: log, roots: map[manifest.Ref]manifest.Role{}, wake: make(chan struct{}, 1)}
	for _, s := range selectors {
		if s.name != "" {
			w.roots[client.Ref(s.kind, s.name)] = manifest.Named
			continue
		}
		role := manifest.Candidate
		if s.members {
			role = manifest.Member
		}
		for _, namespace := range client.Namespaces() {
			ref := manifest.Ref{Kind: s.kind, Namespace: namespace}
			w.roots[ref] = max(w.roots[ref], role)
		}
	}
	w.writer = newWriter(client, options.Classes, log, &w.latest)
	return w
}

func refOf(kind manifest.Kind, value metav1.Object) manifest.Ref {
	return manifest.Ref{Kind: kind, Namespace: value.GetNamespace(), Name: value.GetName()}
}

// allOf returns the Ref to every object of ref's kind and namespace.
func allOf(ref manifest.Ref) manifest.Ref {
	ref.Name = ""
	return ref
}

type runningFeed struct {
	*kube.Feed
	stop context.CancelFunc
}

// Watch publishes a Spec after each change, until ctx ends. The Specs are marked
// incomplete until every object has been seen once.
func (w *Watcher) Watch(ctx context.Context, publish func(exposure.Spec)) error {
	var running sync.WaitGroup
	defer running.Wait()
	feeds := map[manifest.Ref]runningFeed{}
	var revision uint64
	var waitingSince time.Time
	for wait := time.Duration(0); retry.Sleep(ctx, wait, w.wake); retry.Sleep(ctx, kube.BatchTime, nil) {
		wait = reviewInterval
		in, spec, needs, settled := w.translate(feeds)
		wanted, overflow := w.wanted(needs)
		spec.Problems = append(spec.Problems, overflow...)
		for ref := range wanted {
			if _, have := feeds[ref]; !have {
				feedCtx, stop := context.WithCancel(ctx)
				f := kube.NewFeed(w.client, ref, w.log, func() { retry.Wake(w.wake) })
				feeds[ref], settled = runningFeed{f, stop}, false
				running.Go(func() { f.Run(feedCtx) })
			}
		}
		for ref, f := range feeds {
			if !wanted[ref] {
				f.stop()
				delete(feeds, ref)
				retry.Wake(w.wake) // its Problem, or the wait for it, goes with it
			}
		}
		if settled {
			waitingSince = time.Time{}
		} else if waitingSince.IsZero() {
			waitingSince = time.Now()
		}
		switch left := holdTime - time.Since(waitingSince); {
		case revision == 0 && (!settled || spec.Incomplete):
			publish(exposure.Spec{Incomplete: true, Problems: slices.DeleteFunc(spec.Problems, func(p exposure.Problem) bool { return p.Object != "" })})
		case !settled && left > 0:
			wait = left
		default:
			revision++
			in.revision, spec.Revision, spec.Incomplete = revision, revision, false
			w.latest.Store(in)
			publish(spec)
		}
	}
	return nil
}

// wanted returns the feeds that cover the roots and what they need.
func (w *Watcher) wanted(needs map[manifest.Ref]bool) (wanted map[manifest.Ref]bool, problems []exposure.Problem) {
	wanted = map[manifest.Ref]bool{}
	for _, ref := range slices.Concat(slices.Collect(maps.Keys(w.roots)), slices.SortedFunc(maps.Keys(needs), compareRefs)) {
		_, isRoot := w.roots[ref]
		_, covered := w.roots[allOf(ref)]
		switch {
		case covered && ref.Name != "", !isRoot && validation.IsDNS1123Subdomain(ref.Name) != nil:
		case len(wanted) >= maxFeeds:
			return wanted, []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.ResourceNotFound,
				fmt.Sprintf("more than %d objects are named, and the rest are not read", maxFeeds), "add --watch service, or use several appliances")}
		default:
			wanted[ref] = true
		}
	}
	return wanted, nil
}

func compareRefs(a, b manifest.Ref) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// translate marks the Spec incomplete if a feed of roots has never been read.
func (w *Watcher) translate(feeds map[manifest.Ref]runningFeed) (in *inputs, spec exposure.Spec, needs map[manifest.Ref]bool, settled bool) {
	in, settled = &inputs{exposed: map[string]bool{}}, true
	var problems []exposure.Problem
	synced, found := map[manifest.Ref]bool{}, map[manifest.Ref]bool{}
	for _, ref := range slices.SortedFunc(maps.Keys(feeds), compareRefs) {
		state := feeds[ref].State()
		synced[ref], settled = state.Synced, settled && state.Settled()
		if state.Problem.Reason != "" {
			problems = append(problems, state.Problem)
		}
		for _, value := range state.Objects {
			// A slice that moves between Services is in two feeds for a moment.
			if own := refOf(ref.Kind, value); !found[own] {
				found[own] = true
				in.objects = append(in.objects, &manifest.Object{Ref: own, Role: max(w.roots[ref], w.roots[own]), Value: value})
			}
		}
	}
	w.lastGood.Update(in.objects)
	options := w.options
	options.Now = time.Now()
	spec, needs = manifest.Translate(in.objects, options)
	for _, r := range spec.Resources {
		in.exposed[r.Object] = true
	}
	for _, ref := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		if !synced[ref] && !synced[allOf(ref)] {
			// One namespace that turns us away must not keep the others from being served.
			// Nothing is known of its Services, so none is an orphan.
			f, asked := feeds[ref]
			spec.Incomplete = spec.Incomplete || !asked || !f.State().Settled() || ref.Namespace == w.client.Namespace() || ref.Namespace == ""
			spec.Services = append(spec.Services, exposure.Service{Refused: true})
		} else if ref.Name != "" && !found[ref] {
			problems = append(problems, exposure.NewProblem(exposure.Origin{Object: ref.String()}, exposure.ResourceNotFound,
				"it does not exist", "create it, or correct --watch and --namespace"))
		}
	}
	spec.Problems = append(problems, spec.Problems...)
	accepted := len(spec.Forwards)+len(spec.Routes) > 0 || slices.ContainsFunc(spec.Rules, func(r exposure.Rule) bool { return r.Reply == "" })
	spec.Provisional = !accepted && len(spec.Problems) > 0 && options.ProxyGroup == ""
	return in, spec, needs, settled
}

// Run writes status and Events until ctx ends. It leaves them in place then: they
// say that an address is assigned, not that a pod is alive.
func (w *Watcher) Run(ctx context.Context, changed func()) error {
	w.writer.run(ctx, changed)
	return nil
}

// Record takes what became of a Spec, and returns the Problems of writing that down.
func (w *Watcher) Record(report exposure.Report) []exposure.Problem { return w.writer.record(report) }
