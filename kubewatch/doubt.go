package kubewatch

import (
	"fmt"
	"maps"
	"slices"

	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// doubt says why an object that the feeds lack may still exist, or returns "". A feed that fails
// keeps what it last saw, so it would not show an object that has come back.
func (w *Watcher) doubt(feeds *feeds, selected map[string]bool) string {
	for _, root := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		f, asked := feeds.byRef[w.feedFor(root)]
		if asked && f.seen.Problem.Reason != "" && (root == namespaces || manifest.CanBeExposed(root.Kind)) {
			return fmt.Sprintf("objects of the kind %s cannot be read (%s)", root.Kind, f.seen.Problem.Reason)
		}
	}
	if w.options.NamespaceSelector != "" && len(selected) == 0 {
		return "--namespace-selector selects no namespace"
	}
	return ""
}
