package node

import (
	"context"
	"time"

	"go.uber.org/zap"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
	"tailscale.com/types/netmap"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// mapSaveInterval bounds how far the stored map is behind, and how often it is written.
const mapSaveInterval = 25 * time.Second

// handedMapLasts is how long after a move its map may be started from, where the tailnet does not grant
// a cache. It is then no older than that of a running node which has just lost control.
const handedMapLasts = 30 * time.Second

// mapKeeper keeps the network map in a store that is not a directory. Where the tailnet grants
// cache-network-maps, tsnet keeps the map in its directory and can start from it while control is away.
// A node with a Secret gets a new directory at each start. On any tailnet, one that moves hands its map to
// the next process, which then need not wait for control.
type mapKeeper struct {
	node     *Node
	state    *state
	digester mapDigester
	// saved is the digest of the last map that this process stored, or tried to.
	saved digest
	// warned is set once the log has said that the map does not fit.
	warned bool
}

// newMapKeeper returns nil for a node that needs none. The methods may be called on nil.
func (n *Node) newMapKeeper(state *state) *mapKeeper {
	if state.file != nil || n.cfg.OpenStore == nil && n.cfg.Opened == nil || n.cfg.Ephemeral {
		return nil
	}
	return &mapKeeper{node: n, state: state}
}

// restore puts the stored map where tsnet will look for it.
func (k *mapKeeper) restore(ctx context.Context) {
	if k == nil {
		return
	}
	profile, loggedIn := currentProfile(k.state.store)
	if !loggedIn {
		k.forget()
		return
	}
	var cache upstream.MapCache
	if packed, _ := k.state.store.ReadState(storedMapKey); len(packed) > 0 {
		var err error
		if cache, err = unpackMap(ctx, packed, profile.NodeID); err != nil {
			k.node.log.Warn("the stored network map cannot be used, so the node waits for control", zap.Error(err))
		}
	}
	if nm, err := cache.Map(ctx); err == nil && !nm.SelfNode.HasCap(tailcfg.NodeAttrCacheNetworkMaps) {
		k.forget()
		if time.Since(readRecentPeers(k.state.store, time.Now()).Stopped).Abs() > handedMapLasts {
			cache = nil
		}
	}
	if err := cache.Install(ctx, k.state.dir, profile.ID); err != nil {
		k.node.log.Warn("the stored network map cannot be given to tsnet, so the node waits for control", zap.Error(err))
	}
}

// run stores the first map and removes the stored one without delay. Other changes wait for the next interval.
func (k *mapKeeper) run(ctx context.Context) {
	if k == nil {
		return
	}
	due := time.Now()
	for retry.Sleep(ctx, untilTick(mapSaveInterval), k.node.mapChanged) {
		nm := k.mapToKeep()
		if nm == nil || k.saved != (digest{}) && time.Now().Before(due) {
			continue
		}
		due = time.Now().Add(untilTick(mapSaveInterval) - time.Second)
		if sum := k.digester.sum(nm); sum != k.saved {
			k.saved = sum
			k.save(ctx, nm)
		}
	}
}

// saveLast stores the map with the peers' latest endpoints. It must follow run.
func (k *mapKeeper) saveLast(ctx context.Context) {
	if k == nil {
		return
	}
	if nm := k.mapToKeep(); nm != nil {
		k.save(ctx, nm)
	} else if nm := k.mapToHandOver(); nm != nil {
		k.save(ctx, nm)
	}
}

// mapToHandOver returns nil unless the node moves, has clients, and hears control.
func (k *mapKeeper) mapToHandOver() *netmap.NetworkMap {
	n, inner := k.node, k.node.internals.Load()
	if n.hooks.Moving == nil || !n.hooks.Moving() || !n.latest().running() || !inner.HearsControl() || len(inner.RecentPeers()) == 0 {
		return nil
	}
	if nm := inner.NetworkMap(); nm != nil && !nm.Cached && !nm.TKAEnabled {
		return nm
	}
	return nil
}

// mapToKeep returns nil if there is nothing to store. It removes a stored map that must not be used again.
func (k *mapKeeper) mapToKeep() *netmap.NetworkMap {
	if k.node.isDisplaced() {
		return nil
	}
	if s := k.node.latest(); s.deleted || s.backend == ipn.NeedsLogin.String() && !s.Stopped {
		k.forget()
		return nil
	}
	inner := k.node.internals.Load()
	self := inner.Self()
	if !self.Valid() {
		return nil
	}
	if !self.HasCap(tailcfg.NodeAttrCacheNetworkMaps) {
		k.forget()
		return nil
	}
	if nm := inner.NetworkMap(); nm != nil && !nm.Cached {
		return nm
	}
	return nil
}

func (k *mapKeeper) save(ctx context.Context, nm *netmap.NetworkMap) {
	inner := k.node.internals.Load()
	// tsnet starts in the region that the cache names, which is where the peers look for the node.
	if home := inner.HomeRelay(); home != 0 {
		self := nm.SelfNode.AsStruct()
		self.HomeDERP = home
		nm.SelfNode = self.View()
	}
	recent := latestOf(inner.RecentPeers(), readRecentPeers(k.state.store, time.Now()).Peers)
	room := maxStoredMap
	if k.node.cfg.HasLittleRoom {
		room /= 4
	}
	packed, kept, err := packMap(ctx, nm, recent, room)
	switch {
	case k.warned:
	case err != nil:
		k.warned = true
		k.node.log.Warn("the network map cannot be stored, so a restart needs control", zap.Error(err))
	case kept < len(nm.Peers):
		k.warned = true
		k.node.log.Warn("the stored network map has room for only some peers; after a restart, the others need control",
			zap.Int("stored", kept), zap.Int("peers", len(nm.Peers)))
	}
	// After an error this removes the older map, whose access rules may be out of date.
	_ = k.state.store.WriteState(storedMapKey, packed) // a Secret reports its own failures
}

func (k *mapKeeper) forget() {
	k.saved = digest{}
	if packed, _ := k.state.store.ReadState(storedMapKey); len(packed) > 0 {
		_ = k.state.store.WriteState(storedMapKey, nil) // a Secret reports its own failures
	}
}
