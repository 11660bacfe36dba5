package node

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"tailscale.com/ipn"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// A node's next process has the same node key, but no session, and usually another address. Left alone, a client
// trusts the old address for 6.5 s, and repeats a lost handshake only after 5 s. So the process that
// stops sends its clients to the relay, and the one that starts calls them.
//
// The new process does not advertise its disco key through the tunnel. That would spare a client the loss of
// its session when control brings the key, but the client would mark the node as offline until control says otherwise.

const (
	// steerLimit bounds what a stop waits for the relays.
	steerLimit = 250 * time.Millisecond
	// callFor outlasts the time that control takes to tell clients of the new process.
	callFor = 10 * time.Second
	// callSpacing is the least time between two calls of one peer.
	callSpacing = 250 * time.Millisecond
)

func (n *Node) isDisplaced() bool { return n.hooks.Displaced != nil && n.hooks.Displaced() }

// handOver prepares the clients and the store for the next process. uncalled are
// the peers of the last one, if this one has not had the time to call them.
func (n *Node) handOver(store ipn.StateStore, uncalled recentPeers) {
	inner := n.internals.Load()
	active := latestOf(inner.RecentPeers(), nil)
	recent := recentPeers{
		Peers: latestOf(active, uncalled.Peers), Relay: cmp.Or(inner.HomeRelay(), uncalled.Relay),
		Stopped: time.Now().UTC().Truncate(time.Second),
	}
	recent.write(store)
	inner.SteerToRelay(active, steerLimit)
}

// callRecentPeers keeps a session with each of the last process's peers for callFor, from
// when the node runs. It reports whether it did so before ctx ended.
func (n *Node) callRecentPeers(ctx context.Context, recent recentPeers) bool {
	if len(recent.Peers) == 0 {
		return true
	}
	if !woken(ctx, n.hasRun) {
		return false
	}
	inner := n.internals.Load()
	inner.ConnectToRelay(recent.Relay) // the answers go there, and tsnet takes a while to choose its home
	callees := make([]callee, len(recent.Peers))
	for end := time.Now().Add(callFor); time.Now().Before(end); {
		for i, peer := range recent.Peers {
			if callees[i].needsCall(inner.Session(peer)) && n.mayBeOnline(peer) && inner.Call(peer, callees[i].spacing()) {
				callees[i].calls++
			}
		}
		// Two handshakes that cross both fail, so two nodes that call each other must not keep in step.
		if !retry.Sleep(ctx, callSpacing/2+rand.N(callSpacing/4), nil) {
			return false
		}
	}
	return true
}

// mayBeOnline is false for a peer that is not in the map. A map from the cache may be wrong about who is offline.
func (n *Node) mayBeOnline(nodeKey key.NodePublic) bool {
	inner := n.internals.Load()
	peer, known := inner.PeerWithKey(nodeKey)
	return known && (peer.Online().GetOr(true) || !inner.HearsControl())
}

// callee is what is known of a peer that is being called.
type callee struct {
	last upstream.Session
	// silences counts the looks in a row at which data had gone out, and nothing had come back.
	silences int
	// calls counts those since the peer was last heard.
	calls int
}

// needsCall takes one more look at the session. A client drops its side of one when
// control tells it of the new process. If it is waiting for an answer, only its silence shows that.
func (c *callee) needsCall(now upstream.Session) bool {
	const patience = 2
	heard := now.Received != c.last.Received
	c.last = now
	c.silences++
	if heard || !now.Unanswered {
		c.silences = 0
	}
	if heard && now.Established {
		c.calls = 0
	}
	return !now.Established || c.silences >= patience
}

// spacing grows, because each call voids the one before it, whose answer may be on a slow path.
func (c *callee) spacing() time.Duration { return callSpacing * time.Duration(max(1, c.calls-1)) }
