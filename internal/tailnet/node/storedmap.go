package node

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"tailscale.com/ipn"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/types/netmap"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

const (
	// storedMapKey holds an upstream.MapCache, as JSON in gzip.
	storedMapKey ipn.StateKey = "tsappliance-netmap"
	// maxStoredMap leaves most of a Secret's 1 MiB to the rest. maxUnpackedMap bounds the memory that reading one takes.
	maxStoredMap, maxUnpackedMap = 256 << 10, 16 << 20
)

// packMap encodes as many of a map's peers as fit in limit, and returns how many that is.
// Those in recent come first, and then those that are online.
func packMap(ctx context.Context, whole *netmap.NetworkMap, recent []key.NodePublic, limit int) (_ []byte, kept int, _ error) {
	peers := byWorth(whole.Peers, recent)
	for {
		cache, err := upstream.NewMapCache(ctx, withPeers(whole, peers))
		if err != nil {
			return nil, 0, err
		}
		text, err := json.Marshal(cache)
		if err != nil {
			return nil, 0, err
		}
		var packed bytes.Buffer
		zip := gzip.NewWriter(&packed)
		_, err = zip.Write(text)
		if err := errors.Join(err, zip.Close()); err != nil {
			return nil, 0, err
		}
		excess := max(float64(packed.Len())/float64(limit), float64(len(text))/maxUnpackedMap)
		if excess <= 1 {
			return packed.Bytes(), len(peers), nil
		}
		if len(peers) == 0 {
			return nil, 0, fmt.Errorf("it is too large even without peers: %d bytes, and %d compressed", len(text), packed.Len())
		}
		const margin = 0.95
		peers = peers[:int(margin*float64(len(peers))/excess)]
	}
}

func byWorth(peers []tailcfg.NodeView, recent []key.NodePublic) []tailcfg.NodeView {
	places := map[key.NodePublic]int{}
	for i, peer := range recent {
		places[peer] = i
	}
	place := func(peer tailcfg.NodeView) int {
		if i, isRecent := places[peer.Key()]; isRecent {
			return i
		}
		if peer.Online().GetOr(true) {
			return len(recent)
		}
		return len(recent) + 1
	}
	return slices.SortedStableFunc(slices.Values(peers), func(a, b tailcfg.NodeView) int { return cmp.Compare(place(a), place(b)) })
}

// withPeers returns a map that has only these peers, and only their users.
func withPeers(whole *netmap.NetworkMap, peers []tailcfg.NodeView) *netmap.NetworkMap {
	part := *whole
	part.Peers, part.UserProfiles = peers, map[tailcfg.UserID]tailcfg.UserProfileView{}
	for _, node := range append([]tailcfg.NodeView{whole.SelfNode}, peers...) {
		for _, user := range []tailcfg.UserID{node.User(), node.Sharer()} {
			if profile, known := whole.UserProfiles[user]; known {
				part.UserProfiles[user] = profile
			}
		}
	}
	return &part
}

// unpackMap fails unless packed is a whole map, and of this node.
func unpackMap(ctx context.Context, packed []byte, self tailcfg.StableNodeID) (upstream.MapCache, error) {
	zip, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(io.LimitReader(zip, maxUnpackedMap+1))
	if err != nil {
		return nil, err
	}
	var cache upstream.MapCache
	if err := json.Unmarshal(text, &cache); err != nil {
		return nil, err
	}
	nm, err := cache.Map(ctx)
	switch {
	case err != nil:
		return nil, err
	case nm.SelfNode.StableID() != self:
		return nil, errors.New("it is another node's")
	case slices.ContainsFunc(nm.Peers, func(peer tailcfg.NodeView) bool { return !peer.Valid() }):
		return nil, errors.New("a peer is empty")
	}
	return cache, nil
}
