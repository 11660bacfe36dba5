package secrets

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// outsiderStopTime is how long a pod may take to see that it is displaced, and to stop its nodes.
const outsiderStopTime = 2 * time.Second

// Shared is a process's own state, where several pods share apps. All of them read it, and the one that holds it writes.
type Shared struct {
	base *State
	// held is nil unless this pod has claimed the Secret.
	held atomic.Pointer[State]
	// seen is the Secret as it last was with data in it. listed is closed once there is one.
	seen   atomic.Pointer[corev1.Secret]
	listed chan struct{}
	feed   *kube.Feed
	news   chan struct{}
}

// Share returns a Shared that takes the place of s.
func (s *State) Share() *Shared {
	shared := &Shared{base: s, listed: make(chan struct{}), news: make(chan struct{}, 1)}
	shared.feed = kube.NewFeed(s.client, s.Ref(), kube.New[corev1.Secret], s.log, func() { retry.Wake(shared.news) })
	return shared
}

// Run follows the Secret until ctx ends. It fails if a pod that does not share with this one takes it, since that one starts every node.
func (s *Shared) Run(ctx context.Context, changed func()) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	watching.Go(func() { s.feed.Run(ctx) })
	for wasShared := false; retry.Sleep(ctx, time.Hour, s.news); changed() {
		state, secret := s.feed.State(), new(corev1.Secret)
		for _, object := range state.Objects {
			secret = object.(*corev1.Secret)
		}
		isShared := s.base.sharesWith(secret)
		if !isShared && len(secret.Data[keyPodUID]) > 0 && (wasShared || s.base.isDisplacedIn(secret)) {
			s.stayDisplaced(ctx)
			return fmt.Errorf("%s: a pod with another --lease, or none, has taken over the nodes; delete this pod", s.base.Ref())
		}
		wasShared = wasShared || isShared
		if state.Synced && s.seen.Load() == nil {
			s.seen.Store(secret)
			close(s.listed)
		} else if len(secret.Data) > 0 {
			s.seen.Store(secret)
		}
	}
	return nil
}

// stayDisplaced keeps this pod's next container from taking the nodes back. It is brief, since the nodes still run.
func (s *Shared) stayDisplaced(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, outsiderStopTime/4)
	defer cancel()
	for ctx.Err() == nil {
		secret, err := s.base.saver.Fetch(ctx)
		if err != nil || s.base.isDisplacedIn(secret) {
			return
		}
		if !apierrors.IsConflict(s.base.saver.Patch(ctx, secret, nil, withDisplaced(secret, s.base.holder))) {
			return
		}
	}
}

// Hold takes the Secret, and saves it until ctx ends.
func (s *Shared) Hold(ctx context.Context, term placement.Term, changed func()) error {
	state := NewState(s.base.client, s.base.Ref().Name, s.base.log)
	state.holder, state.Lease, state.Term = s.base.holder, s.base.Lease, term
	var opening sync.WaitGroup
	open, stop := context.WithCancel(ctx)
	opening.Go(func() {
		if _, err := state.Open(open); err == nil && (!state.displacedOutsider || retry.Sleep(open, outsiderStopTime, nil)) {
			s.held.Store(state)
			changed()
		}
	})
	err := state.Run(ctx, changed)
	stop()
	opening.Wait()
	s.held.Store(nil)
	changed()
	return err
}

// IsHeld reports whether this pod's writes are saved.
func (s *Shared) IsHeld() bool { return s.held.Load() != nil }

// Record is that of a State, while this pod holds the Secret.
func (s *Shared) Record(report exposure.Report) []exposure.Problem {
	if held := s.held.Load(); held != nil {
		return held.Record(report)
	}
	if problem := s.feed.State().Problem; problem.Reason != "" && !report.Has(problem.Reason) {
		return []exposure.Problem{problem}
	}
	return nil
}

// Open waits until the Secret has been read. The store drops what is written while this pod does not hold it.
func (s *Shared) Open(ctx context.Context) (ipn.StateStore, error) {
	select {
	case <-s.listed:
		return sharedStore{s}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Format prints only the Secret's name, whatever the verb.
func (s *Shared) Format(f fmt.State, verb rune) { s.base.Format(f, verb) }

type sharedStore struct{ *Shared }

func (s sharedStore) ReadState(key ipn.StateKey) ([]byte, error) {
	if held := s.held.Load(); held != nil {
		return store{held}.ReadState(key)
	}
	if value, ok := s.seen.Load().Data[kube.SecretKey(string(key))]; ok {
		return bytes.Clone(value), nil
	}
	return nil, ipn.ErrStateNotExist
}

func (s sharedStore) WriteState(key ipn.StateKey, value []byte) error {
	if held := s.held.Load(); held != nil {
		return store{held}.WriteState(key, value)
	}
	return nil
}

func (s sharedStore) WriteTLSCertAndKey(domain string, cert, key []byte) error {
	if held := s.held.Load(); held != nil {
		return store{held}.WriteTLSCertAndKey(domain, cert, key)
	}
	return nil
}
