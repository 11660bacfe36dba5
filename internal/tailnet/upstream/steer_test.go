package upstream

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/wgengine/magicsock"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// joinPeer returns a stock tsnet, once the node has it in its map with a relay.
func joinPeer(t *testing.T, ext *extension, network *tailnet.Tailnet) (*tailnet.Client, key.NodePublic) {
	t.Helper()
	peer, err := network.Join(t.Context(), "peer")
	must(t, err)
	t.Cleanup(func() { must(t, peer.Close()) })
	peerKey := network.Node("peer").Key
	awaitCondition(t, "both have a relay", func() bool {
		node, known := ext.PeerWithKey(peerKey)
		return known && node.HomeDERP() != 0 && ext.HomeRelay() != 0
	})
	return peer, peerKey
}

func TestACallNeedNotWaitForWireGuardsSpacing(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	_, peer := joinPeer(t, ext, network)
	if session, recent := ext.Session(peer), ext.RecentPeers(); session != (Session{}) || len(recent) > 0 {
		t.Fatalf("before any packet, the session is %+v and the recent peers are %v", session, recent)
	}
	awaitCondition(t, "a call is answered", func() bool { return !ext.Call(peer, time.Second) && ext.Session(peer).Established })
	awaitCondition(t, "the peer is recent", func() bool { return slices.Equal(ext.RecentPeers(), []key.NodePublic{peer}) })

	if ext.Call(peer, time.Hour) || ext.Call(key.NewNode().Public(), 0) {
		t.Error("a call went out within its spacing, or to a stranger")
	}
	// WireGuard has no timer that would start another while the session is young.
	before := ext.Session(peer).Received
	awaitCondition(t, "the second call goes out", func() bool { return ext.Call(peer, 100*time.Millisecond) })
	awaitCondition(t, "the second call is answered", func() bool { return ext.Session(peer).Received > before })
}

func TestDataThatGetsNoAnswerShowsInTheSession(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	client, peer := joinPeer(t, ext, network)
	awaitCondition(t, "a call is answered", func() bool { return !ext.Call(peer, time.Second) && ext.Session(peer).Established })
	if ext.Session(peer).Unanswered {
		t.Error("a handshake alone counts as unanswered data")
	}
	awaitCondition(t, "the silence shows", func() bool {
		client.Server.Sys().Engine.Get().ResetDevicePeer(ext.Self().Key()) // as a new disco key makes it
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, _ = ext.backend.Ping(ctx, network.Node("peer").Addresses[0].Addr(), tailcfg.PingTSMP, 0) // it gets no answer
		return ext.Session(peer).Unanswered
	})
}

func TestASteeredPeerDeletesItsDirectPath(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	client, peer := joinPeer(t, ext, network)
	var path netip.AddrPort
	awaitCondition(t, "the peer's pongs name an address", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, _ = ext.backend.Ping(ctx, network.Node("peer").Addresses[0].Addr(), tailcfg.PingDisco, 0) // the pongs are what counts
		ext.disco.mu.Lock()
		defer ext.disco.mu.Unlock()
		sources := pongSources(ext.disco.peers().MapIndex(reflect.ValueOf(peer)))
		if len(sources) > 0 {
			path = sources[0]
		}
		return path.IsValid()
	})
	if port := ext.Details(nil).Port; !path.Addr().IsLoopback() || path.Addr().Is4() && path.Port() != port {
		t.Errorf("the peer sees the node at %v, and its port is %d", path, port)
	}
	if !ext.awaitRelays(map[int]bool{ext.HomeRelay(): true}, time.Now().Add(time.Minute)) {
		t.Error("the relay sends no echo")
	}

	ext.SteerToRelay([]key.NodePublic{peer}, time.Minute)
	awaitCondition(t, "the peer deletes that address", func() bool {
		changes, _ := client.Server.Sys().MagicSock.Get().GetEndpointChanges(ext.Self())
		return slices.ContainsFunc(changes, func(c magicsock.EndpointChange) bool {
			return c.What == "deleteEndpointLocked-handleCallMeMaybe" && c.From == path
		})
	})
}

func TestSteeringGivesUpOnARelayThatIsAway(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	_, peer := joinPeer(t, ext, network)
	network.RelayGate.SetShut(true)
	if ext.awaitRelays(map[int]bool{ext.HomeRelay(): true}, time.Now().Add(50*time.Millisecond)) {
		t.Error("a relay that is away has answered")
	}
	ext.SteerToRelay([]key.NodePublic{peer}, 50*time.Millisecond)
}

func TestAPeersArrivalIsNewsAndTheEndpointsAreControls(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	awaitCondition(t, "control has the node's endpoints", func() bool {
		own, told := ext.Endpoints(), network.Node("pinned").Endpoints
		return len(told) > 0 && slices.Contains(own, told[0])
	})
	// The control server of the tests sends only whole maps by itself.
	before := ext.PeerNews()
	network.Control.AddRawMapResponse(ext.Self().Key(), &tailcfg.MapResponse{
		PeersChanged: []*tailcfg.Node{{ID: 99, StableID: "new", Key: key.NewNode().Public(), DiscoKey: key.NewDisco().Public()}},
	})
	awaitCondition(t, "the peer is news", func() bool { return ext.PeerNews() > before })
}

func TestANestedFieldThatHasGoneIsMissing(t *testing.T) {
	type outer struct {
		first  int
		nested struct{ first, count int }
	}
	value := outer{first: 1, nested: struct{ first, count int }{2, 7}}
	ext := &extension{log: zap.NewNop()}
	if got := *fieldAt[int](&value, offsetOf[outer, int](ext, "nested", "count")); got != 7 || len(ext.missing) > 0 {
		t.Errorf("read %d, with %v missing", got, ext.missing)
	}
	offsetOf[outer, int](ext, "gone", "count")
	offsetOf[outer, int](ext, "first", "count")
	offsetOf[outer, string](ext, "nested", "count")
	if len(ext.missing) != 3 {
		t.Errorf("only these are missing: %v", ext.missing)
	}
}
