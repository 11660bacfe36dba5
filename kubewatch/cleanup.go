package kubewatch

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// ClearStatus removes what an appliance has written on the objects that it exposes.
func (w *Watcher) ClearStatus(ctx context.Context) error {
	var objects []*manifest.Object
	for ref, role := range w.roots {
		f := &feed{client: w.client, ref: ref, changed: func() {}}
		list, err := w.client.endpoint(ref).List(ctx, f.narrow(metav1.ListOptions{}))
		if apierrors.IsNotFound(err) {
			continue // the CRD has gone, and its objects with it
		} else if err != nil {
			return errors.New(access{Ref: ref, verbs: []string{"list"}}.explain(err, exposure.APIUnreachable).String())
		}
		for i := range list.Items {
			value, err := f.convert(&list.Items[i])
			if err != nil {
				return err
			}
			objects = append(objects, &manifest.Object{Ref: refOf(ref.Kind, value), Role: role, Value: value})
		}
	}
	for _, o := range objects {
		if spec, _ := manifest.Translate([]*manifest.Object{o}, w.options); len(spec.Resources) == 0 {
			continue
		}
		if err := applyStatus(ctx, w.client, o, nil); err != nil {
			return errors.New(statusAccess(o).explain(err, exposure.StatusNotWritten).String())
		}
	}
	return nil
}

// Claim takes the Secret from whichever pod holds it, and reports whether it
// exists. Unlike Run, it creates nothing and tries only once.
func (s *StateSecret) Claim(ctx context.Context) (exists bool, err error) {
	if err = s.client.get(ctx, s.ref, new(corev1.Secret)); apierrors.IsNotFound(err) {
		return false, nil
	} else if err == nil {
		err = s.claim(ctx)
	}
	if err != nil {
		return false, errors.New(s.explain(err).String())
	}
	return true, nil
}

// Delete removes the Secret, if it exists.
func (s *StateSecret) Delete(ctx context.Context) error { return s.client.remove(ctx, s.ref) }

// Lives reports whether some replica is still running. It takes a few seconds.
func (g *Group) Lives(ctx context.Context) (bool, error) {
	var first, later coordinationv1.Lease
	err := g.client.get(ctx, g.lease.ref, &first)
	for deadline := time.Now().Add(2 * leaseRound); err == nil && time.Now().Before(deadline) && retry.Sleep(ctx, leaseRound/10, nil); {
		later = coordinationv1.Lease{}
		if err = g.client.get(ctx, g.lease.ref, &later); later.ResourceVersion != first.ResourceVersion && ptr.Deref(later.Spec.HolderIdentity, "") != "" {
			return true, nil
		}
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return false, errors.New(access{Ref: g.lease.ref, verbs: []string{"get"}}.explain(err, exposure.APIUnreachable).String())
	}
	return false, ctx.Err()
}

// Dissolve deletes what the replicas share. It first calls release with the group's
// name in owner references, if it has one, since that is then lost.
func (g *Group) Dissolve(ctx context.Context, release func(owner string) error) error {
	var secret corev1.Secret
	if err := g.client.get(ctx, g.shared.ref, &secret); err != nil && !apierrors.IsNotFound(err) {
		return errors.New(g.shared.explain(err).String())
	}
	if secret.Data[keyServices] != nil {
		if err := release(string(secret.Data[keyOwner])); err != nil {
			return err
		}
	}
	errs := []error{g.client.remove(ctx, g.lease.ref)}
	for _, b := range g.boards() {
		errs = append(errs, g.client.remove(ctx, b.ref))
	}
	return errors.Join(errs...)
}
