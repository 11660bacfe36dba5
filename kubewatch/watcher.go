// Package kubewatch turns the objects of a Kubernetes API server into Specs, and writes
// back their status and Events.
//
// It adds no finalizer, and stays within its namespaces unless told otherwise. Nothing in it is on the
// path of traffic, so an API server that is down stops none. A [Watcher] runs until
// its context ends.
package kubewatch

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

const (
	// holdTime is how long a change waits for an object that it newly names, so
	// that its rule does not answer 503 meanwhile.
	holdTime = 500 * time.Millisecond
	// reviewInterval is how often unchanged objects are translated again, since
	// certificates expire.
	reviewInterval = time.Hour
	// installTime is how long a translation waits for the Spec before it to be installed. In a
	// burst, that keeps one copy less of everything in memory.
	installTime = 100 * time.Millisecond
)

// namespaces is the feed of those that a selector chooses, or of all if the settings go by labels.
var namespaces = kube.Ref{Kind: kube.KindNamespace}

// Watcher is a source of Specs in an API server, and records there what became of them.
type Watcher struct {
	client  *kube.Client
	options manifest.Options
	log     *zap.Logger
	roots   map[kube.Ref]manifest.Role
	wake    chan struct{}
	// recorded is the revision of the latest Report, and news is woken by each.
	recorded atomic.Uint64
	news     chan struct{}

	// latest is what the newest Spec was made from.
	latest atomic.Pointer[inputs]
	writer *writer
	// heldRules is nil until the stored Holders have been read.
	heldRules atomic.Pointer[map[string]int]
	// lastGood belongs to Watch.
	lastGood manifest.LastGood
}

type inputs struct {
	revision uint64
	objects  []*manifest.Object
	subjects []*manifest.Subject
	proxies  manifest.ProxyServiceChanges
}

// NewWatcher returns a Watcher for the selected objects and all that they name.
func NewWatcher(client *kube.Client, selectors []Selector, options manifest.Options, log *zap.Logger) *Watcher {
	options.InCluster, options.Egress.Namespace = true, client.Namespace()
	options.DefaultTLSSecret.Namespace = cmp.Or(options.DefaultTLSSecret.Namespace, client.Namespace())
	w := &Watcher{client: client, options: options, log: log, roots: map[kube.Ref]manifest.Role{}, wake: make(chan struct{}, 1), news: make(chan struct{}, 1)}
	watched := client.Namespaces()
	if options.AllNamespaces {
		watched = []string{metav1.NamespaceAll}
	}
	for _, s := range selectors {
		if s.kind == kube.KindGateway {
			w.followGatewayAPI(watched)
		}
		if s.name != "" {
			w.roots[client.Ref(s.kind, s.name)] = manifest.Named
			continue
		} else if s.kind == kube.KindGateway && options.NamespaceSelector == "" {
			w.options.Gateways.Namespaces = watched
		}
		role := manifest.Candidate
		if s.egress || s.members && !options.ServicePerObject {
			role = manifest.Member
		}
		for _, namespace := range watched {
			ref := kube.Ref{Kind: s.kind, Namespace: namespace}
			w.roots[ref] = max(w.roots[ref], role)
		}
	}
	if options.NamespaceSelector != "" || options.Settings.UsesLabels() {
		w.roots[namespaces] = manifest.Dependency
	}
	w.writer = newWriter(client, options.Classes, log, &w.latest)
	return w
}

// Watch publishes a Spec after each change, until ctx ends. The Specs are marked
// incomplete until every object has been seen once.
func (w *Watcher) Watch(ctx context.Context, publish func(exposure.Spec)) error {
	feeds := w.newFeeds()
	defer feeds.running.Wait()
	var last *translation // nil unless it is the one that was published
	var revision uint64
	var waitingSince time.Time // zero unless a translation is kept back
	var wait, pause time.Duration
	for ; retry.Sleep(ctx, wait, w.wake); retry.Sleep(ctx, pause, nil) {
		wait, pause = reviewInterval, kube.BatchTime
		if feeds.onlyBackendsChanged() && last != nil && !last.result.DependsOnOtherRules(w.rulesHeld()) && last.refresh(feeds, publish) {
			continue
		}
		w.awaitInstalled(ctx, revision)
		next := w.translate(feeds)
		wanted, overflow := w.wanted(next.result.Refs)
		next.spec.Problems = append(next.spec.Problems, overflow...)
		feeds.follow(ctx, wanted)
		pending := feeds.pending()
		isEarly := revision == 0 && (pending.essential || next.spec.Incomplete || pending.any && !spansNamespaces(next.spec.Resources))
		if isEarly || waitingSince.IsZero() {
			waitingSince = time.Now()
		}
		left := pending.holds(waitingSince)
		if revision == 0 && pending.any {
			left = startTime - time.Since(waitingSince)
		}
		last = nil
		switch {
		case isEarly:
			general := slices.DeleteFunc(next.spec.Problems, func(p exposure.Problem) bool { return p.Object != "" })
			publish(exposure.Spec{Incomplete: true, Problems: general})
		case left > 0 && revision == 0:
			wait = left
		case left > 0:
			wait, pause = left, 0 // what comes next is the answer that it waits for
		default:
			revision++
			waitingSince, feeds.hasPublished = time.Time{}, true
			next.inputs.revision, next.spec.Revision, next.spec.Incomplete = revision, revision, false
			// What the last pod wrote is truer than a status made without the Secrets.
			next.inputs.subjects = slices.DeleteFunc(next.inputs.subjects, func(s *manifest.Subject) bool { return pending.namespaces[s.Namespace] })
			w.latest.Store(next.inputs)
			publish(next.spec)
			last = next
		}
	}
	return nil
}

// HoldRules takes the rules that each namespace holds. It does not block.
func (w *Watcher) HoldRules(rules map[string]int) {
	if last := w.heldRules.Swap(&rules); last == nil || !maps.Equal(*last, rules) {
		retry.Wake(w.wake)
	}
}

func (w *Watcher) rulesHeld() map[string]int {
	if rules := w.heldRules.Load(); rules != nil {
		return *rules
	}
	return nil
}

func (w *Watcher) awaitInstalled(ctx context.Context, revision uint64) {
	deadline := time.Now().Add(installTime)
	for w.recorded.Load() < revision && time.Now().Before(deadline) {
		if !retry.Sleep(ctx, time.Until(deadline), w.news) {
			return
		}
	}
}

// feedFor returns the widest feed that the roots give a reason for. Where all Ingresses or Services
// are followed, so are all EndpointSlices. Across the cluster, Ingresses bring all Services too. Routes always bring both.
func (w *Watcher) feedFor(ref kube.Ref) kube.Ref {
	for _, namespace := range []string{metav1.NamespaceAll, ref.Namespace} {
		whole := func(kind kube.Kind) bool {
			_, isRoot := w.roots[kube.Ref{Kind: kind, Namespace: namespace}]
			return isRoot
		}
		switch {
		case whole(ref.Kind),
			(ref.Kind == kube.KindEndpointSlice || ref.Kind == kube.KindService) && whole(kube.KindHTTPRoute),
			ref.Kind == kube.KindEndpointSlice && (whole(kube.KindIngress) || whole(kube.KindService)),
			ref.Kind == kube.KindService && namespace == metav1.NamespaceAll && whole(kube.KindIngress):
			return kube.Ref{Kind: ref.Kind, Namespace: namespace}
		}
	}
	return ref
}

// appendObjects adds the values of one feed, but for those that have been found already. An object may be
// in a feed of its own too, and a slice that moves between Services is in two for a moment.
func (w *Watcher) appendObjects(objects []*manifest.Object, found map[kube.Ref]bool, feed kube.Ref, values []metav1.Object) []*manifest.Object {
	for _, value := range values {
		ref := kube.RefOf(feed.Kind, value)
		if !found[ref] {
			found[ref] = true
			objects = append(objects, &manifest.Object{Ref: ref, Role: max(w.roots[feed], w.roots[ref]), Value: value})
		}
	}
	return objects
}

func (w *Watcher) selectedOf(namespaces []metav1.Object) map[string]bool {
	selected := map[string]bool{}
	selector, err := labels.Parse(w.options.NamespaceSelector)
	for _, namespace := range namespaces {
		if err == nil && selector.Matches(labels.Set(namespace.GetLabels())) {
			selected[namespace.GetName()] = true
		}
	}
	return selected
}

// markUnselected marks the objects of the namespaces that the selector leaves out.
func (w *Watcher) markUnselected(objects []*manifest.Object, selected map[string]bool) {
	for _, o := range objects {
		o.Unselected = w.options.NamespaceSelector != "" && o.Role != manifest.Named && o.Namespace != "" && !selected[o.Namespace]
	}
}

// sliceProblems turns the lack of rights into a warning where a ClusterIP can stand in.
func (w *Watcher) sliceProblems(refused map[kube.Ref]exposure.Problem, result manifest.Result) (problems []exposure.Problem) {
	required := map[kube.Ref]bool{}
	for ref, cannotDoWithout := range result.Refs {
		if len(refused) > 0 && cannotDoWithout {
			required[w.feedFor(ref)] = true
		}
	}
	for _, ref := range slices.SortedFunc(maps.Keys(refused), compareRefs) {
		p := refused[ref]
		if !required[ref] {
			p.Message, p.Warning = p.Message+", so requests go to each Service's ClusterIP and are not spread over its pods", true
		}
		problems = append(problems, p)
	}
	return problems
}

func compareRefs(a, b kube.Ref) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// translate marks the Spec incomplete if a feed of roots has never been read.
func (w *Watcher) translate(feeds *feeds) *translation {
	in := new(inputs)
	options := w.options
	options.Now = time.Now()
	var problems []exposure.Problem
	refusedSlices := map[kube.Ref]exposure.Problem{}
	synced, found, selected := map[kube.Ref]bool{}, map[kube.Ref]bool{}, map[string]bool{}
	for _, ref := range feeds.refs {
		state := feeds.byRef[ref].look()
		if ref.Kind.Info().IsForeignPolicy {
			state = standInForPolicies(ref, state, &options.Gateways)
		}
		synced[ref], feeds.byRef[ref].isSettled = state.Synced, state.Settled()
		if problem, lacking := doesWithout(ref, state); lacking {
			synced[ref], problems = true, append(problems, problem)
			options.Gateways.ClassesUnread = options.Gateways.ClassesUnread || ref == gatewayClasses
			continue
		}
		if ref.Kind == kube.KindEndpointSlice && state.Problem.Reason == exposure.MissingPermission {
			refusedSlices[ref] = state.Problem
			continue // what it saw before would only grow stale
		} else if state.Problem.Reason != "" {
			problems = append(problems, state.Problem)
		}
		in.objects = w.appendObjects(in.objects, found, ref, state.Objects)
		if ref == namespaces {
			selected = w.selectedOf(state.Objects)
		}
	}
	w.markUnselected(in.objects, selected)
	w.lastGood.Update(in.objects)
	options.HeldRules = w.rulesHeld()
	spec, result := manifest.Translate(in.objects, options)
	spec.Inventory.Doubt = w.doubt(feeds, selected)
	for _, ref := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		if !synced[w.feedFor(ref)] {
			// One namespace that turns us away must not keep the others from being served.
			f, asked := feeds.byRef[w.feedFor(ref)]
			spec.Incomplete = spec.Incomplete || !asked || !f.seen.Settled() || ref.Namespace == w.client.Namespace() || ref.Namespace == ""
			spec.Inventory.Doubt = cmp.Or(spec.Inventory.Doubt, "some objects cannot be read")
		} else if ref.Name != "" && !found[ref] {
			problems = append(problems, exposure.NewProblem(exposure.Origin{Object: ref.String()}, exposure.ResourceNotFound,
				"it does not exist", "create it, or correct --watch and --namespace"))
		}
	}
	in.subjects, in.proxies = result.Subjects, result.ProxyServices
	if spec.Doubt() != "" {
		in.proxies.Delete = nil
	}
	spec.Problems = slices.Concat(problems, w.sliceProblems(refusedSlices, result), spec.Problems)
	spec.Provisional = len(spec.AllProblems()) > 0 && options.ProxyGroup == ""
	return &translation{in, spec, result, options.Now}
}

// Run writes status and Events until ctx ends. It leaves them in place then: they
// say that an address is assigned, not that a pod is alive.
func (w *Watcher) Run(ctx context.Context, changed func()) error {
	w.writer.run(ctx, changed)
	return nil
}

// Record takes what became of a Spec, and returns the Problems of writing that down.
func (w *Watcher) Record(report exposure.FleetReport) []exposure.Problem {
	w.recorded.Store(report.Nodes[exposure.Home].Revision)
	retry.Wake(w.news)
	return w.writer.record(report)
}
