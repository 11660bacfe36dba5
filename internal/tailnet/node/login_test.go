package node

import (
	"testing"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestWhenALoginIsStarted(t *testing.T) {
	asked, named := ipn.NeedsLogin.String(), exposure.Grants{FQDN: "web.tail.ts.net"}
	for name, c := range map[string]struct {
		view view
		// want is for no credentials, an unused key and one that tsnet holds.
		want [3]bool
	}{
		"running":                 {view{backend: ipn.Running.String(), rejected: "earlier"}, [3]bool{}},
		"awaiting approval":       {view{backend: ipn.NeedsMachineAuth.String()}, [3]bool{}},
		"control is away":         {view{backend: ipn.NoState.String()}, [3]bool{}},
		"stopped for flow logs":   {view{backend: asked, standing: standing{stopped: true}}, [3]bool{}},
		"new":                     {view{backend: asked}, [3]bool{false, true, false}},
		"key refused":             {view{backend: asked, rejected: "no"}, [3]bool{false, true, true}},
		"no key minted":           {view{backend: ipn.NoState.String(), noKey: "no"}, [3]bool{false, true, true}},
		"expired":                 {view{backend: asked, grants: named}, [3]bool{true, true, true}},
		"expired, with a URL":     {view{backend: asked, grants: named, authURL: "u"}, [3]bool{false, true, true}},
		"deleted while it runs":   {view{backend: ipn.Running.String(), deleted: true}, [3]bool{true, true, true}},
		"deleted while it's idle": {view{deleted: true, standing: standing{stopped: true}}, [3]bool{true, true, true}},
	} {
		without, with := new(Node), &Node{cfg: Config{Credentials: Credentials{AuthKey: "key"}}}
		got := [3]bool{without.needsLogin(c.view, false), with.needsLogin(c.view, false), with.needsLogin(c.view, true)}
		if got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
