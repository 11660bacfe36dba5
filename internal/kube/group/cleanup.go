package group

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
		return false, kube.Access{Ref: g.lease.ref, Verbs: []string{"get"}}.AsError(err, exposure.APIUnreachable)
	}
	return false, ctx.Err()
}

// Releases remove what a group has made outside the cluster.
type Releases struct {
	// Services takes the group's name in owner references.
	Services func(owner string) error
	// Domain takes what was given to ShareDomain.
	Domain func(encoded []byte) error
}

// Dissolve deletes what the replicas share, and leaves whatever else has the same names. It first calls
// the Releases, since what they need is then lost. If one fails, only the Secret with that is kept.
func (g *Group) Dissolve(ctx context.Context, release Releases) error {
	shared, err := g.shared.Fetch(ctx)
	if err != nil {
		return err
	}
	owner := string(shared.Data[keyOwner])
	founded := !g.client.IsAnotherInstances(shared) &&
		(strings.HasPrefix(owner, g.client.Manager()+"-") || g.client.HasWritten(shared))
	errs := []error{g.removeLease(ctx)}
	for _, s := range g.shards {
		secret, err := s.Fetch(ctx)
		if err == nil {
			// The first release labelled nothing, and a restored backup names no writers.
			ours := g.client.HasWritten(secret) || founded && len(secret.Data) > 0
			err = g.removeSecret(ctx, secret, ours, func(key string) bool { return g.isCertificate(s, key) })
		}
		errs = append(errs, err)
	}
	var unreleased error
	if founded && shared.Data[keyServices] != nil {
		unreleased = release.Services(owner)
	}
	if founded {
		unreleased = errors.Join(unreleased, release.Domain(shared.Data[keyDomain]))
	}
	if unreleased != nil {
		return errors.Join(append(errs, unreleased)...)
	}
	return errors.Join(append(errs, g.removeSecret(ctx, shared, founded, isSharedKey))...)
}

func (g *Group) removeSecret(ctx context.Context, secret *corev1.Secret, written bool, isOurs func(key string) bool) (err error) {
	deleted := secret.Name == ""
	if !deleted && written && !g.client.IsAnotherInstances(secret) {
		deleted, err = g.client.RemoveKeys(ctx, secret, isOurs)
	}
	if err == nil && !deleted {
		g.log.Warn("the Secret stays, since it holds what is not this group's",
			zap.Stringer("secret", kube.RefOf(kube.KindSecret, secret)))
	}
	return err
}

func (g *Group) removeLease(ctx context.Context) error {
	var lease coordinationv1.Lease
	if err := g.client.Get(ctx, g.lease.ref, &lease); apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return kube.Access{Ref: g.lease.ref, Verbs: []string{"get"}}.AsError(err, exposure.APIUnreachable)
	}
	heldByOthers := slices.ContainsFunc(lease.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager != g.client.Manager() && entry.FieldsV1 != nil && strings.Contains(entry.FieldsV1.String(), "f:holderIdentity")
	})
	if heldByOthers || !g.client.HasWritten(&lease) || g.client.IsAnotherInstances(&lease) || kube.IsAnotherTools(&lease) {
		g.log.Warn("the Lease stays, since it is not this group's", zap.Stringer("lease", g.lease.ref))
		return nil
	}
	return g.client.Remove(ctx, g.lease.ref)
}
