package upstream

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"tailscale.com/tailcfg"
)

func TestWithheldPongsLeaveOnlyTheRelayUntilTheyResume(t *testing.T) {
	t.Parallel()
	var isWithheld atomic.Bool
	ext, network := startNode(t, Hooks{WithholdsPongs: isWithheld.Load})
	t.Cleanup(func() { isWithheld.Store(false) })
	client, _ := joinPeer(t, ext, network)
	api, err := client.Server.LocalClient()
	must(t, err)
	ping := func() (path string, isAnswered bool) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		pong, err := api.Ping(ctx, ext.Self().Addresses().At(0).Addr(), tailcfg.PingDisco)
		if err != nil || pong.Err != "" {
			return "", false
		}
		return pong.Endpoint, true
	}
	awaitCondition(t, "the peer knows where to probe", func() bool {
		status, err := api.WhoIs(t.Context(), ext.Self().Addresses().At(0).Addr().String())
		return err == nil && len(status.Node.Endpoints) > 0
	})
	isWithheld.Store(true)
	answers := 0
	awaitCondition(t, "the relay brings answers", func() bool {
		path, isAnswered := ping()
		if path != "" {
			t.Fatalf("the node has confirmed the path %s", path)
		}
		if isAnswered {
			answers++
		}
		return answers == 10
	})
	isWithheld.Store(false)
	awaitCondition(t, "a direct path is confirmed", func() bool {
		path, _ := ping()
		return path != ""
	})
}
