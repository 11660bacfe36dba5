package node

import (
	"testing"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func TestWhenALoginIsStarted(t *testing.T) {
	asked, named := ipn.NeedsLogin.String(), exposure.Grants{FQDN: "web.tail.ts.net"}
	for name, c := range map[string]struct {
		seen observed
		// want is for no credentials, an unused key and one that tsnet holds.
		want [3]bool
	}{
		"running":                 {observed{backend: ipn.Running.String(), rejected: "earlier"}, [3]bool{}},
		"awaiting approval":       {observed{backend: ipn.NeedsMachineAuth.String()}, [3]bool{}},
		"control is away":         {observed{backend: ipn.NoState.String()}, [3]bool{}},
		"stopped for flow logs":   {observed{backend: asked, Details: upstream.Details{Stopped: true}}, [3]bool{}},
		"new":                     {observed{backend: asked}, [3]bool{false, true, false}},
		"key refused":             {observed{backend: asked, rejected: "no"}, [3]bool{false, true, true}},
		"no key minted":           {observed{backend: ipn.NoState.String(), noKey: "no"}, [3]bool{false, true, true}},
		"expired":                 {observed{backend: asked, grants: named}, [3]bool{true, true, true}},
		"expired, with a URL":     {observed{backend: asked, grants: named, authURL: "u"}, [3]bool{false, true, true}},
		"deleted while it runs":   {observed{backend: ipn.Running.String(), deleted: true}, [3]bool{true, true, true}},
		"deleted while it's idle": {observed{deleted: true, Details: upstream.Details{Stopped: true}}, [3]bool{true, true, true}},
	} {
		without, with := new(Node), &Node{cfg: Config{Credentials: Credentials{AuthKey: "key"}}}
		got := [3]bool{without.needsLogin(c.seen, false), with.needsLogin(c.seen, false), with.needsLogin(c.seen, true)}
		if got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
