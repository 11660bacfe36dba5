package node

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailscale/wireguard-go/tun/tuntest"
	"go.uber.org/zap"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func awaitCondition(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}

type testNode struct {
	*Node
	device *tuntest.ChannelTUN
	// stop returns when the node has stopped.
	stop func()
}

// startNode runs a node on a tailnet of its own.
func startNode(t *testing.T) (testNode, *tailnet.Tailnet) {
	network := startTailnet(t)
	return joinNode(t, network, "pinned"), network
}

func startTailnet(t *testing.T) *tailnet.Tailnet {
	upstream.Isolate()
	network, err := tailnet.Start(tailnet.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := network.Close(); err != nil {
			t.Error(err)
		}
	})
	return network
}

// joinNode runs a node on a device that drops every packet.
func joinNode(t *testing.T, network *tailnet.Tailnet, hostname string) testNode {
	return runNode(t, Config{ControlURL: network.URL, StateDir: t.TempDir()}, Hooks{}, hostname)
}

// runNode is joinNode with any settings.
func runNode(t *testing.T, cfg Config, hooks Hooks, hostname string) testNode {
	if hooks.Changed == nil {
		hooks.Changed = func() {}
	}
	n := New(cfg, zap.NewNop(), hooks)
	n.Advertise(Adverts{Hostname: hostname})
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	device := tuntest.NewChannelTUN()
	go func() { done <- n.Run(ctx, device.TUN()) }()
	go func() {
		for {
			select {
			case <-device.Inbound:
			case <-ctx.Done():
				return
			}
		}
	}()
	stop := sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	awaitCondition(t, "the node has joined", func() bool { return len(n.State().Grants.Addrs) > 0 })
	return testNode{n, device, stop}
}

// Only a refused update and a refused poll show this, and tsnet only logs them.
func TestAQuietDeletionIsNoticed(t *testing.T) {
	t.Parallel()
	n, network := startNode(t)
	inner := n.internals.Load()
	awaitCondition(t, "control is heard", inner.HearsControl)
	if ports := n.State().Grants.PeerAPIPorts; len(ports) == 0 || !inner.Self().Valid() {
		t.Errorf("the node does not know itself, or its peer API: %v", ports)
	}
	first := network.Node("pinned").Key
	tailnet.NewAdmin(network).DeleteQuietly(first)
	inner.SendUpdate()
	awaitCondition(t, "the deletion is noticed", func() bool {
		self := inner.Self()
		return n.latest().deleted || self.Valid() && self.Key() != first
	})
}

func TestAnUpdateWithoutNewsDoesNotWakeTheOwner(t *testing.T) {
	t.Parallel()
	const updates = 60 // fewer than tsnet queues for a watcher
	var changes atomic.Int64
	network := startTailnet(t)
	n := runStored(t, network, newMemoryStore(), Hooks{Changed: func() { changes.Add(1) }})
	awaitCondition(t, "the node has settled", func() bool { return n.State().Announced })
	self, before := network.Node("pinned"), changes.Load()
	for range updates {
		network.Control.AddRawMapResponse(self.Key, &tailcfg.MapResponse{UserProfiles: []tailcfg.UserProfile{{ID: self.User}}})
	}
	// A warning is passed on only after some seconds, by when the watcher has read all the others.
	network.Control.AddRawMapResponse(self.Key, &tailcfg.MapResponse{Health: []string{"the end"}})
	awaitCondition(t, "the last update has arrived", func() bool { return len(n.latest().warnings) > 0 })
	if got := changes.Load() - before; got >= updates/2 {
		t.Errorf("the owner was woken %d times", got)
	}
}
