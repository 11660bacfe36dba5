package kubewatch

import (
	"bytes"
	"context"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// board is a Secret that every replica reads and writes. A write shows at once in
// the writer's own reads, and is saved in the background.
type board struct {
	*feed
	wake chan struct{}
	// founding holds the keys that the first replica sets and no later one changes.
	founding map[string][]byte

	postMu sync.Mutex
	// posted holds what the watch has not shown yet. Nil removes a key.
	posted  map[string][]byte
	kept    map[string][]byte // the data as it last was, in case the Secret is deleted
	failure exposure.Problem
}

func (b *board) seen() (data map[string][]byte, state feedState) {
	if state = b.state(); len(state.objects) > 0 {
		data = state.objects[0].(*corev1.Secret).Data
	}
	return data, state
}

// read returns data that the caller must not change.
func (b *board) read() (data map[string][]byte, synced bool) {
	data, state := b.seen()
	b.postMu.Lock()
	defer b.postMu.Unlock()
	if len(data) == 0 {
		data = b.kept
	}
	if b.kept = data; len(b.posted) > 0 {
		data = maps.Clone(b.posted)
		for key, value := range b.kept {
			if _, replaced := data[key]; !replaced {
				data[key] = value
			}
		}
	}
	return data, state.synced
}

// post sets keys in one write.
func (b *board) post(changes map[string][]byte) {
	b.postMu.Lock()
	defer b.postMu.Unlock()
	maps.Copy(b.posted, changes)
	retry.Wake(b.wake)
}

func (b *board) problems() (problems []exposure.Problem) {
	state := b.state()
	b.postMu.Lock()
	defer b.postMu.Unlock()
	return []exposure.Problem{state.problem, b.failure}
}

func (b *board) explain(err error) exposure.Problem {
	return access{Ref: b.ref, verbs: keptVerbs}.explain(err, exposure.GroupNotSynced)
}

// unsaved returns what data lacks.
func (b *board) unsaved(data map[string][]byte) map[string][]byte {
	b.postMu.Lock()
	defer b.postMu.Unlock()
	changes := map[string][]byte{}
	if len(data) == 0 {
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
	b.changed = func() {
		retry.Wake(b.wake)
		changed()
	}
	watching.Go(func() { b.feed.run(ctx) })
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
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), finalSaveTimeout)
	defer cancel()
	if err := b.save(last); err != nil {
		b.log.Warn("what this replica had to share was not saved", zap.Error(err))
	}
}

func (b *board) save(ctx context.Context) error {
	data, state := b.seen()
	b.postMu.Lock()
	maps.DeleteFunc(b.posted, func(key string, value []byte) bool { return state.synced && bytes.Equal(data[key], value) })
	b.postMu.Unlock()
	if !state.synced || len(b.unsaved(data)) == 0 {
		return nil
	}
	var secret corev1.Secret
	if err := b.client.getOrCreate(ctx, b.ref, &secret); err != nil {
		return err
	}
	changes := b.unsaved(secret.Data)
	if len(changes) == 0 {
		return nil // the watch is behind
	}
	return b.client.merge(ctx, b.ref, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{ResourceVersion: secret.ResourceVersion}, Data: changes})
}
