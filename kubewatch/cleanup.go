package kubewatch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"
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
// A failure holds up no other object.
func (w *Watcher) ClearStatus(ctx context.Context) error {
	var errs []error
	for _, ref := range slices.SortedFunc(maps.Keys(w.roots), compareRefs) {
		errs = append(errs, w.clearStatusOf(ctx, ref))
	}
	return errors.Join(errs...)
}

func (w *Watcher) clearStatusOf(ctx context.Context, root manifest.Ref) error {
	f := &feed{client: w.client, ref: root}
	list, err := w.client.endpoint(root).List(ctx, f.narrow(metav1.ListOptions{}))
	if apierrors.IsNotFound(err) {
		return nil // the CRD has gone, and its objects with it
	} else if err != nil {
		return w.notCleared(access{Ref: root, verbs: []string{"list"}}, err)
	}
	var errs []error
	for i := range list.Items {
		value, err := f.convert(&list.Items[i])
		if err != nil {
			errs = append(errs, err)
			continue
		}
		o := &manifest.Object{Ref: refOf(root.Kind, value), Role: w.roots[root], Value: value}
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
func (w *Watcher) notCleared(need access, err error) error {
	problem := need.explain(err, exposure.StatusNotWritten)
	if problem.Reason != exposure.MissingPermission || need.Namespace == "" || need.Namespace == w.client.namespace {
		return errors.New(problem.String())
	}
	w.log.Warn("status is left alone in a namespace that is deleted, cleaned up already, or closed to us",
		zap.String("namespace", need.Namespace), zap.Stringer("problem", problem))
	return nil
}

// DeleteRole deletes the Role and the RoleBinding of this name in each namespace but
// the first. They may be what allows it, and deleting either ends that. So the Role
// is made to depend on the binding, and the cluster's garbage collector removes it.
func (c *Client) DeleteRole(ctx context.Context, name string) error {
	var errs []error
	for _, namespace := range c.namespaces[1:] {
		err := c.deleteRoleIn(ctx, namespace, name)
		// Rights that are missing went with the namespace, or with an earlier run.
		if err != nil && !apierrors.IsNotFound(err) && !lacksPermission(err) {
			errs = append(errs, fmt.Errorf("delete the Role %s in %s: %w", name, namespace, err))
		}
	}
	return errors.Join(errs...)
}

func (c *Client) deleteRoleIn(ctx context.Context, namespace, name string) error {
	ref := manifest.Ref{Kind: kindRoleBinding, Namespace: namespace, Name: name}
	var binding metav1.PartialObjectMetadata
	if err := c.get(ctx, ref, &binding); err != nil {
		return err
	}
	owner := metav1.OwnerReference{APIVersion: binding.APIVersion, Kind: binding.Kind, Name: name, UID: binding.UID}
	owned := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{owner}}}
	err := c.merge(ctx, manifest.Ref{Kind: kindRole, Namespace: namespace, Name: name}, owned)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return c.endpoint(ref).Delete(ctx, name, metav1.DeleteOptions{})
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
// name in owner references, if it has one, since that is then lost. If release
// fails, only the Secret with that name is kept.
func (g *Group) Dissolve(ctx context.Context, release func(owner string) error) error {
	errs := []error{g.client.remove(ctx, g.lease.ref)}
	for _, b := range g.shards {
		errs = append(errs, g.client.remove(ctx, b.ref))
	}
	return errors.Join(append(errs, g.removeShared(ctx, release))...)
}

func (g *Group) removeShared(ctx context.Context, release func(owner string) error) error {
	var secret corev1.Secret
	if err := g.client.get(ctx, g.shared.ref, &secret); err != nil && !apierrors.IsNotFound(err) {
		return errors.New(g.shared.explain(err).String())
	}
	if secret.Data[keyServices] != nil {
		if err := release(string(secret.Data[keyOwner])); err != nil {
			return err
		}
	}
	return g.client.remove(ctx, g.shared.ref)
}
