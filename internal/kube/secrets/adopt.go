package secrets

import (
	"bytes"
	"context"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// Holding is how a Secret stands to another one's identity.
type Holding uint8

// The holdings.
const (
	// HoldsNone is also for a copy that no pod has used, which may be made again.
	HoldsNone Holding = iota
	HoldsSame
	HoldsAnother
)

// Ref names the Secret.
func (s *State) Ref() kube.Ref { return s.saver.Ref }

// HasIdentity reports whether the node of a state Secret has logged in.
func HasIdentity(secret *corev1.Secret) bool {
	profile := secret.Data[string(ipn.CurrentProfileStateKey)]
	return len(secret.Data[string(ipn.MachineKeyStateKey)]) > 0 && len(secret.Data[string(profile)]) > 0
}

// Holds says how the Secret stands to the identity in source.
func (s *State) Holds(ctx context.Context, source *corev1.Secret) (Holding, error) {
	var own corev1.Secret
	if err := s.client.Get(ctx, s.Ref(), &own); err != nil && !apierrors.IsNotFound(err) {
		return HoldsNone, fmt.Errorf("read %s: %w", s.Ref(), err)
	}
	return holding(&own, source), nil
}

func holding(own, source *corev1.Secret) Holding {
	const machineKey = string(ipn.MachineKeyStateKey)
	switch {
	case !HasIdentity(own) && len(own.Data[keyPodUID]) == 0:
		return HoldsNone
	case !bytes.Equal(own.Data[machineKey], source.Data[machineKey]):
		return HoldsAnother
	case len(own.Data[keyPodUID]) == 0:
		return HoldsNone
	}
	return HoldsSame
}

// CopyFrom gives the Secret the identity and the certificates in source. It overwrites none that is in use.
func (s *State) CopyFrom(ctx context.Context, source *corev1.Secret) error {
	own, err := s.saver.GetOrCreate(ctx)
	if err != nil {
		return fmt.Errorf("create %s: %w", s.Ref(), err)
	}
	switch holding(own, source) {
	case HoldsSame:
		return nil
	case HoldsAnother:
		return fmt.Errorf("%s holds another node", s.Ref())
	}
	data := maps.Clone(source.Data)
	maps.DeleteFunc(data, func(key string, _ []byte) bool { return !nodeKey.MatchString(key) })
	if err := s.saver.Patch(ctx, own, data, nil); err != nil {
		return fmt.Errorf("write %s: %w", s.Ref(), err)
	}
	return nil
}
