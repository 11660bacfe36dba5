package backend

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func hosts(count int) (addrs []netip.AddrPort) {
	for i := range count {
		addrs = append(addrs, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 80))
	}
	return addrs
}

func TestAClientKeepsItsEndpoint(t *testing.T) {
	pool := &exposure.PlannedPool{Pool: exposure.Pool{Affinity: time.Hour}}
	var d, replica Dialer
	used := map[netip.AddrPort]bool{}
	for _, from := range hosts(100) {
		first := d.Order(pool, hosts(4), from.Addr())[0]
		used[first] = true
		if other := replica.Order(pool, hosts(4), from.Addr())[0]; other != first {
			t.Errorf("one replica sends %s to %s, and another to %s", from.Addr(), first, other)
		}
		if later := d.Order(pool, hosts(8), from.Addr())[0]; later != first {
			t.Errorf("further endpoints moved %s from %s to %s", from.Addr(), first, later)
		}
		d.Failed(first, syscall.ECONNREFUSED)
		if d.Order(pool, hosts(8), from.Addr())[0] == first {
			t.Errorf("%s stays on an endpoint that has failed", from.Addr())
		}
		d.Health().Answered(first)
	}
	if len(used) != 4 {
		t.Errorf("100 clients use %d of 4 endpoints", len(used))
	}
}

func TestANameIsReachedInOneFamily(t *testing.T) {
	v4, v6 := netip.MustParseAddrPort("127.0.0.1:80"), netip.MustParseAddrPort("[::1]:80")
	var d Dialer
	for _, want := range []netip.AddrPort{v4, v6} {
		for range 50 {
			if got := d.Order(&exposure.PlannedPool{Named: true}, []netip.AddrPort{v4, v6}, netip.Addr{})[0]; got != want {
				t.Fatalf("%s comes first, not %s", got, want)
			}
		}
		d.Failed(v4, syscall.ECONNREFUSED)
	}
}
