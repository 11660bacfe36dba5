package dnat

import (
	"flag"
	"net/netip"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func forwardTo(pools *exposure.Pools, proto exposure.Protocol, port, to uint16, addrs ...string) exposure.Listener {
	var endpoints []exposure.Endpoint
	for _, addr := range addrs {
		endpoints = append(endpoints, exposure.EndpointAt(netip.AddrPortFrom(netip.MustParseAddr(addr), to)))
	}
	return exposure.Forward(exposure.Origin{}, proto, port, pools.Add(endpoints...), "")
}

func TestCompile(t *testing.T) {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	granted, withheld := exposure.VIP{Addr: addr("10.99.0.1")}, exposure.VIP{Addr: addr("10.99.0.2")}
	facts := exposure.Facts{Grants: exposure.Grants{
		Addrs:      []netip.Addr{addr("100.64.0.1"), addr("fd7a:115c:a1e0::1")},
		AllowedIPs: []netip.Prefix{prefix("10.99.0.1/32"), prefix("10.7.0.0/24"), prefix("0.0.0.0/0"), prefix("::/0")},
	}}
	host := ExampleHost()
	host.Local = []netip.Addr{addr("10.7.0.2")}

	var forwards, routes exposure.Spec
	withHeader := forwardTo(&forwards.Pools, exposure.TCP, 25, 25, "10.7.0.4")
	withHeader.Streams[0].ProxyProtocol = exposure.ProxyV2
	forwards.Expose(exposure.Site{Listeners: []exposure.Listener{
		forwardTo(&forwards.Pools, exposure.TCP, 0, 0, "10.7.0.3"),
		forwardTo(&forwards.Pools, exposure.UDP, 0, 0, "10.7.0.3"),
		forwardTo(&forwards.Pools, exposure.UDP, 53, 5353, "10.7.0.4", "10.7.0.5", "10.7.0.6", "fd07::4"),
		// These three are the relay's.
		withHeader,
		forwardTo(&forwards.Pools, exposure.TCP, 26, 25, "127.0.0.1"),
		forwardTo(&forwards.Pools, exposure.TCP, 27, 25, "10.7.0.2"),
	}})
	routes.Expose(exposure.Site{Listeners: []exposure.Listener{forwardTo(&routes.Pools, exposure.TCP, 80, 80, "10.7.0.3")}}, granted)
	routes.Expose(exposure.Site{Listeners: []exposure.Listener{forwardTo(&routes.Pools, exposure.TCP, 80, 80, "10.7.0.4")}}, withheld)
	routes.Routes = append(exposure.ExitRoutes(exposure.Origin{}), exposure.Route{Prefix: prefix("10.7.0.0/24")}, exposure.Route{Prefix: prefix("203.0.113.0/24")})

	for name, spec := range map[string]exposure.Spec{"forwards": forwards, "routes": routes} {
		t.Run(name, func(t *testing.T) {
			path, got := "testdata/"+name+".nft", Compile(exposure.Compile(spec, facts), host).String()
			if *update {
				if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			want, err := os.ReadFile(path)
			if diff := cmp.Diff(string(want), got); err != nil || diff != "" {
				t.Errorf("%s: %v (-want +got):\n%s", path, err, diff)
			}
		})
	}
}
