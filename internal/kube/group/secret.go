package group

import (
	"bytes"
	"context"
	"maps"
	"strconv"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// annotationEmpty is "true" on a Secret whose last key a replica has removed. Any
// other that is empty has lost its data, which every replica would put back.
const annotationEmpty = "tsappliance.io/empty"

// sharedSecret is a Secret that every replica reads and writes. A write shows at once in
// the writer's own reads, and is saved in the background.
type sharedSecret struct {
	client *kube.Client
	ref    kube.Ref
	log    *zap.Logger
	feed   *kube.Feed
	// changed belongs to run.
	changed func()
	wake    chan struct{}
	// founding holds the keys that the first replica sets and no later one changes.
	founding map[string][]byte

	postMu sync.Mutex
	// posted holds what the watch has not shown yet. Nil removes a key.
	posted  map[string][]byte
	kept    map[string][]byte // the data as it last was, in case the Secret is deleted
	failure exposure.Problem
}

func newSharedSecret(client *kube.Client, name string, log *zap.Logger) *sharedSecret {
	s := &sharedSecret{
		client: client, ref: client.Ref(kube.KindSecret, name), log: log,
		changed: func() {}, wake: make(chan struct{}, 1), posted: map[string][]byte{},
	}
	s.feed = kube.NewFeed(client, s.ref, kube.New[corev1.Secret], log, func() {
		retry.Wake(s.wake)
		s.changed()
	})
	return s
}

// seen returns the Secret as the watch shows it. One that does not exist has no name.
func (s *sharedSecret) seen() (secret *corev1.Secret, synced bool) {
	state := s.feed.State()
	if len(state.Objects) == 0 {
		return new(corev1.Secret), state.Synced
	}
	return state.Objects[0].(*corev1.Secret), state.Synced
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
	secret, synced := s.seen()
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
	retry.Wake(s.wake)
}

func (s *sharedSecret) problems() (problems []exposure.Problem) {
	state := s.feed.State()
	s.postMu.Lock()
	defer s.postMu.Unlock()
	return []exposure.Problem{state.Problem, s.failure}
}

func (s *sharedSecret) explain(err error) exposure.Problem {
	return kube.Access{Ref: s.ref, Verbs: kube.KeptVerbs}.Explain(err, exposure.GroupNotSynced)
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

func (s *sharedSecret) run(ctx context.Context, changed func()) {
	var watching sync.WaitGroup
	defer watching.Wait()
	s.changed = changed
	watching.Go(func() { s.feed.Run(ctx) })
	backoff := retry.Backoff{Min: 100 * time.Millisecond, Max: 5 * time.Second}
	for wait := time.Hour; retry.Sleep(ctx, wait, s.wake); {
		var failure exposure.Problem
		err := s.save(ctx)
		if err == nil {
			wait = time.Hour
			backoff.Reset()
		} else {
			wait = backoff.Next()
		}
		if err != nil && !apierrors.IsConflict(err) {
			s.log.Debug("write a shared Secret", zap.Error(err))
			failure = s.explain(err)
		}
		s.postMu.Lock()
		news := s.failure != failure
		s.failure = failure
		s.postMu.Unlock()
		if news {
			changed()
		}
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), kube.FinalSaveTimeout)
	defer cancel()
	if err := s.save(last); err != nil {
		s.log.Warn("what this replica had to share was not saved", zap.Error(err))
	}
}

// outdated reports whether the Secret needs a write.
func (s *sharedSecret) outdated(secret *corev1.Secret) bool {
	return len(s.unsaved(secret)) > 0 || secret.Name != "" && len(s.client.MissingLabels(secret)) > 0
}

func (s *sharedSecret) save(ctx context.Context) error {
	seen, synced := s.seen()
	if !synced {
		return nil
	}
	s.postMu.Lock()
	maps.DeleteFunc(s.posted, func(key string, value []byte) bool { return bytes.Equal(seen.Data[key], value) })
	s.postMu.Unlock()
	if !s.outdated(seen) {
		return nil
	}
	secret := new(corev1.Secret)
	if err := s.client.GetOrCreate(ctx, s.ref, secret); err != nil {
		return err
	}
	if !s.outdated(secret) {
		return nil // the watch is behind
	}
	changes, meta := s.unsaved(secret), s.client.MetadataFor(secret)
	empty := len(withChanges(secret.Data, changes)) == 0
	if len(changes) > 0 && (empty || secret.Annotations[annotationEmpty] != "") {
		meta.Annotations[annotationEmpty] = strconv.FormatBool(empty)
	}
	return s.client.Merge(ctx, s.ref, &corev1.Secret{ObjectMeta: meta, Data: changes})
}
