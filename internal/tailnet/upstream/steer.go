package upstream

import (
	"context"
	"crypto/rand"
	"net/netip"
	"time"

	"tailscale.com/disco"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// steeredPeer is one that is being sent to the relay.
type steeredPeer struct {
	node   tailcfg.NodeView
	secret key.DiscoShared
}

// SteerToRelay makes peers give up their direct paths to this process, which they would otherwise trust for
// 6.5 s after it has gone. The relay follows the node's key, and so leads to the next process wherever that is.
// The node answers no probe of a path from then on. It returns when the relays have the messages, or after limit.
//
// A peer deletes each address that one CallMeMaybe lists and the next does not.
func (inner *Internals) SteerToRelay(peers []key.NodePublic, limit time.Duration) {
	if inner.disco == nil {
		return
	}
	began := time.Now()
	var steered []steeredPeer
	regions := map[int]bool{}
	for _, nodeKey := range peers {
		// The zero key and the other weak ones have no secret, and Shared panics.
		if node, ok := inner.PeerWithKey(nodeKey); ok && node.HomeDERP() != 0 && !isWeak(node.DiscoKey()) {
			steered = append(steered, steeredPeer{node, inner.disco.keys.Private().Shared(node.DiscoKey())})
			regions[node.HomeDERP()] = true
		}
	}
	if len(steered) == 0 {
		return
	}
	inner.backend.MagicConn().SetOnlyTCP443(true) // this stops pongs, but not data
	inner.sendCallMeMaybes(steered, inner.disco.addressesSeenBy)
	inner.awaitRelays(regions, began.Add(limit/2))
	// A peer handles each message in a goroutine of its own, so one that comes close behind the list may overtake it.
	for range 2 {
		inner.sendCallMeMaybes(steered, func(key.NodePublic) []netip.AddrPort { return nil })
	}
	inner.awaitRelays(regions, began.Add(limit))
}

func (inner *Internals) sendCallMeMaybes(peers []steeredPeer, addresses func(key.NodePublic) []netip.AddrPort) {
	const burst = 8 // tsnet queues 32 packets for a relay, and then drops the oldest
	for i, peer := range peers {
		if i%burst == burst-1 {
			time.Sleep(time.Millisecond)
		}
		message := disco.CallMeMaybe{MyNumber: addresses(peer.node.Key())}
		packet := inner.DiscoKey().AppendTo([]byte(disco.Magic))
		packet = append(packet, peer.secret.Seal(message.AppendMarshal(nil))...)
		inner.sendByRelay(peer.node.Key(), peer.node.HomeDERP(), packet)
	}
}

// sendByRelay reports whether the packet is in the queue. It connects to the region if it must.
func (inner *Internals) sendByRelay(to key.NodePublic, region int, packet []byte) bool {
	queued, _ := inner.backend.MagicConn().SendDERPPacketTo(to, region, packet) // an error only says why not
	return queued
}

// awaitRelays returns once each region has read all that was sent to it, and reports whether that was before
// deadline. A relay reads in order, so the proof is a packet that the node sends to itself.
func (inner *Internals) awaitRelays(regions map[int]bool, deadline time.Time) bool {
	self := inner.Self()
	if !self.Valid() {
		return false
	}
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	awaited := &echoes{text: rand.Text(), back: make(chan struct{}, len(regions))}
	inner.echoes.Store(awaited)
	defer inner.echoes.Store(nil)
	sent := 0
	for region := range regions {
		if inner.sendByRelay(self.Key(), region, []byte(awaited.text)) {
			sent++
		}
	}
	for range sent {
		select {
		case <-awaited.back:
		case <-ctx.Done():
			return false
		}
	}
	return sent == len(regions)
}

// echoes are packets that the node has sent to itself.
type echoes struct {
	text string
	back chan struct{}
}

// take reports whether a packet from a relay is one of them. It may be called on nil, and does not block.
func (e *echoes) take(packet []byte) bool {
	if e == nil || string(packet) != e.text {
		return false
	}
	select {
	case e.back <- struct{}{}:
	default:
	}
	return true
}

// ConnectToRelay makes the node reachable through a region for a minute, even if that is not its home.
func (inner *Internals) ConnectToRelay(region int) {
	if self := inner.Self(); self.Valid() && region != 0 {
		inner.sendByRelay(self.Key(), region, []byte("hello")) // tsnet drops it, since the node is not its own peer
	}
}
