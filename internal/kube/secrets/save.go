package secrets

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/placement"
)

const (
	// annotationDisplaced lists the pods that held the Secret before. Without it, the
	// container of a displaced pod would restart and take the Secret back.
	annotationDisplaced = "tsappliance.io/displaced-pods"
	maxDisplaced        = 128
)

var errDisplaced = errors.New("another pod has taken over this node")

// keyTerm holds a termClaim.
const keyTerm = "tsappliance-term"

// termClaim is the taking of a Secret by one of several pods. Its JSON form is a stored format.
type termClaim struct {
	placement.Term
	Holder string `json:"podUID"`
	Lease  string `json:"lease"`
}

// claimIn returns none if the Secret was last taken by a pod that has no Term.
func claimIn(secret *corev1.Secret) (c termClaim) {
	if json.Unmarshal(secret.Data[keyTerm], &c) != nil || c.Holder != string(secret.Data[keyPodUID]) {
		return termClaim{}
	}
	return c
}

// sharesWith reports whether the pod that holds a Secret takes turns with this one.
func (s *State) sharesWith(secret *corev1.Secret) bool {
	last := claimIn(secret)
	return last.Holder != "" && last.Lease == s.Lease
}

func (s *State) isDisplacedIn(secret *corev1.Secret) bool {
	return slices.Contains(strings.Fields(secret.Annotations[annotationDisplaced]), s.holder)
}

// withDisplaced returns the annotations that add a pod to the displaced ones.
func withDisplaced(secret *corev1.Secret, pod string) map[string]string {
	displaced := strings.Fields(secret.Annotations[annotationDisplaced])
	displaced = append(displaced[max(0, len(displaced)-maxDisplaced+1):], pod)
	return map[string]string{annotationDisplaced: strings.Join(displaced, " ")}
}

// Run takes the Secret and keeps it up to date until ctx ends. It fails if
// another pod takes it: two that share a node key would take turns at being reachable.
func (s *State) Run(ctx context.Context, changed func()) error {
	if s.Unwatched {
		s.saver.pollEvery = cmp.Or(s.saver.pollEvery, 10*time.Second)
	}
	err := s.saver.persist(ctx, changed, s.claim)
	if err == nil {
		changed()
		err = s.saver.Run(ctx, changed, func(ctx context.Context) error {
			defer changed()
			return s.save(ctx)
		})
	}
	if errors.Is(err, errDisplaced) && s.Term != (placement.Term{}) {
		return fmt.Errorf("%s: %w", s.Ref(), err)
	} else if errors.Is(err, errDisplaced) {
		return fmt.Errorf("%s: %w; give each pod its own --state-secret, and delete this pod", s.Ref(), err)
	}
	if s.dirty() {
		s.saver.SaveLast(ctx, s.save, "the latest state was not saved")
	}
	return nil
}

func (s *State) dirty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.unsaved) > 0
}

// isSaved reports whether the watch shows all that is in memory, our UID included.
func (s *State) isSaved() bool {
	seen, synced := s.saver.Seen()
	s.mu.Lock()
	defer s.mu.Unlock()
	return synced && len(s.unsaved) == 0 && len(s.changesLocked(seen)) == 0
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

func (s *State) claim(ctx context.Context) error {
	secret, err := s.saver.GetOrCreate(ctx)
	if err != nil {
		return err
	}
	holder, last := string(secret.Data[keyPodUID]), claimIn(secret)
	takesTurns, isAnothers := s.Term != placement.Term{}, holder != "" && holder != s.holder
	if takesTurns && s.Term.IsBefore(last.Term) {
		return fmt.Errorf("%w: %w", errDisplaced, placement.OvertakenError{By: last.Term})
	}
	var annotations map[string]string
	s.displacedOutsider = isAnothers && (!takesTurns || !s.sharesWith(secret))
	if s.displacedOutsider && s.isDisplacedIn(secret) {
		return errDisplaced
	} else if s.displacedOutsider {
		annotations = withDisplaced(secret, holder)
	}
	ours := map[string][]byte{
		keyPodUID: []byte(s.holder), keyCapVer: []byte(strconv.Itoa(int(tailcfg.CurrentCapabilityVersion))), keyHTTPSEndpoint: nil, keyTerm: nil,
	}
	if takesTurns {
		ours[keyTerm], _ = json.Marshal(termClaim{s.Term, s.holder, s.Lease}) // it always encodes
	}
	if err := s.saver.Patch(ctx, secret, ours, annotations); err != nil {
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
	maps.DeleteFunc(s.data, func(_ string, value []byte) bool { return value == nil })
	s.looked = time.Now()
	close(s.opened)
	return nil
}

// save writes what the Secret lacks. That also restores one which someone has deleted or emptied.
func (s *State) save(ctx context.Context) error {
	if s.isSaved() && time.Since(s.looked) < watchTrust {
		return nil
	}
	secret, err := s.saver.GetOrCreate(ctx)
	if err != nil {
		return err
	}
	s.looked = time.Now()
	if holder := string(secret.Data[keyPodUID]); holder != "" && holder != s.holder {
		return errDisplaced
	}
	s.mu.Lock()
	changes, saving := s.changesLocked(secret), maps.Clone(s.data)
	unsaved := slices.Collect(maps.Keys(s.unsaved))
	s.mu.Unlock()
	if len(changes) > 0 {
		if err := s.saver.Patch(ctx, secret, changes, nil); err != nil {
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
