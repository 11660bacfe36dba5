package node

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func (n testNode) answers(from testNode) bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	result, err := from.client.Load().Ping(ctx, n.State().Grants.Addrs[0], tailcfg.PingTSMP)
	return err == nil && result.Err == ""
}

func (n testNode) knows(peer testNode) bool {
	_, known := n.internals.Load().Peer(peer.State().Grants.Addrs[0])
	return known
}

// joinUnannounced adds a node of which control does not tell server.
func joinUnannounced(t *testing.T, network *tailnet.Tailnet, server testNode) testNode {
	awaitCondition(t, "control knows the node's relay", func() bool { return network.Node("pinned").HomeDERP != 0 })
	awaitCondition(t, "control is heard", server.internals.Load().HearsControl)
	network.SilenceOpenStreams()
	newcomer := joinNode(t, network, "newcomer")
	if server.knows(newcomer) {
		t.Fatal("the update was not lost")
	}
	return newcomer
}

func TestAPeerWhoseArrivalControlLostIsStillServed(t *testing.T) {
	t.Parallel()
	server, network := startNode(t)
	newcomer := joinUnannounced(t, network, server)
	awaitCondition(t, "the node has a new map", func() bool { return server.answers(newcomer) || server.knows(newcomer) })
	newcomer.answers(server) // this handshake spares the wait of five seconds for the newcomer's next
	awaitCondition(t, "the newcomer gets an answer", func() bool { return server.answers(newcomer) })
}

func TestRepeatedRefusalsMakeTheNodeAskControlAgain(t *testing.T) {
	t.Parallel()
	server, network := startNode(t)
	client := joinNode(t, network, "client")
	awaitCondition(t, "the client gets an answer", func() bool { return server.answers(client) })
	server.Advertise(Adverts{Hostname: "pinned", ShieldsUp: true})
	awaitCondition(t, "the shields are up", func() bool { return network.Node("pinned").Hostinfo.ShieldsUp() })
	newcomer := joinUnannounced(t, network, server)

	syn := make([]byte, header.IPv4MinimumSize+header.TCPMinimumSize)
	header.IPv4(syn).Encode(&header.IPv4Fields{
		TotalLength: uint16(len(syn)), TTL: 64, Protocol: uint8(header.TCPProtocolNumber),
		SrcAddr: tcpip.AddrFrom4(client.State().Grants.Addrs[0].As4()), DstAddr: tcpip.AddrFrom4(server.State().Grants.Addrs[0].As4()),
	})
	header.TCP(syn[header.IPv4MinimumSize:]).Encode(&header.TCPFields{SrcPort: 40000, DstPort: 80, DataOffset: header.TCPMinimumSize, Flags: header.TCPFlagSyn})
	awaitCondition(t, "the node has a new map", func() bool {
		client.device.Outbound <- syn
		return server.knows(newcomer)
	})
}

func TestOnlyASourceThatKeepsTryingIsNoticed(t *testing.T) {
	t.Parallel()
	one, other := upstream.Source{Addr: netip.MustParseAddr("100.64.0.1")}, upstream.Source{Addr: netip.MustParseAddr("100.64.0.2")}
	for name, c := range map[string]struct {
		second upstream.Source
		after  time.Duration
		want   bool
	}{
		"a retry":                            {one, 5 * time.Second, true},
		"while the update may be on its way": {one, time.Second, false},
		"WireGuard's next session":           {one, 2 * time.Minute, false},
		"another source":                     {other, 5 * time.Second, false},
	} {
		calls, now := newAttempts(), time.Now()
		calls.note(one, now)
		calls.note(c.second, now.Add(c.after))
		if got := len(calls.repeated.raised) > 0; got != c.want {
			t.Errorf("%s: noticed is %t", name, got)
		}
	}
}

func TestEachSignMutesTheNextForLongerUntilThereIsCalm(t *testing.T) {
	s, start := newSign(retry.Backoff{Min: 10 * time.Second, Max: time.Minute}, time.Minute), time.Now()
	for _, step := range []struct {
		second int
		want   bool
	}{{0, true}, {7, false}, {10, true}, {25, false}, {30, true}, {61, false}, {200, true}, {210, true}} {
		s.raise(start.Add(time.Duration(step.second) * time.Second))
		got := len(s.raised) > 0
		if got {
			<-s.raised
		}
		if got != step.want {
			t.Errorf("in second %d: raised is %t", step.second, got)
		}
	}
}
