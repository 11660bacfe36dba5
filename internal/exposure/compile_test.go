package exposure

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"
)

var self = netip.MustParseAddr("100.64.0.1")

// forward adds a Stream to the node's own Site.
func (s *Spec) forward(t *testing.T, field string, proto Protocol, port uint16, to string) {
	t.Helper()
	var endpoint Endpoint
	if err := endpoint.UnmarshalText([]byte(to)); err != nil {
		t.Fatal(err)
	}
	s.Expose(Site{Listeners: []Listener{Forward(from(field), proto, port, s.Pools.Add(endpoint), "")}})
}

func flowTo(addr netip.Addr, port uint16) Flow { return Flow{Dst: netip.AddrPortFrom(addr, port)} }

func from(field string) Origin { return Origin{Field: field} }

func TestCompile(t *testing.T) {
	var spec Spec
	spec.forward(t, "a", TCP, 80, "web:8080")
	spec.forward(t, "b", TCP, 80, "10.0.0.9:80")
	spec.forward(t, "c", TCP, 0, "10.0.0.7")
	spec.forward(t, "d", UDP, 53, "gone:53")
	spec.forward(t, "e", UDP, 54, "stale:53")
	spec.forward(t, "f", TCP, 1, "10.0.0.7:1")
	spec.Routes = []Route{{from("g"), prefixes("10.1.0.0/16")[0]}, {from("h"), prefixes("10.1.2.0/24")[0]}}
	addrs := func(texts ...string) (out []netip.Addr) {
		for _, text := range texts {
			out = append(out, netip.MustParseAddr(text))
		}
		return out
	}
	facts := Facts{
		Grants: Grants{Addrs: []netip.Addr{self}, AllowedIPs: prefixes("10.1.0.0/16", "10.9.0.0/16")},
		DNS: map[string]Answer{
			"web":   {Addrs: addrs("fd00::2", "0.0.0.0", "10.0.0.2")},
			"gone":  {Err: "no such host"},
			"stale": {Addrs: addrs("10.0.0.3"), Err: "timeout"},
		},
	}
	plan := Compile(spec, facts)
	want := `tcp/* -> 10.0.0.7 [serving]
tcp/80 -> web:8080 (10.0.0.2:8080, [fd00::2]:8080) [serving]
udp/53 -> gone:53 [no-backend]
udp/54 -> stale:53 (10.0.0.3:53) [serving]
route 10.1.2.0/24 [not-approved]
route 10.1.0.0/16 [serving]
PortReserved: f: Tailscale keeps TCP port 1 of the node's address for its peer API; use another port
PortConflict: b: tcp/80 is already taken by a; give each port one backend
BackendUnresolved: d: resolve gone: no such host; check the backend's name and the DNS server
BackendStale: e: resolve stale: timeout, so its last known addresses are in use; check the DNS server
RouteNotApproved: h: the tailnet has not granted route 10.1.2.0/24 to this node; approve it in the admin console or with autoApprovers; if another router is primary for it, this one is on standby
`
	if diff := cmp.Diff(want, plan.String()); diff != "" {
		t.Error(diff)
	}
	if !plan.Equal(Compile(spec, facts)) || plan.Equal(Compile(spec, Facts{})) {
		t.Error("Equal does not follow the inputs")
	}
	for dst, want := range map[uint16]string{80: "a", 81: "c"} {
		if v := plan.Lookup(TCP, flowTo(self, dst)); v.Action != Relay || v.Stream.Origin.Field != want {
			t.Errorf("port %d: %+v, want forward %s", dst, v, want)
		}
	}
	if v := plan.Lookup(UDP, flowTo(self, 80)); v.Admitted() {
		t.Error("a TCP forward admitted UDP")
	}
}

func routePlan(routes, granted []netip.Prefix) *Plan {
	var spec Spec
	for _, p := range routes {
		spec.Routes = append(spec.Routes, Route{Prefix: p})
	}
	return Compile(spec, Facts{Grants: Grants{Addrs: []netip.Addr{self}, AllowedIPs: granted}})
}

func TestRoutes(t *testing.T) {
	granted := prefixes("0.0.0.0/0", "::/0", "10.1.0.0/16", "fd7a:115c:a1e0:b1a:0:7::/96", "fd00::/8", "10.9.0.0/16")
	plan := routePlan(append(prefixes("10.2.0.0/16", "203.0.113.0/24"), granted[:5]...), granted)
	for dst, want := range map[string]FlowAction{
		"10.1.0.1": Pass, "198.51.100.1": Pass, "2001:db8::1": Pass, "fd7a:115c:a1e0:b1a:0:7:a00:1": Pass,
		"10.2.0.1": Hold, "203.0.113.1": Hold,
		"10.9.0.1": Refuse, "192.168.0.1": Refuse, "100.64.0.9": Refuse, "100.64.0.1": Refuse, "fd7a:115c:a1e0:b1a:0:8:a00:1": Refuse,
		"127.0.0.1": Forbid, "0.0.0.0": Forbid, "169.254.169.254": Forbid, "::1": Forbid, "::": Forbid, "::ffff:127.0.0.1": Forbid,
		"fe80::1": Forbid, "fd00:ec2::254": Forbid, "fd7a:115c:a1e0:b1a:0:7:7f00:1": Forbid, "fd7a:115c:a1e0:b1a:0:7::": Forbid,
	} {
		if got := plan.Lookup(TCP, flowTo(netip.MustParseAddr(dst), 80)); got.Action != want {
			t.Errorf("%s: action %d, want %d", dst, got.Action, want)
		}
	}
	if got := plan.LookupPing(netip.MustParseAddr("fd7a:115c:a1e0:b1a:0:7:a00:1")).Dst; got != netip.MustParseAddr("10.0.0.1") {
		t.Errorf("4via6 leads to %s", got)
	}
}

func TestOnlyNamedAndGrantedRoutesPass(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{rapid.SampledFrom([]byte{10, 11, 126, 127, 169}).Draw(t, "a"), rapid.ByteRange(252, 255).Draw(t, "b"), 0, 1})
	})
	prefix := rapid.Custom(func(t *rapid.T) netip.Prefix {
		return netip.PrefixFrom(addr.Draw(t, "addr"), rapid.SampledFrom([]int{1, 7, 8, 15, 16}).Draw(t, "bits")).Masked()
	})
	rapid.Check(t, func(t *rapid.T) {
		routes, granted, dst := rapid.SliceOf(prefix).Draw(t, "routes"), rapid.SliceOf(prefix).Draw(t, "granted"), addr.Draw(t, "dst")
		want := false
		for _, r := range routes {
			for _, g := range granted {
				want = want || r == g && r.Contains(dst) && !dst.IsLoopback() && !dst.IsLinkLocalUnicast()
			}
		}
		if got := routePlan(routes, granted).Lookup(UDP, flowTo(dst, 1)).Admitted(); got != want {
			t.Fatalf("admitted = %v, want %v", got, want)
		}
	})
}
