package upstream

import (
	"net/netip"
	"reflect"
	"runtime"
	"testing"

	"github.com/tailscale/wireguard-go/device"
	"github.com/tailscale/wireguard-go/tun/tuntest"
	"tailscale.com/util/racebuild"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// stagedBatches counts what WireGuard holds for the peer at addr. The test's device gives it one packet in each.
func (s *staging) stagedBatches(addr netip.Addr) int {
	key, _ := s.lookup(netip.Addr{}, addr, nil)
	peer, isActive := s.device.LookupActivePeer(key)
	if !isActive {
		return 0
	}
	return reflect.ValueOf(peer).Elem().FieldByName("queue").FieldByName("staged").Len()
}

func TestPacketsForOfflinePeersAreBounded(t *testing.T) {
	ext, network := startNode(t, Hooks{})
	dev := ext.backend.Sys().Tun.Get().Unwrap().(*attachedDevice).Device.(channelDevice)
	offline := tailnet.NewAdmin(network).AddOfflinePeers(21)
	s, self := ext.staging, ext.Self().Addresses().At(0).Addr()
	awaitCondition(t, "the node knows the peers", func() bool {
		_, found := s.lookup(self, offline[0], nil)
		return found && len(ext.Peers()) == len(offline)
	})
	flooded, quiet := offline[1:], offline[0]
	flood := func() {
		for _, addr := range flooded {
			for range bufferBatch {
				dev.outbound <- tuntest.Ping(addr, self)
			}
		}
	}
	flood()
	dev.outbound <- tuntest.Ping(quiet, self)
	awaitCondition(t, "another peer's packet is kept for its handshake", func() bool { return s.stagedBatches(quiet) == 1 })
	flood()
	awaitCondition(t, "WireGuard holds no more than is counted", func() bool {
		held := 0
		for _, addr := range offline {
			held += s.stagedBatches(addr)
		}
		return held <= mostStaged
	})
	made, most := func() int {
		ext.buffers.mu.Lock()
		defer ext.buffers.mu.Unlock()
		return ext.buffers.made
	}, ext.buffers.held+ext.buffers.spare
	if racebuild.On { // a Pool then throws away a quarter of what it is given, and those count until they are collected
		awaitCondition(t, "the buffers that the pool threw away are collected", func() bool {
			runtime.GC()
			return made() <= most
		})
	} else if made() > most {
		t.Errorf("the node has %d buffers, and its budget is %d", made(), most)
	}
}

func TestAPeerIsCalledThoughItsPacketFindsNoRoom(t *testing.T) {
	t.Parallel()
	ext, network := startNode(t, Hooks{})
	addr := tailnet.NewAdmin(network).AddOfflinePeers(1)[0]
	full := &staging{
		device: ext.staging.device, lookup: ext.staging.lookup, sessions: ext.staging.sessions, quota: limit.NewQuota(0, 0),
		waiting: map[*device.Peer]*stagedPackets{},
	}
	called := make(chan device.PeerSessionState, 8)
	full.device.SetSessionStateFunc(func(_ device.NoisePublicKey, state device.PeerSessionState) { called <- state })
	awaitCondition(t, "a handshake begins", func() bool {
		if _, passed := full.peerFor(netip.Addr{}, addr, nil); passed {
			t.Fatal("the packet was let through")
		}
		return len(called) > 0 && <-called == device.PeerSessionHandshake
	})
}
