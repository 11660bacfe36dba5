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
	errs := []error{err, w.deleteFronts(ctx), w.clearGatewayStatus(ctx, selected)}
	for _, ref := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		if ref != namespaces && !ref.Kind.Info().OfGatewayAPI && !ref.Kind.Info().IsForeignPolicy {
			errs = append(errs, w.clearStatusOf(ctx, ref, selected))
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

func (w *Watcher) clearStatusOf(ctx context.Context, root kube.Ref, selected map[string]bool) error {
	objects, errs, err := kube.NewFeed(w.client, root, manifest.Constructor(root.Kind), w.log, nil).List(ctx)
	if apierrors.IsNotFound(err) {
		return nil // the CRD has gone, and its objects with it
	} else if err != nil {
		return w.notCleared(kube.Access{Ref: root, Verbs: []string{"list"}}, err)
	}
	for _, value := range objects {
		o := &manifest.Object{Ref: kube.RefOf(root.Kind, value), Role: w.roots[root], Value: value}
		o.Unselected = w.unselected(o, selected)
		if spec, _ := manifest.Translate([]*manifest.Object{o}, w.options); len(spec.Resources) == 0 {
			continue
		}
		if err := applyStatus(ctx, w.client, o, nil); err != nil {
			errs = append(errs, w.notCleared(statusAccess(o), err))
		}
	}
	return errors.Join(errs...)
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
