package node

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// memoryStore stands for a state Secret.
type memoryStore struct {
	mu      sync.Mutex
	values  map[ipn.StateKey][]byte
	removed []ipn.StateKey
}

func newMemoryStore() *memoryStore { return &memoryStore{values: map[ipn.StateKey][]byte{}} }

func (s *memoryStore) ReadState(key ipn.StateKey) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values[key] == nil {
		return nil, ipn.ErrStateNotExist
	}
	return s.values[key], nil
}

func (s *memoryStore) WriteState(key ipn.StateKey, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if value == nil && s.values[key] != nil {
		s.removed = append(s.removed, key)
	}
	s.values[key] = bytes.Clone(value)
	return nil
}

func (s *memoryStore) has(key ipn.StateKey) bool {
	_, err := s.ReadState(key)
	return err == nil
}

func (s *memoryStore) hasRemoved(key ipn.StateKey) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.removed, key)
}

func (s *memoryStore) clone() *memoryStore {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &memoryStore{values: maps.Clone(s.values)}
}

// runStored runs the node "pinned" from a store.
func runStored(t *testing.T, network *tailnet.Tailnet, store ipn.StateStore, hooks Hooks) testNode {
	open := func(context.Context) (ipn.StateStore, error) { return store, nil }
	return runNode(t, Config{ControlURL: network.URL, StateDir: t.TempDir(), OpenStore: open}, hooks, "pinned")
}

func TestOnlyANodeThatIsNotDisplacedHandsOver(t *testing.T) {
	t.Parallel()
	for _, displaced := range []bool{false, true} {
		network, store := startTailnet(t), newMemoryStore()
		server := runStored(t, network, store, Hooks{Displaced: func() bool { return displaced }})
		client := joinNode(t, network, "client")
		awaitCondition(t, "the client gets an answer", func() bool { return server.answers(client) })
		server.stop()
		recent := readRecentPeers(store, time.Now())
		listed := slices.Equal(recent.Peers, []key.NodePublic{network.Node("client").Key})
		if listed == displaced || recent.Stopped.IsZero() != displaced {
			t.Errorf("displaced is %t, and the store has %+v", displaced, recent)
		}
	}
}

func TestANodeWithoutClientsStoresNoList(t *testing.T) {
	t.Parallel()
	network, store := startTailnet(t), newMemoryStore()
	joinNode(t, network, "bystander")
	runStored(t, network, store, Hooks{}).stop()
	if store.has(recentPeersKey) {
		t.Error("there is a list of peers")
	}
}

func TestWhichStoredListsAreUsed(t *testing.T) {
	now, peers := time.Now(), make([]key.NodePublic, maxRecentPeers+1)
	for i := range peers {
		peers[i] = key.NewNode().Public()
	}
	for name, c := range map[string]struct {
		stored recentPeers
		want   []key.NodePublic
	}{
		"of a recent stop":     {recentPeers{Peers: peers[:2], Stopped: now.Add(-time.Minute)}, peers[:2]},
		"of a stop long ago":   {recentPeers{Peers: peers[:2], Stopped: now.Add(-time.Hour)}, nil},
		"of a killed process":  {recentPeers{Peers: peers[:2]}, peers[:2]},
		"one that is too long": {recentPeers{Peers: peers}, peers[:maxRecentPeers]},
	} {
		store := newMemoryStore()
		c.stored.write(store)
		if got := readRecentPeers(store, now).Peers; !slices.Equal(got, c.want) {
			t.Errorf("%s: got %d peers, want %d", name, len(got), len(c.want))
		}
	}
	damaged := &memoryStore{values: map[ipn.StateKey][]byte{recentPeersKey: []byte(`{"peers": ["nodekey:zz"]}`)}}
	if got := readRecentPeers(damaged, now).Peers; got != nil {
		t.Errorf("a damaged list has %v", got)
	}
}

func TestWhenAPeerIsCalled(t *testing.T) {
	var peer callee
	for i, look := range []struct {
		session upstream.Session
		want    bool
	}{
		{upstream.Session{}, true},
		{upstream.Session{Established: true, Received: 1}, false},
		{upstream.Session{Established: true, Received: 1}, false}, // idle
		{upstream.Session{Established: true, Received: 2, Unanswered: true}, false},
		{upstream.Session{Established: true, Received: 3, Unanswered: true}, false}, // busy
		{upstream.Session{Established: true, Received: 3, Unanswered: true}, false},
		{upstream.Session{Established: true, Received: 3, Unanswered: true}, true}, // silent
		{upstream.Session{Received: 4}, true},                                      // the handshakes have crossed
	} {
		if got := peer.needsCall(look.session); got != look.want {
			t.Errorf("look %d: got %t", i, got)
		}
	}
}
