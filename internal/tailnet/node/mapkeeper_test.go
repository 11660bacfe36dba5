package node

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/types/netmap"
	"tailscale.com/types/views"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// runWithStoredMap returns once the node's store has a map.
func runWithStoredMap(t *testing.T) (testNode, *tailnet.Tailnet, *tailnet.Admin, *memoryStore) {
	network, store := startTailnet(t), newMemoryStore()
	admin := tailnet.NewAdmin(network)
	admin.SetMapCache(true)
	n := runStored(t, network, store, Hooks{})
	awaitCondition(t, "the map is stored", func() bool { return store.has(storedMapKey) })
	return n, network, admin, store
}

func TestANodeWithAStoreServesFromItsMapWhileControlIsAway(t *testing.T) {
	t.Parallel()
	first, network, _, store := runWithStoredMap(t)
	client := joinNode(t, network, "client")
	awaitCondition(t, "the client gets an answer", func() bool { return first.answers(client) })
	first.stop()
	network.ControlGate.SetShut(true)
	second := runStored(t, network, store, Hooks{})
	awaitCondition(t, "the client gets an answer from the next process", func() bool { return second.answers(client) })
}

func TestANewPeerReachesTheStoredMapWithoutAStop(t *testing.T) {
	t.Parallel()
	n, network, _, store := runWithStoredMap(t)
	joinNode(t, network, "client")
	awaitCondition(t, "the stored map has the peer", func() bool {
		packed, _ := store.ReadState(storedMapKey)
		return len(unpacked(t, packed, tailcfg.StableNodeID(n.State().ID)).Peers) == 1
	})
}

func TestTheStoredMapGoes(t *testing.T) {
	t.Parallel()
	for name, cause := range map[string]func(*testing.T, testNode, *tailnet.Admin){
		"with the attribute": func(_ *testing.T, _ testNode, admin *tailnet.Admin) { admin.SetMapCache(false) },
		"at a logout": func(t *testing.T, n testNode, _ *tailnet.Admin) {
			if err := n.client.Load().Logout(t.Context()); err != nil {
				t.Fatal(err)
			}
		},
		"when control has deleted the node": func(_ *testing.T, n testNode, admin *tailnet.Admin) {
			admin.DeleteQuietly(n.internals.Load().Self().Key())
			n.internals.Load().SendUpdate()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, _, admin, store := runWithStoredMap(t)
			cause(t, n, admin)
			awaitCondition(t, "the map has gone", func() bool { return store.hasRemoved(storedMapKey) })
		})
	}
}

func TestADamagedMapIsReplaced(t *testing.T) {
	t.Parallel()
	first, network, _, store := runWithStoredMap(t)
	id := tailcfg.StableNodeID(first.State().ID)
	first.stop()
	_ = store.WriteState(storedMapKey, []byte("damaged"))
	runStored(t, network, store, Hooks{})
	awaitCondition(t, "the stored map is whole", func() bool {
		packed, _ := store.ReadState(storedMapKey)
		_, err := unpackMap(t.Context(), packed, id)
		return err == nil
	})
}

func madeUpMap(peers int) *netmap.NetworkMap {
	nm := &netmap.NetworkMap{SelfNode: (&tailcfg.Node{ID: 1, StableID: "self", User: 1}).View()}
	for i := range peers {
		nm.Peers = append(nm.Peers, (&tailcfg.Node{
			ID: tailcfg.NodeID(i + 2), StableID: tailcfg.StableNodeID(fmt.Sprint("peer", i)), User: 1,
			Key: key.NewNode().Public(), DiscoKey: key.NewDisco().Public(), Machine: key.NewMachine().Public(),
		}).View())
	}
	return nm
}

func unpacked(t *testing.T, packed []byte, self tailcfg.StableNodeID) *netmap.NetworkMap {
	t.Helper()
	cache, err := unpackMap(t.Context(), packed, self)
	if err != nil {
		t.Fatal(err)
	}
	nm, err := cache.Map(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return nm
}

func TestAMapThatIsTooLargeKeepsTheRecentPeers(t *testing.T) {
	t.Parallel()
	whole := madeUpMap(3000)
	recent := whole.Peers[len(whole.Peers)-1].Key()
	packed, kept, err := packMap(t.Context(), whole, []key.NodePublic{recent}, maxStoredMap)
	if err != nil || len(packed) > maxStoredMap || len(packed) < maxStoredMap/2 {
		t.Fatalf("%d bytes: %v", len(packed), err)
	}
	t.Logf("%d peers fit", kept)
	peers := unpacked(t, packed, "self").Peers
	hasRecent := slices.ContainsFunc(peers, func(peer tailcfg.NodeView) bool { return peer.Key() == recent })
	if len(peers) != kept || kept == len(whole.Peers) || !hasRecent {
		t.Errorf("%d peers are stored, %d are reported, and the recent one is among them: %t", len(peers), kept, hasRecent)
	}
	if packed, _, err := packMap(t.Context(), whole, nil, 10); err == nil || packed != nil {
		t.Error("a map fits in 10 bytes")
	}
}

func TestOnlyAWholeMapOfThisNodeIsUsed(t *testing.T) {
	packed, _, err := packMap(t.Context(), madeUpMap(3), nil, maxStoredMap)
	if err != nil {
		t.Fatal(err)
	}
	flipped := bytes.Clone(packed)
	flipped[len(flipped)/2] ^= 1
	for name, damaged := range map[string][]byte{"cut": packed[:len(packed)-1], "with a wrong bit": flipped, "empty": nil} {
		if _, err := unpackMap(t.Context(), damaged, "self"); err == nil {
			t.Errorf("a map that is %s is used", name)
		}
	}
	if _, err := unpackMap(t.Context(), packed, "other"); err == nil {
		t.Error("another node's map is used")
	}
}

func TestWhichChangesOfTheMapAreStored(t *testing.T) {
	editPeer := func(edit func(*tailcfg.Node)) func(*netmap.NetworkMap) {
		return func(nm *netmap.NetworkMap) {
			peer := nm.Peers[0].AsStruct()
			edit(peer)
			nm.Peers[0] = peer.View()
		}
	}
	for name, c := range map[string]struct {
		edit func(*netmap.NetworkMap)
		want bool
	}{
		"a peer's restart": {editPeer(func(p *tailcfg.Node) {
			p.Endpoints, p.DiscoKey = []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:1")}, key.NewDisco().Public()
			p.HomeDERP, p.Online, p.LastSeen = 2, new(true), new(time.Now())
			p.Hostinfo = (&tailcfg.Hostinfo{BackendLogID: "new"}).View()
		}), false},
		"a peer's key":  {editPeer(func(p *tailcfg.Node) { p.Key = key.NewNode().Public() }), true},
		"a peer's tags": {editPeer(func(p *tailcfg.Node) { p.Tags = []string{"tag:new"} }), true},
		"a peer less":   {func(nm *netmap.NetworkMap) { nm.Peers = nm.Peers[1:] }, true},
		"the node":      {func(nm *netmap.NetworkMap) { nm.SelfNode = (&tailcfg.Node{Name: "new"}).View() }, true},
		"the rules":     {func(nm *netmap.NetworkMap) { nm.PacketFilterRules = views.SliceOf(tailcfg.FilterAllowAll) }, true},
	} {
		var digester mapDigester
		nm := madeUpMap(2)
		before := digester.sum(nm)
		c.edit(nm)
		if got := digester.sum(nm) != before; got != c.want {
			t.Errorf("%s: stored is %t", name, got)
		}
	}
}
