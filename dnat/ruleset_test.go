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

func backend(port uint16, addrs ...string) (b exposure.Backend) {
	for _, addr := range addrs {
		b = append(b, exposure.Endpoint{Host: exposure.Host{Addr: netip.MustParseAddr(addr)}, Port: port})
	}
	return b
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

	for name, spec := range map[string]exposure.Spec{
		"forwards": {Forwards: []exposure.Forward{
			{Protocol: exposure.TCP, Backend: backend(0, "10.7.0.3")},
			{Protocol: exposure.UDP, Backend: backend(0, "10.7.0.3")},
			{Protocol: exposure.UDP, Port: 53, Backend: backend(5353, "10.7.0.4", "10.7.0.5", "10.7.0.6", "fd07::4")},
			// These three are the relay's.
			{Protocol: exposure.TCP, Port: 25, Backend: backend(25, "10.7.0.4"), ProxyProtocol: exposure.ProxyV2},
			{Protocol: exposure.TCP, Port: 26, Backend: backend(25, "127.0.0.1")},
			{Protocol: exposure.TCP, Port: 27, Backend: backend(25, "10.7.0.2")},
		}},
		"routes": {
			Forwards: []exposure.Forward{
				{VIP: granted, Protocol: exposure.TCP, Port: 80, Backend: backend(80, "10.7.0.3")},
				{VIP: withheld, Protocol: exposure.TCP, Port: 80, Backend: backend(80, "10.7.0.4")},
			},
			Routes: append(exposure.ExitRoutes(exposure.Origin{}), exposure.Route{Prefix: prefix("10.7.0.0/24")}, exposure.Route{Prefix: prefix("203.0.113.0/24")}),
		},
	} {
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
