package kubewatch

import (
	"context"
	"errors"
	"maps"
	"slices"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// ClearStatus removes what an appliance has written on the objects that it exposes, and the
// Services that it made for egress. A failure holds up no other object.
func (w *Watcher) ClearStatus(ctx context.Context) error {
	selected, err := w.selectedNamespaces(ctx)
	errs := []error{err, w.deleteProxyServices(ctx)}
	var objects []*manifest.Object
	options, found := w.options, map[kube.Ref]bool{}
	for _, root := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		if w.roots[root] == manifest.Dependency {
			continue
		}
		values, unread, err := kube.NewFeed(w.client, root, manifest.Constructor(root.Kind), w.log, nil).List(ctx)
		errs = append(errs, unread...)
		if root == gatewayClasses && kube.LacksPermission(err) {
			options.Gateways.ClassesUnread = true
		} else if err != nil && !apierrors.IsNotFound(err) { // a CRD may have gone, and its objects with it
			errs = append(errs, w.notCleared(kube.Access{Ref: root, Verbs: []string{"list"}}, err))
		}
		objects = w.appendObjects(objects, found, root, values)
	}
	w.markUnselected(objects, selected)
	_, result := manifest.Translate(objects, options)
	for _, s := range result.Subjects {
		if !s.Exposed && !s.IsShared() || s.Observed().Equal(s.Cleared()) {
			continue
		}
		if err := patchStatus(ctx, w.client, s, s.Cleared()); err != nil {
			errs = append(errs, w.notCleared(statusAccess(s), err))
		}
	}
	return errors.Join(errs...)
}

func (w *Watcher) selectedNamespaces(ctx context.Context) (map[string]bool, error) {
	selected := map[string]bool{}
	if w.options.NamespaceSelector == "" {
		return selected, nil
	}
	feed := kube.NewFeed(w.client, namespaces, manifest.Constructor(namespaces.Kind), w.log, nil)
	feed.Labels = w.options.NamespaceSelector
	all, _, err := feed.List(ctx)
	if err != nil {
		return selected, w.notCleared(kube.Access{Ref: namespaces, Verbs: []string{"list"}}, err)
	}
	for _, namespace := range all {
		selected[namespace.GetName()] = true
	}
	return selected, nil
}

// notCleared only warns of missing rights in a further namespace. A namespace that
// is deleted takes its Roles with it, so that is all that the API server says of one.
func (w *Watcher) notCleared(need kube.Access, err error) error {
	problem := need.Explain(err, exposure.StatusNotWritten)
	if problem.Reason != exposure.MissingPermission || need.Namespace == "" || need.Namespace == w.client.Namespace() {
		return errors.New(problem.String())
	}
	w.log.Warn("status is left alone in a namespace that is deleted, cleaned up already, or closed to us",
		zap.String("namespace", need.Namespace), zap.Stringer("problem", problem))
	return nil
}
