package lifecycle

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// DeleteRole deletes the Role and the RoleBinding of this name in each namespace but
// the first. They may be what allows it, and deleting either ends that. So the Role
// is made to depend on the binding, and the cluster's garbage collector removes it.
func DeleteRole(ctx context.Context, c *kube.Client, name string) error {
	var errs []error
	for _, namespace := range c.Namespaces()[1:] {
		err := deleteRoleIn(ctx, c, namespace, name)
		// Rights that are missing went with the namespace, or with an earlier run.
		if err != nil && !apierrors.IsNotFound(err) && !kube.LacksPermission(err) {
			errs = append(errs, fmt.Errorf("delete the Role %s in %s: %w", name, namespace, err))
		}
	}
	return errors.Join(errs...)
}

func deleteRoleIn(ctx context.Context, c *kube.Client, namespace, name string) error {
	ref := kube.Ref{Kind: kube.KindRoleBinding, Namespace: namespace, Name: name}
	var binding metav1.PartialObjectMetadata
	if err := c.Get(ctx, ref, &binding); err != nil {
		return err
	}
	owner := metav1.OwnerReference{APIVersion: binding.APIVersion, Kind: binding.Kind, Name: name, UID: binding.UID}
	owned := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{owner}}}
	err := c.Merge(ctx, kube.Ref{Kind: kube.KindRole, Namespace: namespace, Name: name}, owned)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return c.Delete(ctx, ref)
}
