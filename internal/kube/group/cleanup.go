package group

import (
	"context"
	"errors"
	"regexp"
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
		return false, errors.New(kube.Access{Ref: g.lease.ref, Verbs: []string{"get"}}.Explain(err, exposure.APIUnreachable).String())
	}
	return false, ctx.Err()
}

// Dissolve deletes what the replicas share, and leaves whatever else has the same names. It first
// calls release with the group's name in owner references, if it has one, since that is then lost.
// If release fails, only the Secret with that name is kept.
func (g *Group) Dissolve(ctx context.Context, release func(owner string) error) error {
	shared, err := g.shared.fetch(ctx)
	if err != nil {
		return err
	}
	owner := string(shared.Data[keyOwner])
	founded := !g.client.IsAnotherInstances(shared) &&
		(strings.HasPrefix(owner, g.client.Manager()+"-") || g.client.HasWritten(shared))
	errs := []error{g.removeLease(ctx)}
	for _, s := range g.shards {
		secret, err := s.fetch(ctx)
		if err == nil {
			// The first release labelled nothing, and a restored backup names no writers.
			ours := g.client.HasWritten(secret) || founded && len(secret.Data) > 0
			err = s.remove(ctx, secret, ours, func(key string) bool { return g.isCertificate(s, key) })
		}
		errs = append(errs, err)
	}
	if founded && shared.Data[keyServices] != nil {
		if err := release(owner); err != nil {
			return errors.Join(append(errs, err)...)
		}
	}
	return errors.Join(append(errs, g.shared.remove(ctx, shared, founded, sharedKey.MatchString))...)
}

// sharedKey matches the keys that replicas put into the shared Secret.
var sharedKey = regexp.MustCompile(`^(owner-id|acme-account\.key\.pem|services|service-tags|missing-for|serves\..*)$`)

// fetch asks the API server. A Secret that does not exist has no name.
func (s *sharedSecret) fetch(ctx context.Context) (*corev1.Secret, error) {
	secret := new(corev1.Secret)
	if err := s.client.Get(ctx, s.ref, secret); err != nil && !apierrors.IsNotFound(err) {
		return nil, errors.New(s.explain(err).String())
	}
	return secret, nil
}

func (s *sharedSecret) remove(ctx context.Context, secret *corev1.Secret, written bool, isOurs func(key string) bool) (err error) {
	deleted := secret.Name == ""
	if !deleted && written && !s.client.IsAnotherInstances(secret) {
		deleted, err = s.client.RemoveKeys(ctx, secret, isOurs)
	}
	if err == nil && !deleted {
		s.log.Warn("the Secret stays, since it holds what is not this group's", zap.Stringer("secret", s.ref))
	}
	return err
}

func (g *Group) removeLease(ctx context.Context) error {
	var lease coordinationv1.Lease
	if err := g.client.Get(ctx, g.lease.ref, &lease); apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return errors.New(kube.Access{Ref: g.lease.ref, Verbs: []string{"get"}}.Explain(err, exposure.APIUnreachable).String())
	}
	heldByOthers := slices.ContainsFunc(lease.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager != g.client.Manager() && entry.FieldsV1 != nil && strings.Contains(entry.FieldsV1.String(), "f:holderIdentity")
	})
	if heldByOthers || !g.client.HasWritten(&lease) || g.client.IsAnotherInstances(&lease) || kube.IsAnotherTools(&lease) {
		g.lease.log.Warn("the Lease stays, since it is not this group's", zap.Stringer("lease", g.lease.ref))
		return nil
	}
	return g.client.Remove(ctx, g.lease.ref)
}
