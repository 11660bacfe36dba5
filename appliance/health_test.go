package appliance

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const day = 24 * time.Hour

// awaitWell waits until it is ready with no Problem.
func (r *rig) awaitWell() {
	r.t.Helper()
	eventually(r.t, "all is well", func() bool {
		v := r.fleet.snapshot()
		return v.Ready && len(v.Problems) == 0
	})
}

// wantNever fails if a Problem with one of the reasons has been logged.
func (r *rig) wantNever(reasons ...exposure.Reason) {
	r.t.Helper()
	for _, reason := range reasons {
		if logged := r.logs.FilterField(zap.String("reason", string(reason))).All(); len(logged) > 0 {
			r.t.Errorf("it reported %s: %s", reason, logged[0].Message)
		}
	}
}

func (r *rig) wantTimestamp(series string, want time.Time) {
	r.t.Helper()
	line := fmt.Sprintf("\n%s %v\n", series, float64(max(want.Unix(), 0)))
	if _, body := r.adminPage("/metrics", ""); !strings.Contains(body, line) {
		r.t.Errorf("the metrics lack %q", line)
	}
}

func TestFlowLogsStopTheNodeOnlyWhileTheyAreOn(t *testing.T) {
	t.Parallel()
	network, keys := startTailnet(t, tailnet.Options{}), startKeyAPI(t)
	admin, cfg := tailnet.NewAdmin(network), configFor(t, network)
	keys.use(&cfg)
	recovers := func(r *rig) {
		t.Helper()
		r.awaitProblem(exposure.LogsRequired)
		if r.fleet.snapshot().Ready {
			t.Error("it is ready while logs are required")
		}
		admin.SetFlowLogs(false)
		r.awaitWell()
		r.wantNever(exposure.LoginFailed, exposure.NeedsLogin, exposure.ControlUnreachable)
	}
	admin.SetFlowLogs(true)
	r := start(t, cfg)
	recovers(r) // from its first login
	admin.SetFlowLogs(true)
	recovers(r) // as it runs

	admin.SetFlowLogs(true)
	r.awaitProblem(exposure.LogsRequired)
	must(t, r.stop())
	r = start(t, cfg)
	recovers(r) // after a restart

	admin.SetFlowLogs(true)
	r.awaitProblem(exposure.LogsRequired)
	must(t, r.stop())
	admin.SetFlowLogs(false)
	start(t, cfg).awaitWell()
	if nodes, minted := network.Control.NumNodes(), keys.minted.Load(); nodes != 1 || minted != 1 {
		t.Errorf("it took %d nodes and %d keys", nodes, minted)
	}
}

func TestLockedOutUntilSigned(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	admin, cfg := tailnet.NewAdmin(network), configFor(t, network)
	must(t, admin.EnableLock())
	r := start(t, cfg)
	for range 2 {
		p := r.awaitProblem(exposure.LockedOut)
		ready, _ := r.adminPage("/readyz", "")
		healthy, _ := r.adminPage("/healthz", "")
		if ready != http.StatusServiceUnavailable || healthy != http.StatusOK {
			t.Errorf("/readyz answers %d, and /healthz %d", ready, healthy)
		}
		must(t, admin.Sign(p.Cure))
		r.awaitWell()
		admin.Unsign(network.Node(exposure.DefaultHostname).Key)
	}
	before := r.awaitProblem(exposure.LockedOut)
	must(t, r.stop())
	if after := start(t, cfg).awaitProblem(exposure.LockedOut); after != before {
		t.Errorf("a restart changed %s to %s", before, after)
	}
}

func TestWarningsOfControlArePassedOn(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	cfg := configFor(t, network)
	cfg.Node.Credentials.AuthKey = "plainkey"
	// With a route, tsnet warns on a host that does not forward.
	cfg.Sources = []Source{Fixed(exposure.Spec{Node: exposure.Node{Routes: []exposure.Route{{Prefix: netip.MustParsePrefix("192.0.2.0/24")}}}})}
	r := start(t, cfg)
	r.awaitReady()
	node := network.Node(exposure.DefaultHostname)
	send := func(message *tailcfg.DisplayMessage) {
		eventually(t, "the node polls", func() bool {
			return network.Control.AddRawMapResponse(node.Key, &tailcfg.MapResponse{
				DisplayMessages: map[tailcfg.DisplayMessageID]*tailcfg.DisplayMessage{"trial": message},
			})
		})
	}
	send(&tailcfg.DisplayMessage{Title: "Trial ends", Text: "plainkey\nsee https://login.example.com/a/1234"})
	if p := r.awaitProblem(exposure.TailnetWarning); p.Message != "Trial ends: [redacted] see [redacted]" || !r.fleet.snapshot().Ready {
		t.Errorf("it reports %s, and ready is %v", p, r.fleet.snapshot().Ready)
	}
	send(nil)
	eventually(t, "the warning has gone", func() bool {
		_, reported := r.problem(exposure.TailnetWarning)
		return !reported
	})
}

func TestKeyExpiryIsAnnounced(t *testing.T) {
	t.Parallel()
	const metric = "tsappliance_node_key_expiry_timestamp_seconds"
	network := startTailnet(t, tailnet.Options{})
	admin := tailnet.NewAdmin(network)
	r := start(t, configFor(t, network))
	r.awaitWell()
	r.wantTimestamp(metric, time.Time{})

	admin.SetKeyLifetime(14*day + 2*time.Second) // so that only time brings the warning
	if p := r.awaitProblem(exposure.KeyExpiring); !p.Warning || !r.fleet.snapshot().Ready {
		t.Errorf("it reports %+v, and ready is %v", p, r.fleet.snapshot().Ready)
	}
	r.wantTimestamp(metric, network.Node(exposure.DefaultHostname).KeyExpiry.Round(time.Second))
	admin.SetKeyLifetime(180 * day)
	r.awaitWell()
}
