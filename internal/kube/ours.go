package kube

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// HasWritten reports whether an object has our label, or the API server names us among its writers.
func (c *Client) HasWritten(object metav1.Object) bool {
	return object.GetLabels()[labelManagedBy] == FieldManager ||
		slices.ContainsFunc(object.GetManagedFields(), func(entry metav1.ManagedFieldsEntry) bool { return entry.Manager == c.manager })
}

// IsAnotherInstances reports whether an object is labelled for another appliance than this one.
func (c *Client) IsAnotherInstances(object metav1.Object) bool {
	labels := object.GetLabels()
	return c.Instance != "" && labels[labelManagedBy] == FieldManager && labels[labelInstance] != "" && labels[labelInstance] != c.Instance
}

// IsAnotherTools reports whether an object's labels or owners say that something else manages it.
func IsAnotherTools(object metav1.Object) bool {
	manager := object.GetLabels()[labelManagedBy]
	return manager != "" && manager != FieldManager || metav1.GetControllerOf(object) != nil
}

// RemoveKeys takes our keys out of a Secret that has been read. It deletes the Secret instead if that
// would leave it empty, and it is not another tool's.
func (c *Client) RemoveKeys(ctx context.Context, secret *corev1.Secret, isOurs func(key string) bool) (deleted bool, err error) {
	ref, ours := RefOf(KindSecret, secret), map[string][]byte{}
	for key := range secret.Data {
		if isOurs(key) {
			ours[key] = nil
		}
	}
	if len(ours) == len(secret.Data) && !IsAnotherTools(secret) {
		return true, c.Remove(ctx, ref)
	} else if len(ours) == 0 {
		return false, nil
	}
	if err := c.Merge(ctx, ref, &corev1.Secret{Data: ours}); err != nil && !apierrors.IsNotFound(err) {
		return false, Access{Ref: ref, Verbs: []string{"patch"}}.AsError(err, exposure.StateNotSaved)
	}
	return false, nil
}
