package group

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Lives reports whether some replica is still running. It takes a few seconds.
func (g *Group) Lives(ctx context.Context) (bool, error) {
	var first, later coordinationv1.Lease
	err := g.client.Get(ctx, g.lease.ref, &first)
	for deadline := time.Now().Add(2 * leaseRound); err == nil && time.Now().Before(deadline) && retry.Sleep(ctx, leaseRound/10, nil); {
		later = coordinationv1.Lease{}
		if err = g.client.Get(ctx, g.lease.ref, &later); later.ResourceVersion != first.ResourceVersion && ptr.Deref(later.Spec.HolderIdentity, "") != "" {
			return true, nil
		}
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return false, errors.New(kube.Access{Ref: g.lease.ref, Verbs: []string{"get"}}.Explain(err, exposure.APIUnreachable).String())
	}
	return false, ctx.Err()
}

// Dissolve deletes what the replicas share. It first calls release with the group's
// name in owner references, if it has one, since that is then lost. If release
// fails, only the Secret with that name is kept.
func (g *Group) Dissolve(ctx context.Context, release func(owner string) error) error {
	errs := []error{g.client.Remove(ctx, g.lease.ref)}
	for _, s := range g.shards {
		errs = append(errs, g.client.Remove(ctx, s.ref))
	}
	return errors.Join(append(errs, g.removeShared(ctx, release))...)
}

func (g *Group) removeShared(ctx context.Context, release func(owner string) error) error {
	var secret corev1.Secret
	if err := g.client.Get(ctx, g.shared.ref, &secret); err != nil && !apierrors.IsNotFound(err) {
		return errors.New(g.shared.explain(err).String())
	}
	if secret.Data[keyServices] != nil {
		if err := release(string(secret.Data[keyOwner])); err != nil {
			return err
		}
	}
	return g.client.Remove(ctx, g.shared.ref)
}
