package secrets

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// watchTrust is how long a silent watch is taken to mean that nothing has changed.
const watchTrust = time.Hour

// Saver watches one Secret and saves it in the background, so that its owner never waits for the
// API server. The owner keeps the data, and decides what the Secret lacks.
type Saver struct {
	Ref kube.Ref
	// Feed is synced only once Run has begun.
	Feed *kube.Feed

	client *kube.Client
	log    *zap.Logger
	// need and reason explain a write that fails.
	need   kube.Access
	reason exposure.Reason
	// pollEvery, if set, takes the place of the watch.
	pollEvery time.Duration
	wake      chan struct{}
	changed   func() // set by Run, before the watch starts

	mu      sync.Mutex
	failure exposure.Problem
}

// NewSaver contacts nothing. reason is that of the Problem for a write that the API server turns down.
func NewSaver(client *kube.Client, name string, reason exposure.Reason, log *zap.Logger) *Saver {
	ref := client.Ref(kube.KindSecret, name)
	s := &Saver{
		Ref: ref, client: client, log: log, need: kube.Access{Ref: ref, Verbs: kube.KeptVerbs}, reason: reason,
		wake: make(chan struct{}, 1), changed: func() {},
	}
	s.Feed = kube.NewFeed(client, ref, kube.New[corev1.Secret], log, func() {
		s.Wake()
		s.changed()
	})
	return s
}

// Wake has Run call its save soon. It does not block.
func (s *Saver) Wake() { retry.Wake(s.wake) }

// Run calls save after each change of the Secret and each Wake, until ctx ends. It calls changed when
// the Secret or the Problems have. It fails only if save finds that this pod has been displaced.
func (s *Saver) Run(ctx context.Context, changed func(), save func(context.Context) error) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s.changed = changed
	if s.pollEvery == 0 {
		watching.Go(func() { s.Feed.Run(ctx) })
	}
	for retry.Sleep(ctx, cmp.Or(s.pollEvery, watchTrust), s.wake) {
		if err := s.persist(ctx, changed, save); errors.Is(err, errDisplaced) {
			return err
		}
		retry.Sleep(ctx, kube.BatchTime, nil)
	}
	return nil
}

// persist repeats step until it works, the pod is displaced, or ctx ends.
func (s *Saver) persist(ctx context.Context, changed func(), step func(context.Context) error) error {
	for backoff := (retry.Backoff{Min: 100 * time.Millisecond, Max: 5 * time.Second}); ; {
		err := step(ctx)
		if err == nil || errors.Is(err, errDisplaced) {
			s.setFailure(exposure.Problem{}, changed)
			return err
		}
		s.log.Debug("write a Secret", zap.Stringer("secret", s.Ref), zap.Error(err))
		if !apierrors.IsConflict(err) && ctx.Err() == nil {
			s.setFailure(s.need.Explain(err, s.reason), changed)
		}
		// News, such as the write that this one conflicted with, cuts the wait short.
		retry.Sleep(ctx, kube.BatchTime, nil)
		if !retry.Sleep(ctx, backoff.Next(), s.wake) {
			return ctx.Err()
		}
	}
}

func (s *Saver) setFailure(failure exposure.Problem, changed func()) {
	s.mu.Lock()
	isNews := s.failure != failure
	s.failure = failure
	s.mu.Unlock()
	if isNews {
		changed()
	}
}

// Problems returns why the Secret cannot be written, and why it cannot be watched. Either may be empty.
func (s *Saver) Problems() (write, watch exposure.Problem) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure, s.Feed.State().Problem
}

// SaveLast gives save one short try after ctx has ended, and logs warning if that fails.
func (s *Saver) SaveLast(ctx context.Context, save func(context.Context) error, warning string) {
	const limit = 3 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	if err := save(ctx); err != nil {
		s.log.Warn(warning, zap.Error(err))
	}
}

// Seen returns the Secret as the watch shows it. One that does not exist has no name.
func (s *Saver) Seen() (secret *corev1.Secret, synced bool) {
	state := s.Feed.State()
	if len(state.Objects) == 0 {
		return new(corev1.Secret), state.Synced
	}
	return state.Objects[0].(*corev1.Secret), state.Synced
}

// Fetch asks the API server for the Secret. One that does not exist has no name.
func (s *Saver) Fetch(ctx context.Context) (*corev1.Secret, error) {
	secret := new(corev1.Secret)
	if err := s.client.Get(ctx, s.Ref, secret); err != nil && !apierrors.IsNotFound(err) {
		return nil, s.need.AsError(err, s.reason)
	}
	return secret, nil
}

// GetOrCreate asks the API server for the Secret, and makes an empty one if there is none.
func (s *Saver) GetOrCreate(ctx context.Context) (*corev1.Secret, error) {
	secret := new(corev1.Secret)
	return secret, s.client.GetOrCreate(ctx, s.Ref, secret)
}

// Patch sets keys in one atomic write. Nil removes a key. It fails with a conflict unless
// the Secret is still as it was read.
func (s *Saver) Patch(ctx context.Context, read *corev1.Secret, data map[string][]byte, annotations map[string]string) error {
	meta := s.client.MetadataFor(read)
	maps.Copy(meta.Annotations, annotations)
	return s.client.Merge(ctx, s.Ref, &corev1.Secret{ObjectMeta: meta, Data: data})
}
