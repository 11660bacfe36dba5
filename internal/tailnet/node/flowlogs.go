package node

import (
	"context"
	"time"

	"go.uber.org/zap"
	"tailscale.com/client/local"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// resumeAfterFlowLogs starts tsnet again once the tailnet no longer requires logs. tsnet
// stops itself when it hears that it does, and from then on does not listen to control.
func (n *Node) resumeAfterFlowLogs(ctx context.Context, client *local.Client) {
	for woken(ctx, n.stopped) {
		n.resume(ctx, client)
	}
}

// resume returns when tsnet is no longer stopped. It carries no traffic to find that out.
func (n *Node) resume(ctx context.Context, client *local.Client) {
	const tick = 200 * time.Millisecond
	backoff := retry.Backoff{Min: time.Second, Max: 20 * time.Second}
	var askAt time.Time
	for retry.Sleep(ctx, tick, nil) {
		switch s := n.latest(); {
		case !s.Stopped:
			return
		case !s.LogsRequired:
			n.internals.Load().ForgetLogsRequired()
			_, err := client.EditPrefs(ctx, &ipn.MaskedPrefs{WantRunningSet: true, Prefs: ipn.Prefs{WantRunning: true}})
			n.log.Debug("started tsnet again", zap.Error(err))
		case time.Now().After(askAt):
			n.internals.Load().PollWhileStopped()
			askAt = time.Now().Add(backoff.Next())
		}
	}
}
