package node

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/types/key"
	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// recentPeersKey holds recentPeers, in JSON.
const recentPeersKey ipn.StateKey = "tsappliance-peers"

const (
	maxRecentPeers = 256
	// recentFor is how long after a stop its peers are worth a call.
	recentFor = 10 * time.Minute
)

// recentPeers is what one process leaves to the next, so that the next can call its clients.
type recentPeers struct {
	// Peers has the latest first.
	Peers []key.NodePublic `json:"peers"`
	// Relay is the region in which they look for the node.
	Relay int `json:"relay,omitzero"`
	// Stopped is zero if the process was running when it wrote this.
	Stopped time.Time `json:"stopped,omitzero"`
}

// readRecentPeers returns none if the record is damaged or old.
func readRecentPeers(store ipn.StateStore, now time.Time) recentPeers {
	var recent recentPeers
	text, _ := store.ReadState(recentPeersKey)
	if json.Unmarshal(text, &recent) != nil || !recent.Stopped.IsZero() && now.Sub(recent.Stopped) > recentFor {
		return recentPeers{}
	}
	recent.Peers = latestOf(recent.Peers, nil)
	return recent
}

func (r recentPeers) write(store ipn.StateStore) {
	var text []byte
	if len(r.Peers) > 0 {
		text, _ = json.Marshal(r) // keys always encode
	}
	_ = store.WriteState(recentPeersKey, text) // only a speed-up is lost
}

// latestOf joins two lists, up to maxRecentPeers.
func latestOf(newer, older []key.NodePublic) (peers []key.NodePublic) {
	listed := map[key.NodePublic]bool{}
	for _, peer := range slices.Concat(newer, older) {
		if !listed[peer] && len(peers) < maxRecentPeers {
			listed[peer] = true
			peers = append(peers, peer)
		}
	}
	return peers
}

// keepRecentPeers stores the list whenever a peer that it lacks has become active, for the sake of
// a process that is killed. In a cluster each write goes to the API server, so an idle node makes none.
func (n *Node) keepRecentPeers(ctx context.Context, store ipn.StateStore, stored recentPeers) {
	const interval, intervalWhenFull = 5 * time.Second, time.Minute
	inner := n.internals.Load()
	var traffic upstream.Traffic
	for wait := interval; retry.Sleep(ctx, untilTick(wait), nil); {
		wait = interval
		before := traffic
		traffic = inner.Traffic()
		if traffic == before || n.isDisplaced() {
			continue
		}
		active := latestOf(inner.RecentPeers(), nil)
		// The time of the last stop must go, or the list would seem old after a kill.
		isNews := func(peer key.NodePublic) bool {
			return !stored.Stopped.IsZero() || !slices.Contains(stored.Peers, peer)
		}
		if !slices.ContainsFunc(active, isNews) {
			continue
		}
		stored = recentPeers{Peers: latestOf(active, stored.Peers), Relay: inner.HomeRelay()}
		stored.write(store)
		if len(stored.Peers) == maxRecentPeers {
			wait = intervalWhenFull
		}
	}
}

// maxRegulars bounds the calls that each new node makes.
const maxRegulars = 16

// Regulars are the peers that have lately used any node of a process. A client that calls a new node before that has
// a relay loses its handshake, and would repeat it only after 5 s; so a new node calls these. A nil Regulars has none.
type Regulars struct {
	mu    sync.Mutex
	nodes map[*Node]bool
}

// follow counts a running node's peers among them, until stop is called.
func (r *Regulars) follow(n *Node) (stop func()) {
	if r == nil {
		return func() {}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	mak.Set(&r.nodes, n, true)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.nodes, n)
	}
}

func (r *Regulars) list() (peers []key.NodePublic) {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for n := range r.nodes {
		if len(peers) < maxRegulars {
			peers = latestOf(peers, n.internals.Load().RecentPeers())
		}
	}
	return peers[:min(len(peers), maxRegulars)]
}
