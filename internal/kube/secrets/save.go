package secrets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// annotationDisplaced lists the pods that held the Secret before. Without it, the
	// container of a displaced pod would restart and take the Secret back.
	annotationDisplaced = "tsappliance.io/displaced-pods"
	maxDisplaced        = 8
)

var errDisplaced = errors.New("another pod has taken over this node")

// Run takes the Secret and keeps it up to date until ctx ends. It fails if
// another pod takes it: two that share a node key would take turns at being reachable.
func (s *State) Run(ctx context.Context, changed func()) error {
	err := s.persist(ctx, changed, s.claim)
	if err == nil {
		err = s.keep(ctx, changed)
	}
	if errors.Is(err, errDisplaced) {
		return fmt.Errorf("%s: %w; give each pod its own --state-secret, and delete this pod", s.ref, err)
	}
	return nil
}

func (s *State) keep(ctx context.Context, changed func()) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	watchCtx, stop := context.WithCancel(ctx)
	defer stop()
	f := kube.NewFeed(s.client, s.ref, kube.New[corev1.Secret], s.log, func() { retry.Wake(s.wake) })
	interval := s.lookInterval
	if !s.Unwatched {
		interval = time.Hour
		watching.Go(func() { f.Run(watchCtx) })
	}

	for looked := time.Now(); retry.Sleep(ctx, interval, s.wake); {
		seen := f.State()
		inDoubt := seen.Synced && (len(seen.Objects) == 0 || !s.matches(seen.Objects[0].(*corev1.Secret)))
		if inDoubt || s.dirty() || time.Since(looked) >= interval {
			looked = time.Now()
			if err := s.persist(ctx, changed, s.save); errors.Is(err, errDisplaced) {
				return err
			}
		}
		s.setProblem(seen.Problem, changed)
		retry.Sleep(ctx, kube.BatchTime, nil)
	}
	if !s.dirty() {
		return nil
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), kube.FinalSaveTimeout)
	defer cancel()
	if err := s.save(last); err != nil {
		s.log.Warn("the latest state was not saved", zap.Error(err))
	}
	return nil
}

// persist repeats step until it works, the pod is displaced, or ctx ends.
func (s *State) persist(ctx context.Context, changed func(), step func(context.Context) error) error {
	for backoff := (retry.Backoff{Min: 100 * time.Millisecond, Max: 5 * time.Second}); ; {
		err := step(ctx)
		if err == nil || errors.Is(err, errDisplaced) {
			s.setProblem(exposure.Problem{}, changed)
			return err
		}
		s.log.Debug("write the state Secret", zap.Error(err))
		if !apierrors.IsConflict(err) && ctx.Err() == nil {
			s.setProblem(s.explain(err), changed)
		}
		if !backoff.Wait(ctx) {
			return ctx.Err()
		}
	}
}

func (s *State) explain(err error) exposure.Problem {
	need := kube.Access{Ref: s.ref, Verbs: kube.KeptVerbs}
	if s.isBeside { // no Role can name a Secret for each object that is to come
		need.Name, need.Verbs = "", []string{"get", "create", "patch", "delete"}
	}
	return need.Explain(err, exposure.StateNotSaved)
}

func (s *State) setProblem(p exposure.Problem, changed func()) {
	s.mu.Lock()
	s.problem = p
	s.mu.Unlock()
	changed()
}

func (s *State) dirty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.unsaved) > 0
}

// matches reports whether the Secret has all that is in memory, our UID included.
func (s *State) matches(secret *corev1.Secret) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.changesLocked(secret)) == 0
}

// changesLocked leaves alone the keys that others have added. Nil removes a key.
func (s *State) changesLocked(secret *corev1.Secret) map[string][]byte {
	changes := map[string][]byte{}
	for _, key := range slices.Concat(slices.Collect(maps.Keys(s.data)), slices.Collect(maps.Keys(s.unsaved))) {
		if !bytes.Equal(secret.Data[key], s.data[key]) {
			changes[key] = s.data[key]
		}
	}
	return changes
}

func (s *State) getOrCreate(ctx context.Context) (*corev1.Secret, error) {
	secret := new(corev1.Secret)
	return secret, s.client.GetOrCreate(ctx, s.ref, secret)
}

// patch fails with a conflict unless the Secret is still as it was read.
func (s *State) patch(ctx context.Context, read *corev1.Secret, data map[string][]byte, annotations map[string]string) error {
	meta := s.client.MetadataFor(read)
	maps.Copy(meta.Annotations, annotations)
	return s.client.Merge(ctx, s.ref, &corev1.Secret{ObjectMeta: meta, Data: data})
}

func (s *State) claim(ctx context.Context) error {
	secret, err := s.getOrCreate(ctx)
	if err != nil {
		return err
	}
	displaced := strings.Fields(secret.Annotations[annotationDisplaced])
	var annotations map[string]string
	if holder := string(secret.Data[keyPodUID]); holder != "" && holder != s.holder {
		if slices.Contains(displaced, s.holder) {
			return errDisplaced
		}
		displaced = append(displaced[max(0, len(displaced)-maxDisplaced+1):], holder)
		annotations = map[string]string{annotationDisplaced: strings.Join(displaced, " ")}
	}
	ours := map[string][]byte{
		keyPodUID: []byte(s.holder), keyCapVer: []byte(strconv.Itoa(int(tailcfg.CurrentCapabilityVersion))), keyHTTPSEndpoint: nil,
	}
	if err := s.patch(ctx, secret, ours, annotations); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data, s.authKey = map[string][]byte{}, secret.Data[keyAuthKey]
	for key, value := range secret.Data {
		if nodeKey.MatchString(key) {
			s.data[key] = value
		}
	}
	maps.Copy(s.data, ours)
	delete(s.data, keyHTTPSEndpoint)
	close(s.opened)
	return nil
}

// save also restores a Secret that someone has deleted or emptied.
func (s *State) save(ctx context.Context) error {
	secret, err := s.getOrCreate(ctx)
	if err != nil {
		return err
	}
	if holder := string(secret.Data[keyPodUID]); holder != "" && holder != s.holder {
		return errDisplaced
	}
	s.mu.Lock()
	changes, saving := s.changesLocked(secret), maps.Clone(s.data)
	unsaved := slices.Collect(maps.Keys(s.unsaved))
	s.mu.Unlock()
	if len(changes) > 0 {
		if err := s.patch(ctx, secret, changes, nil); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range unsaved {
		if bytes.Equal(s.data[key], saving[key]) {
			delete(s.unsaved, key)
		}
	}
	return nil
}
