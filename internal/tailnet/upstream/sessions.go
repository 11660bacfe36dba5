package upstream

import (
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/device"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// sessionTable is WireGuard's table of the peers that it has lately dealt with.
type sessionTable struct {
	device *device.Device
	mu     *sync.RWMutex
	peers  *map[device.NoisePublicKey]*device.Peer
	fields sessionFields
	// These are offsets in a device.Peer,
	completed, received, handshake, unanswered uintptr
	// these in its device.Handshake,
	handshakeLock, lastSent uintptr
	// and this in its device.Keypairs.
	unconfirmed uintptr
}

// findSessions must follow boundStaging.
func (ext *extension) findSessions(engine reflect.Value) {
	missing := len(ext.missing)
	table := &sessionTable{
		mu:            reach[sync.RWMutex](ext, engine, "wgdev", "peers", "RWMutex"),
		peers:         reach[map[device.NoisePublicKey]*device.Peer](ext, engine, "wgdev", "peers", "keyMap"),
		completed:     offsetOf[device.Peer, atomic.Int64](ext, "lastHandshakeNano"),
		received:      offsetOf[device.Peer, atomic.Uint64](ext, "rxBytes"),
		handshake:     offsetOf[device.Peer, device.Handshake](ext, "handshake"),
		unanswered:    offsetOf[device.Peer, *device.Timer](ext, "timers", "newHandshake"),
		handshakeLock: offsetOf[device.Handshake, sync.RWMutex](ext, "mutex"),
		lastSent:      offsetOf[device.Handshake, time.Time](ext, "lastSentHandshake"),
		unconfirmed:   offsetOf[device.Keypairs, atomic.Pointer[device.Keypair]](ext, "next"),
	}
	if len(ext.missing) == missing && ext.staging != nil {
		table.device, table.fields = ext.staging.device, ext.staging.sessions
		ext.sessions = table
	}
}

// RecentPeers returns those with which a handshake has succeeded, the latest first.
// WireGuard forgets a peer nine minutes after its last one.
func (inner *Internals) RecentPeers() []key.NodePublic {
	table := inner.sessions
	if table == nil {
		return nil
	}
	var peers []key.NodePublic
	completed := map[key.NodePublic]time.Time{}
	table.mu.RLock()
	for raw, peer := range *table.peers {
		if nanos := fieldAt[atomic.Int64](peer, table.completed).Load(); nanos != 0 {
			var nodeKey key.NodePublic
			_ = nodeKey.UnmarshalText(fmt.Appendf(nil, "nodekey:%x", raw[:])) // any 32 bytes are a key
			peers = append(peers, nodeKey)
			completed[nodeKey] = time.Unix(0, nanos)
		}
	}
	table.mu.RUnlock()
	slices.SortFunc(peers, func(a, b key.NodePublic) int { return completed[b].Compare(completed[a]) })
	return peers
}

func wireGuardKey(nodeKey key.NodePublic) device.NoisePublicKey {
	return device.NoisePublicKey(nodeKey.AppendTo(nil))
}

// Session is WireGuard's view of one peer.
type Session struct {
	// Established is set if packets can be sent, and no handshake of the peer's waits to be confirmed.
	Established bool
	// Unanswered is set from when data is sent until anything comes back.
	Unanswered bool
	// Received counts bytes.
	Received uint64
}

// Session returns the zero value for a peer that WireGuard has not dealt with.
func (inner *Internals) Session(with key.NodePublic) Session {
	table := inner.sessions
	if table == nil {
		return Session{}
	}
	peer, found := table.device.LookupActivePeer(wireGuardKey(with))
	if !found {
		return Session{}
	}
	keypairs := fieldAt[device.Keypairs](peer, table.fields.keypairs)
	confirmed := fieldAt[atomic.Pointer[device.Keypair]](keypairs, table.unconfirmed).Load() == nil
	return Session{
		Established: table.fields.canSend(peer) && confirmed,
		Unanswered:  (*fieldAt[*device.Timer](peer, table.unanswered)).IsPending(),
		Received:    fieldAt[atomic.Uint64](peer, table.received).Load(),
	}
}

// Call starts a handshake with a peer, unless a message of one went to it within spacing.
// WireGuard's own spacing is five seconds. Call reports whether it started one.
func (inner *Internals) Call(nodeKey key.NodePublic, spacing time.Duration) bool {
	table := inner.sessions
	if table == nil {
		return false
	}
	peer := table.device.LookupPeer(wireGuardKey(nodeKey))
	if peer == nil {
		return false
	}
	handshake := fieldAt[device.Handshake](peer, table.handshake)
	lock, lastSent := fieldAt[sync.RWMutex](handshake, table.handshakeLock), fieldAt[time.Time](handshake, table.lastSent)
	lock.Lock()
	due := time.Since(*lastSent) >= spacing
	if due {
		*lastSent = time.Time{}
	}
	lock.Unlock()
	if due {
		_ = peer.SendHandshakeInitiation(false) // WireGuard logs a failure
	}
	return due
}

// keyIndex is tsnet's table of the nodes, by their keys.
type keyIndex interface {
	NodeByKey(key.NodePublic) (tailcfg.NodeID, bool)
	NodeByID(tailcfg.NodeID) (tailcfg.NodeView, bool)
}

// PeerWithKey finds a node in the network map.
func (inner *Internals) PeerWithKey(nodeKey key.NodePublic) (tailcfg.NodeView, bool) {
	index, ok := inner.backend.NodeBackend().(keyIndex)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	id, ok := index.NodeByKey(nodeKey)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	return index.NodeByID(id)
}
