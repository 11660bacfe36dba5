package node

import (
	"context"
	"testing"
	"time"

	"tailscale.com/tailcfg"
)

func TestAPeerWhoseArrivalControlLostIsStillServed(t *testing.T) {
	server, network := startNode(t)
	awaitCondition(t, "control knows the node's relay", func() bool { return network.Node("pinned").HomeDERP != 0 })
	awaitCondition(t, "control is heard", server.internals.Load().hearsControl)
	network.SilenceOpenStreams()

	client := joinNode(t, network, "newcomer").internals.Load()
	if server.internals.Load().knowsPeer(network.Node("newcomer").Key) {
		t.Fatal("the update was not lost")
	}
	awaitCondition(t, "the newcomer gets an answer", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		result, err := client.localBackend.Ping(ctx, server.State().Grants.Addrs[0], tailcfg.PingTSMP, 0)
		return err == nil && result.Err == ""
	})
}
