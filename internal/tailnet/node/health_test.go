package node

import (
	"errors"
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

func TestOnlyControlsOwnAnswerMeansDeleted(t *testing.T) {
	for text, want := range map[string]bool{
		"PollNetMap: initial fetch failed 404: node not found":       true,
		"PollNetMap: initial fetch failed 400: node not found":       true,
		"PollNetMap: initial fetch failed 500: node not found":       false,
		"PollNetMap: initial fetch failed 404: 404 page not found":   false,
		"fetch control key: 404: the balancer's node not found page": false,
		"PollNetMap: dial tcp: connection refused":                   false,
	} {
		if got := saysUnknown(pollFailed, "Received error: %v", []any{errors.New(text)}); got != want {
			t.Errorf("%s: got %v", text, got)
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
