package secrets

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"tailscale.com/ipn"
)

// keyNodeList is where a process with many nodes lists them.
const keyNodeList = "tsappliance-nodes"

var (
	// stateKey matches the keys that only a node writes, but for its certificates.
	stateKey = regexp.MustCompile(`^(_(machinekey|profiles|current-profile|daemon|taildrop-received|routeInfo|current_.*|serve_.*|debug_.*)|profile-[0-9a-f]+.*|` +
		`device_(id|fqdn|ips)|tsappliance-.*|stock-serve-config|acme-account\.key\.pem)$`)
	claimKeys = []string{keyPodUID, keyCapVer, keyHTTPSEndpoint}
)

// readOurs returns nil unless the Secret exists, and either holds a node or has been claimed by a pod of ours.
func (s *State) readOurs(ctx context.Context) (*corev1.Secret, error) {
	secret, err := s.saver.Fetch(ctx)
	if err != nil {
		return nil, err
	}
	holdsNode := len(secret.Data[string(ipn.MachineKeyStateKey)]) > 0
	if holdsNode || s.client.HasWritten(secret) && (len(secret.Data) == 0 || len(secret.Data[keyPodUID]) > 0) || len(secret.Data[keyNodeList]) > 0 {
		return secret, nil
	}
	if secret.Name != "" {
		s.log.Warn("the Secret holds no node, so it is left alone", zap.Stringer("secret", s.Ref()))
	}
	return nil, nil //nolint:nilnil // there is none
}

// Claim takes the Secret from whichever pod holds it, and reports whether it exists and is a node's.
// Unlike Run, it creates nothing, writes to no other Secret, and tries only once.
func (s *State) Claim(ctx context.Context) (ours bool, err error) {
	secret, err := s.readOurs(ctx)
	if secret == nil {
		return false, err
	}
	if err := s.claim(ctx); err != nil {
		return false, s.saver.need.AsError(err, s.saver.reason)
	}
	return true, nil
}

// Delete removes the node's keys, and the Secret with them unless it holds others.
func (s *State) Delete(ctx context.Context) error {
	secret, err := s.readOurs(ctx)
	if secret == nil {
		return err
	}
	_, domain, _ := strings.Cut(string(secret.Data[keyDeviceFQDN]), ".") // it ends in a dot
	deleted, err := s.client.RemoveKeys(ctx, secret, func(key string) bool {
		_, rest, _ := strings.Cut(key, ".")
		isCertificate := domain != "" && (rest == domain+"crt" || rest == domain+"key")
		return isCertificate || stateKey.MatchString(key) || slices.Contains(claimKeys, key)
	})
	if err == nil && !deleted {
		s.log.Info("the Secret is not ours alone, so only the node's keys are removed", zap.Stringer("secret", s.Ref()))
	}
	return err
}
