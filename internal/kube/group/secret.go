package group

import (
	"bytes"
	"context"
	"maps"
	"strconv"
	"sync"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
)

// annotationEmpty is "true" on a Secret whose last key a replica has removed. Any
// other that is empty has lost its data, which every replica would put back.
const annotationEmpty = "tsappliance.io/empty"

// sharedSecret is a Secret that every replica reads and writes. A write shows at once in
// the writer's own reads, and is saved in the background.
type sharedSecret struct {
	*secrets.Saver
	client *kube.Client
	// founding holds the keys that the first replica sets and no later one changes.
	founding map[string][]byte

	postMu sync.Mutex
	// posted holds what the watch has not shown yet. Nil removes a key.
	posted map[string][]byte
	kept   map[string][]byte // the data as it last was, in case the Secret is deleted
}

func newSharedSecret(client *kube.Client, name string, log *zap.Logger) *sharedSecret {
	saver := secrets.NewSaver(client, name, exposure.GroupNotSynced, log)
	return &sharedSecret{Saver: saver, client: client, posted: map[string][]byte{}}
}

func hasLostData(secret *corev1.Secret) bool {
	return len(secret.Data) == 0 && secret.Annotations[annotationEmpty] != "true"
}

// withChanges returns a copy of data. A nil change removes its key.
func withChanges(data, changes map[string][]byte) map[string][]byte {
	changed := make(map[string][]byte, len(data))
	maps.Copy(changed, data)
	for key, value := range changes {
		if value == nil {
			delete(changed, key)
		} else {
			changed[key] = value
		}
	}
	return changed
}

// read returns data that the caller must not change.
func (s *sharedSecret) read() (data map[string][]byte, synced bool) {
	s.postMu.Lock()
	defer s.postMu.Unlock()
	secret, synced := s.Seen()
	if !hasLostData(secret) {
		s.kept = secret.Data
	}
	if len(s.posted) == 0 {
		return s.kept, synced
	}
	return withChanges(s.kept, s.posted), synced
}

// post sets keys in one write.
func (s *sharedSecret) post(changes map[string][]byte) {
	s.postMu.Lock()
	defer s.postMu.Unlock()
	maps.Copy(s.posted, changes)
	s.Wake()
}

// unsaved returns what the Secret lacks.
func (s *sharedSecret) unsaved(secret *corev1.Secret) map[string][]byte {
	s.postMu.Lock()
	defer s.postMu.Unlock()
	changes := map[string][]byte{}
	// In order of precedence, from the lowest.
	for _, layer := range []struct {
		values map[string][]byte
		lacks  func(key string, value []byte) bool
	}{
		{s.founding, func(key string, _ []byte) bool { return len(secret.Data[key]) == 0 }},
		{s.kept, func(string, []byte) bool { return hasLostData(secret) }},
		{s.posted, func(key string, value []byte) bool { return !bytes.Equal(secret.Data[key], value) }},
	} {
		for key, value := range layer.values {
			if layer.lacks(key, value) {
				changes[key] = value
			}
		}
	}
	return changes
}

// outdated reports whether the Secret needs a write.
func (s *sharedSecret) outdated(secret *corev1.Secret) bool {
	return len(s.unsaved(secret)) > 0 || secret.Name != "" && len(s.client.MissingLabels(secret)) > 0
}

func (s *sharedSecret) save(ctx context.Context) error {
	seen, synced := s.Seen()
	if !synced {
		return nil
	}
	s.postMu.Lock()
	maps.DeleteFunc(s.posted, func(key string, value []byte) bool { return bytes.Equal(seen.Data[key], value) })
	s.postMu.Unlock()
	if !s.outdated(seen) {
		return nil
	}
	secret, err := s.GetOrCreate(ctx)
	if err != nil {
		return err
	}
	if !s.outdated(secret) {
		return nil // the watch is behind
	}
	changes, annotations := s.unsaved(secret), map[string]string{}
	empty := len(withChanges(secret.Data, changes)) == 0
	if len(changes) > 0 && (empty || secret.Annotations[annotationEmpty] != "") {
		annotations[annotationEmpty] = strconv.FormatBool(empty)
	}
	return s.Patch(ctx, secret, changes, annotations)
}
