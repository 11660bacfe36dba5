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
	"github.com/tsappliance/tsappliance/internal/manifest"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// annotationEmpty is "true" on a Secret whose last key a replica has removed. Any
// other that is empty has lost its data, which every replica would put back.
const annotationEmpty = "tsappliance.io/empty"

// board is a Secret that every replica reads and writes. A write shows at once in
// the writer's own reads, and is saved in the background.
type board struct {
	client *kube.Client
	ref    manifest.Ref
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

func newBoard(client *kube.Client, name string, log *zap.Logger) *board {
	b := &board{
		client: client, ref: client.Ref(manifest.KindSecret, name), log: log,
		changed: func() {}, wake: make(chan struct{}, 1), posted: map[string][]byte{},
	}
	b.feed = kube.NewFeed(client, b.ref, log, func() {
		retry.Wake(b.wake)
		b.changed()
	})
	return b
}

// seen returns the Secret as the watch shows it. One that does not exist has no name.
func (b *board) seen() (secret *corev1.Secret, synced bool) {
	state := b.feed.State()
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
func (b *board) read() (data map[string][]byte, synced bool) {
	b.postMu.Lock()
	defer b.postMu.Unlock()
	secret, synced := b.seen()
	if !hasLostData(secret) {
		b.kept = secret.Data
	}
	if len(b.posted) == 0 {
		return b.kept, synced
	}
	return withChanges(b.kept, b.posted), synced
}

// post sets keys in one write.
func (b *board) post(changes map[string][]byte) {
	b.postMu.Lock()
	defer b.postMu.Unlock()
	maps.Copy(b.posted, changes)
	retry.Wake(b.wake)
}

func (b *board) problems() (problems []exposure.Problem) {
	state := b.feed.State()
	b.postMu.Lock()
	defer b.postMu.Unlock()
	return []exposure.Problem{state.Problem, b.failure}
}

func (b *board) explain(err error) exposure.Problem {
	return kube.Access{Ref: b.ref, Verbs: kube.KeptVerbs}.Explain(err, exposure.GroupNotSynced)
}

// unsaved returns what the Secret lacks.
func (b *board) unsaved(secret *corev1.Secret) map[string][]byte {
	b.postMu.Lock()
	defer b.postMu.Unlock()
	data, changes := secret.Data, map[string][]byte{}
	if hasLostData(secret) {
		maps.Copy(changes, b.kept)
	}
	for key, value := range b.founding {
		if len(data[key]) == 0 && len(changes[key]) == 0 {
			changes[key] = value
		}
	}
	for key, value := range b.posted {
		if !bytes.Equal(data[key], value) {
			changes[key] = value
		}
	}
	return changes
}

func (b *board) run(ctx context.Context, changed func()) {
	var watching sync.WaitGroup
	defer watching.Wait()
	b.changed = changed
	watching.Go(func() { b.feed.Run(ctx) })
	backoff := retry.Backoff{Min: 100 * time.Millisecond, Max: 5 * time.Second}
	for wait := time.Hour; retry.Sleep(ctx, wait, b.wake); {
		var failure exposure.Problem
		if err := b.save(ctx); err == nil {
			wait = time.Hour
			backoff.Reset()
		} else if wait = backoff.Next(); !apierrors.IsConflict(err) {
			b.log.Debug("write a shared Secret", zap.Error(err))
			failure = b.explain(err)
		}
		b.postMu.Lock()
		news := b.failure != failure
		b.failure = failure
		b.postMu.Unlock()
		if news {
			changed()
		}
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), kube.FinalSaveTimeout)
	defer cancel()
	if err := b.save(last); err != nil {
		b.log.Warn("what this replica had to share was not saved", zap.Error(err))
	}
}

// outdated reports whether the Secret needs a write.
func (b *board) outdated(secret *corev1.Secret) bool {
	return len(b.unsaved(secret)) > 0 || secret.Name != "" && len(b.client.MissingLabels(secret)) > 0
}

func (b *board) save(ctx context.Context) error {
	seen, synced := b.seen()
	if !synced {
		return nil
	}
	b.postMu.Lock()
	maps.DeleteFunc(b.posted, func(key string, value []byte) bool { return bytes.Equal(seen.Data[key], value) })
	b.postMu.Unlock()
	if !b.outdated(seen) {
		return nil
	}
	secret := new(corev1.Secret)
	if err := b.client.GetOrCreate(ctx, b.ref, secret); err != nil {
		return err
	}
	if !b.outdated(secret) {
		return nil // the watch is behind
	}
	changes, meta := b.unsaved(secret), b.client.MetadataFor(secret)
	empty := len(withChanges(secret.Data, changes)) == 0
	if len(changes) > 0 && (empty || secret.Annotations[annotationEmpty] != "") {
		meta.Annotations[annotationEmpty] = strconv.FormatBool(empty)
	}
	return b.client.Merge(ctx, b.ref, &corev1.Secret{ObjectMeta: meta, Data: changes})
}
