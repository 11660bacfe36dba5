package node

import (
	"context"
	"time"

	"go.uber.org/zap"
	"tailscale.com/types/key"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// headscale 0.28 loses some of its updates while many nodes change at once, and never repeats
// them. A node that missed a new peer in that way would ignore it for good.

// callers holds the peers that are starting a WireGuard session through a relay.
type callers chan key.NodePublic

// note does not block.
func (c callers) note(peer key.NodePublic) {
	select {
	case c <- peer:
	default: // WireGuard calls again
	}
}

// followStrangers takes a call from an unknown peer as a sign of a lost update. It admits nobody:
// only control's answer does. Anyone may call, so each poll that explains nothing puts off the next.
func (n *Node) followStrangers(ctx context.Context) {
	// An update that is merely on its way arrives within this time.
	const updateTakes = 2 * time.Second
	backoff := retry.Backoff{Min: 5 * time.Second, Max: 5 * time.Minute}
	for {
		var caller key.NodePublic
		select {
		case caller = <-n.callers:
		case <-ctx.Done():
			return
		}
		inner := n.internals.Load()
		if inner.knowsPeer(caller) {
			continue
		}
		if !retry.Sleep(ctx, updateTakes, nil) {
			return
		}
		if inner.knowsPeer(caller) {
			continue
		}
		n.log.Debug("an unknown peer is calling; asking control for the whole network map", zap.String("peer", caller.ShortString()))
		inner.pollAfresh()
		if !backoff.Wait(ctx) {
			return
		}
		if inner.knowsPeer(caller) {
			backoff.Reset()
		}
	}
}
