package stockcli

import (
	"strings"
	"testing"
	"time"

	"tailscale.com/ipn/ipnstate"
)

// The tests in e2e compare with the stock command. These are the states that their tailnet does not reach.
func TestActivity(t *testing.T) {
	ago := func(d time.Duration) time.Time { return time.Now().Add(-d) }
	for want, peer := range map[string]*ipnstate.PeerStatus{
		"-":                                          {Online: true},
		"offline, last seen 1m ago":                  {LastSeen: ago(time.Second)},
		"offline, last seen 2d ago":                  {LastSeen: ago(50 * time.Hour)},
		"idle; offers exit node":                     {Online: true, ExitNodeOption: true},
		"idle; offline, tx 1 rx 0":                   {TxBytes: 1},
		`active; exit node; relay "fra"`:             {Online: true, Active: true, ExitNode: true, Relay: "fra"},
		"active; peer-relay 192.0.2.1:7:vni:1":       {Online: true, Active: true, Relay: "fra", PeerRelay: "192.0.2.1:7:vni:1"},
		"idle; exit node; offline, last seen 3h ago": {ExitNode: true, LastSeen: ago(200 * time.Minute)},
	} {
		if got := activity(peer); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAPeersTextStaysText(t *testing.T) {
	var out strings.Builder
	command := Command{Stdout: &out}
	err := command.printTable(&ipnstate.Status{Self: &ipnstate.PeerStatus{DNSName: "a\nb.", OS: "\x1b[2J\t"}}, true, false)
	if got := out.String(); err != nil || !strings.Contains(got, `a\u000ab`) || !strings.Contains(got, `\u001b[2J\u0009`) {
		t.Errorf("got %q, %v", got, err)
	}
}
