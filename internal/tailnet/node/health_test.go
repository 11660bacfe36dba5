package node

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"tailscale.com/health"
)

func TestOnlyLastingWarningsAreReported(t *testing.T) {
	state := func(codes ...health.WarnableCode) *health.State {
		s := &health.State{Warnings: map[health.WarnableCode]health.UnhealthyState{}}
		for _, code := range codes {
			s.Warnings[code] = health.UnhealthyState{Text: string(code) + strings.Repeat("é", 1000)}
		}
		return s
	}
	var flood []health.WarnableCode
	for i := range 100 {
		flood = append(flood, health.WarnableCode(fmt.Sprint("control-health.", i)))
	}
	w, now := warnings{redact: new(redactor).redact}, time.Now()
	for i, step := range []struct {
		state *health.State
		want  int
	}{
		{state("a", "ip-forwarding-off"), 0},
		{state("b", "ip-forwarding-off"), 0},
		{state("a", "b", "ip-forwarding-off"), 1},
		{state(), 0},
		{state(flood...), 0},
		{state(flood...), maxWarnings},
	} {
		now = now.Add(warningGrace)
		got := w.lasting(step.state, now)
		if len(got) != step.want || len(got) > 0 && len(got[0].Message) > maxWarningLength+3 {
			t.Errorf("step %d: got %v, want %d short problems", i, got, step.want)
		}
	}
}

func TestTagsAreNeverDroppedOnHostedTailscale(t *testing.T) {
	n := New(Config{Credentials: Credentials{AuthKey: hush}}, zap.NewNop(), Hooks{})
	for controlURL, want := range map[string]bool{
		"": false, "https://controlplane.tailscale.com": false, "https://login.tailscale.com/": false,
		"https://headscale.example.com": true,
	} {
		n.controlURL.Store(&controlURL)
		if got := n.mendsByDroppingTags("requested tags [tag:a] are invalid or not permitted"); got != want {
			t.Errorf("%q: got %v", controlURL, got)
		}
	}
}
