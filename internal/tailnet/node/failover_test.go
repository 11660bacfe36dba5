package node

import (
	"net/netip"
	"testing"
	"time"

	"tailscale.com/tailcfg"
)

func TestControlNeedNotRepeatThePaths(t *testing.T) {
	ours := []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:41641")}
	stale := []netip.AddrPort{netip.MustParseAddrPort("192.0.2.9:41641")}
	for title, c := range map[string]struct {
		self *tailcfg.Node
		age  time.Duration
		want bool
	}{
		"no map yet":                   {nil, time.Minute, false},
		"both repeated":                {&tailcfg.Node{HomeDERP: 1, Endpoints: ours}, 0, true},
		"only the endpoints repeated":  {&tailcfg.Node{Endpoints: ours}, 0, true},
		"nothing repeated yet":         {&tailcfg.Node{Endpoints: stale}, time.Second, false},
		"nothing ever repeated":        {&tailcfg.Node{Endpoints: stale}, 3 * time.Second, true},
		"the last process's, repeated": {&tailcfg.Node{HomeDERP: 1, Endpoints: stale}, 3 * time.Second, false},
	} {
		if got := controlKnowsPaths(c.self.View(), ours, c.age); got != c.want {
			t.Errorf("%s: got %t, want %t", title, got, c.want)
		}
	}
}
