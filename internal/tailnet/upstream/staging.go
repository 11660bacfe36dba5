package upstream

import (
	"net/netip"
	"reflect"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/device"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// mostStaged bounds the packets of all nodes that wait for a handshake. Each holds one of WireGuard's
	// buffers, and this is half of the fewest that a node has to spare, so other traffic never waits for them.
	mostStaged, mostStagedForPeer = 2 * bufferBatch, bufferBatch
	// staleAfter is how long a handshake may take before its packets are the first to go.
	staleAfter = 2 * time.Second
	// batchTakes is how long WireGuard may take from looking a packet up to staging it.
	batchTakes = 100 * time.Millisecond
	// trustedFor is how many packets in a row go to a peer on one look at its session.
	trustedFor = 32
)

// staged serves all nodes of the process.
var (
	staged      = limit.NewQuota(mostStaged, mostStagedForPeer)
	stagingsRun atomic.Uint64
)

// staging bounds the packets that one node's WireGuard keeps for peers with which it has no session.
// Left alone, it would keep 128 batches of 128 for each peer that is offline.
type staging struct {
	app    string
	device *device.Device
	// lookup is tsnet's, and finds the peer of a packet.
	lookup   device.PeerByIPPacketFunc
	sessions sessionFields
	quota    *limit.Quota

	// These belong to WireGuard's reader of the device: the last peer that had a session, and for how many more packets that is believed.
	trusted     device.NoisePublicKey
	trustedLeft int

	mu      sync.Mutex
	waiting map[*device.Peer]*stagedPackets
}

// stagedPackets are those of one peer. They give way together, since WireGuard can only drop them all.
type stagedPackets struct {
	of    *staging
	peer  *device.Peer
	owner limit.Owner
	since time.Time
	// after is the session that had ended by then, or nil.
	after *device.Keypair
	// The staging's lock guards the rest.
	holds    []*limit.Hold
	dropping bool
}

// peerFor stands in for lookup. A packet for which it finds no peer is dropped.
func (s *staging) peerFor(src, dst netip.Addr, packet []byte) (device.NoisePublicKey, bool) {
	key, found := s.lookup(src, dst, packet)
	if !found {
		return key, false
	}
	if s.trustedLeft > 0 && key == s.trusted {
		s.trustedLeft--
		return key, true
	}
	peer := s.device.LookupPeer(key)
	switch {
	case peer == nil:
		return key, false
	case s.sessions.canSend(peer):
		s.trusted, s.trustedLeft = key, trustedFor
		return key, true
	case s.stage(peer, dst):
		return key, true
	}
	_ = peer.SendHandshakeInitiation(false) // as the packet would have; WireGuard spaces these, and logs a failure
	return key, false
}

// stage takes room for one packet.
func (s *staging) stage(peer *device.Peer, dst netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	packets, ended := s.waiting[peer], s.sessions.current(peer)
	if packets != nil && !packets.dropping && packets.after != ended { // they went out in a session since
		packets.release()
		packets.dropping, packets = true, nil
		delete(s.waiting, peer)
	}
	if packets == nil {
		packets = &stagedPackets{of: s, peer: peer, owner: limit.Owner{App: s.app, Peer: dst}, since: time.Now(), after: ended}
	}
	hold := new(limit.Hold)
	if s.waiting == nil || packets.dropping || s.quota.Take(hold, packets.owner, packets) != limit.Taken {
		return false
	}
	packets.holds = append(packets.holds, hold)
	s.waiting[peer] = packets
	return true
}

// IsSpent reports whether the packets have gone out already, or their peer seems to be offline.
func (p *stagedPackets) IsSpent() bool {
	return time.Since(p.since) > staleAfter || p.of.sessions.canSend(p.peer)
}

// GiveWay drops the packets, and a moment later any that WireGuard was about to stage.
func (p *stagedPackets) GiveWay() {
	s := p.of
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.dropping {
		return
	}
	p.dropping = true
	p.drop()
	time.AfterFunc(batchTakes, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		p.drop()
		delete(s.waiting, p.peer)
	})
}

func (p *stagedPackets) drop() {
	if !p.of.sessions.canSend(p.peer) {
		p.peer.FlushStagedPackets()
	}
	p.release()
}

func (p *stagedPackets) release() {
	for _, hold := range p.holds {
		hold.Release()
	}
	p.holds = nil
}

// close gives the room back, and stages nothing more. It may be called on nil.
func (s *staging) close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, packets := range s.waiting {
		packets.drop()
	}
	s.waiting = nil
}

// sessionFields say where WireGuard keeps what decides whether it stages a packet. The session state
// that it announces is no guide: a peer that never confirms its handshake counts as established.
type sessionFields struct{ keypairs, created, sendNonce uintptr }

func (f sessionFields) current(peer *device.Peer) *device.Keypair {
	return fieldAt[device.Keypairs](peer, f.keypairs).Current()
}

func (f sessionFields) canSend(peer *device.Peer) bool {
	current := f.current(peer)
	return current != nil && fieldAt[atomic.Uint64](current, f.sendNonce).Load() < device.RejectAfterMessages &&
		time.Since(*fieldAt[time.Time](current, f.created)) < device.RejectAfterTime
}

func (ext *extension) boundStaging(engine reflect.Value) {
	missing := len(ext.missing)
	wireGuard := reach[*device.Device](ext, engine, "wgdev")
	lookup := reach[device.PeerByIPPacketFunc](ext, engine, "wgdev", "allowedips", "peerByIPPacketFunc")
	sessions := sessionFields{
		keypairs:  offsetOf[device.Peer, device.Keypairs](ext, "keypairs"),
		created:   offsetOf[device.Keypair, time.Time](ext, "created"),
		sendNonce: offsetOf[device.Keypair, atomic.Uint64](ext, "sendNonce"),
	}
	if lookup != nil && *lookup == nil {
		ext.missing = append(ext.missing, "the lookup of a packet's peer")
	}
	if len(ext.missing) > missing {
		return
	}
	ext.staging = &staging{
		app: strconv.FormatUint(stagingsRun.Add(1), 10), device: *wireGuard, lookup: *lookup, sessions: sessions, quota: staged,
		waiting: map[*device.Peer]*stagedPackets{},
	}
	ext.staging.device.SetPeerByIPPacketFunc(ext.staging.peerFor)
}
