// Package dnat is the kernel engine. It gives WireGuard a real TUN device, and has
// nftables or iptables forward what a Plan admits. [Compile] is pure and works on
// any system; an [Engine] needs Linux and CAP_NET_ADMIN.
//
// What the kernel cannot carry, and every refusal, is left to a userspace [Relay].
// An Engine runs from [New] until [Engine.Close].
package dnat

import (
	"net/netip"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Host is what a Ruleset depends on besides the Plan.
type Host struct {
	// Web holds the kernel listeners that take HTTP, one for each family that the TUN has.
	Web []netip.AddrPort
	// ForwardsIPv6 is set if the kernel does.
	ForwardsIPv6 bool
	// Local holds the host's own addresses.
	Local []netip.Addr
}

// The TUN's own addresses mean nothing elsewhere. The tailnet's stay off the host, so
// they can collide with no pod's, and no listener gets a packet by accident.
var (
	linkAddr4 = netip.MustParseAddr("169.254.116.115")
	linkAddr6 = netip.MustParseAddr("fd74:7361:7070::1")
)

// ExampleHost returns a dual-stack Host, for showing a Ruleset.
func ExampleHost() Host {
	const port = 1024
	return Host{Web: []netip.AddrPort{netip.AddrPortFrom(linkAddr4, port), netip.AddrPortFrom(linkAddr6, port)}, ForwardsIPv6: true}
}

func (h Host) forwards(addr netip.Addr) bool { return addr.Is4() || h.ForwardsIPv6 }

func (h Host) web(frontend netip.Addr) []netip.AddrPort {
	for i, listener := range h.Web {
		if listener.Addr().Is4() == frontend.Is4() {
			return h.Web[i : i+1]
		}
	}
	return nil
}

// backends returns those of f that the kernel can translate frontend to. With none,
// f is the relay's: NAT cannot add a header, remember a client, change family or reach the host itself.
func (h Host) backends(f *exposure.PlannedStream, pool *exposure.PlannedPool, frontend netip.Addr) (out []netip.AddrPort) {
	if f.ProxyProtocol != "" || pool.Affinity > 0 || len(f.Backends) > 1 || !h.forwards(frontend) {
		return nil
	}
	for _, backend := range pool.Addrs {
		if addr := backend.Addr(); addr.IsLoopback() || addr.Zone() != "" || slices.Contains(h.Local, addr) {
			return nil
		} else if addr.Is4() == frontend.Is4() {
			out = append(out, backend)
		}
	}
	return out
}

// targets returns where the kernel sends a new flow, or nothing if it is not the
// kernel's. Port 0 is the flow's own.
func (h Host) targets(v exposure.Verdict, dst netip.Addr) []netip.AddrPort {
	switch {
	case v.Action == exposure.Serve:
		return h.web(dst)
	case v.Action == exposure.Relay && v.Stream != nil:
		return h.backends(v.Stream, v.Pool, dst)
	case v.Action == exposure.Pass && v.Dst == dst && h.forwards(dst):
		return []netip.AddrPort{netip.AddrPortFrom(dst, 0)}
	}
	return nil
}
