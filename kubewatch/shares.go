package kubewatch

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// This file gives each namespace its share of what is read by name.

const (
	// maxFeeds bounds the open watches.
	maxFeeds = 2000
	// maxPolled bounds the Secrets that are read without one.
	maxPolled = 10_000
	// startShare is how many objects of each namespace the start waits for. It waits startTime for the rest.
	startShare = 32
	startTime  = time.Second
)

// wanted returns the feeds that cover the roots and what they need.
func (w *Watcher) wanted(result map[kube.Ref]bool) (wanted map[kube.Ref]bool, problems []exposure.Problem) {
	wanted = map[kube.Ref]bool{}
	for ref := range w.roots { // the flags bound these
		wanted[w.feedFor(ref)] = true
	}
	polled, watched := map[string][]kube.Ref{}, map[string][]kube.Ref{}
	for _, ref := range slices.SortedFunc(maps.Keys(result), compareRefs) {
		ref = w.feedFor(ref)
		switch {
		case wanted[ref], ref.Name != "" && validation.IsDNS1123Subdomain(ref.Name) != nil:
		case ref.Name == "": // a whole kind, where a root is
			wanted[ref] = true
		case isPolled(ref, w.options):
			polled[ref.Namespace] = append(polled[ref.Namespace], ref)
		default:
			watched[ref.Namespace] = append(watched[ref.Namespace], ref)
		}
	}
	return wanted, slices.Concat(
		addShares(wanted, polled, maxPolled, "use --default-tls-secret, or several appliances"),
		addShares(wanted, watched, maxFeeds, "add --watch service or --any-tls-secret, or use several appliances"))
}

// addShares adds up to most to wanted. The namespaces that name the most do without the rest.
func addShares(wanted map[kube.Ref]bool, byNamespace map[string][]kube.Ref, most int, cure string) (problems []exposure.Problem) {
	var counts []int
	for _, refs := range byNamespace {
		counts = append(counts, len(refs))
	}
	share := max(manifest.Share(counts, most), 1)
	for _, namespace := range slices.Sorted(maps.Keys(byNamespace)) {
		refs := byNamespace[namespace]
		taken := min(len(refs), share, most)
		most -= taken
		for _, ref := range refs[:taken] {
			wanted[ref] = true
		}
		if taken < len(refs) {
			problems = append(problems, exposure.NewProblem(exposure.Origin{}, exposure.ResourceNotFound,
				fmt.Sprintf("more objects are named in the namespace %q than its share of %d, and the rest are not read", namespace, taken), cure))
		}
	}
	return problems
}

// namespaceShare is what the feeds by name of one namespace have in common.
type namespaceShare struct {
	turns *kube.Turns
	// open counts the feeds, and started those that there have been since it last had none.
	open, started int
}

// pollIntervals keeps the Secrets of all namespaces to about four requests a second, of which each has an even share.
type pollIntervals struct {
	mu     sync.Mutex
	counts map[string]int
}

func (p *pollIntervals) add(namespace string, count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.counts[namespace] += count
	if p.counts[namespace] == 0 {
		delete(p.counts, namespace)
	}
}

// of counts no other namespace as having more Secrets than this one.
func (p *pollIntervals) of(namespace string) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	own, round := p.counts[namespace], 0
	for _, count := range p.counts {
		round += min(count, own)
	}
	return max(10*time.Second, time.Duration(round)*250*time.Millisecond)
}

// pending is the feeds that a translation had no answer from.
type pending struct {
	any bool
	// essential is set if one is a root, or its namespace has not had its startShare of answers.
	essential bool
	// newest is when the last of them started.
	newest time.Time
	// namespaces has those that have waited for one since before the first Spec.
	namespaces map[string]bool
}

func (f *feeds) pending() (p pending) {
	p.namespaces = map[string]bool{}
	waiting := map[string]int{}
	for ref, one := range f.byRef {
		if one.isSettled {
			continue
		}
		p.any = true
		if one.Turns == nil {
			p.essential = true
		} else {
			waiting[ref.Namespace]++
		}
		if one.started.After(p.newest) {
			p.newest = one.started
		}
		if one.isFromStart {
			p.namespaces[ref.Namespace] = true
		}
	}
	for namespace, count := range waiting { // a feed that was stopped counts as answered, or edits could prolong the wait
		p.essential = p.essential || f.shares[namespace].started-count < startShare
	}
	return p
}

// holds returns how much longer a translation is kept back for what is pending. It has been since a time.
func (p pending) holds(since time.Time) time.Duration {
	if !p.any {
		return 0
	}
	return holdTime - max(time.Since(since), time.Since(p.newest))
}

// spansNamespaces reports whether there is another namespace that a wait would hold up.
func spansNamespaces(resources []exposure.Resource) bool {
	namespaceOf := func(r exposure.Resource) string { return exposure.Origin{Object: r.Object}.Namespace() }
	return slices.ContainsFunc(resources, func(r exposure.Resource) bool { return namespaceOf(r) != namespaceOf(resources[0]) })
}
