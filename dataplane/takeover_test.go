package dataplane

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestARemovedExposuresFlowsEndWhoeverTakesThePort(t *testing.T) {
	backend := serve(t, echo)
	owned := func(object string, port uint16) forwarded {
		return forwarded{object, exposure.TCP, port, []netip.AddrPort{backend}}
	}
	for name, c := range map[string]struct {
		first forwarded
		next  []forwarded
		reset bool
	}{
		"a wildcard":       {owned("service/a", 80), []forwarded{owned("service/a", 0)}, true},
		"another Service":  {owned("service/a", 80), []forwarded{owned("service/b", 80)}, true},
		"a new backend":    {owned("service/a", 80), []forwarded{{"service/a", exposure.TCP, 80, []netip.AddrPort{deadPort(t)}}}, false},
		"an added Service": {owned("connector/a", 0), []forwarded{owned("connector/a", 0), owned("service/b", 80)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWire(t)
			w.expose(c.first)
			conn, err := w.dialPort(80)
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			w.expose(c.next...)
			if !c.reset {
				_, err = conn.Write([]byte("x"))
			}
			if err == nil {
				_, err = conn.Read(make([]byte, 1))
			}
			if wasReset := err != nil && strings.Contains(err.Error(), "reset"); wasReset != c.reset || !c.reset && err != nil {
				t.Errorf("the open flow got %v", err)
			}
		})
	}
}
