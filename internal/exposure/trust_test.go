package exposure

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestWhatTheAPIMayName(t *testing.T) {
	const forbidden = `127.0.0.1 127.255.0.3 0.0.0.0 0.1.2.3 169.254.169.254 169.254.170.2 224.0.0.1 255.255.255.255
		100.100.100.200 168.63.129.16 192.0.0.192 :: ::1 ::1%lo fe80::1 fe80::a9fe:a9fe%eth0 febf::1 ff02::1
		fd00:ec2::254 fd00:ec2::254%eth0 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1
		::ffff:127.0.0.1 ::ffff:0.0.0.0 ::ffff:169.254.169.254%eth0 ::ffff:100.100.100.200 ::127.0.0.1 ::ffff:0:7f00:1
		64:ff9b::127.0.0.1 64:ff9b:: 64:ff9b::169.254.169.254 64:ff9b::168.63.129.16%eth0 64:ff9b:1::169.254.169.254
		64:ff9b:1:0:a9:fea9:fe00:0 64:ff9b:1:a9:fe:a9fe:: 64:ff9b:1:7f00:0:100:: 2002:a9fe:a9fe::1 fd7a:115c:a1e0:b1a:0:7:7f00:1`
	const allowed = `10.0.0.7 192.168.1.1 100.64.0.1 100.100.100.199 192.0.2.1 169.253.0.1 fd00::7 fd00:ec2::1 2001:db8::7f00:1
		::ffff:10.0.0.7 64:ff9b::192.0.2.1 64:ff9b:1::192.0.2.1 64:ff9b:1:0:c0:2:e100:0 2002:c000:201::1`
	for list, want := range map[string]bool{forbidden: false, allowed: true} {
		for _, text := range strings.Fields(list) {
			addr := netip.MustParseAddr(text)
			if ByAPI.MayName(addr) != want || !ByFile.MayName(addr) || !ByAdmin.MayName(addr) {
				t.Errorf("%s: the API may name it: %t, want %t", addr, ByAPI.MayName(addr), want)
			}
		}
	}
}

func TestAPoolKeepsOnlyWhatItsAuthorMayName(t *testing.T) {
	addr := netip.MustParseAddr
	dns := map[string]Answer{
		"localhost": {Addrs: []netip.Addr{addr("127.0.0.1"), addr("::1")}},
		"mixed":     {Addrs: []netip.Addr{addr("10.0.0.7"), addr("169.254.169.254")}},
		"self":      {Addrs: []netip.Addr{addr("10.0.0.1")}},
		"front":     {Addrs: []netip.Addr{addr("10.96.0.9")}},
	}
	endpoint := func(text string) Endpoint {
		e, err := ParseEndpoint(text)
		if err != nil {
			t.Fatal(err)
		}
		return e
	}
	for _, c := range []struct {
		author      Author
		backend     string
		addresses   int
		hasAProblem bool
	}{
		{ByAPI, "localhost:80", 0, true}, {ByFile, "localhost:80", 2, false}, {ByAPI, "mixed:80", 1, true},
		{ByFile, "localhost:9002", 0, true}, {ByFile, "127.9.9.9:9002", 0, true}, {ByAdmin, "localhost:9002", 2, false},
		{ByFile, "self:9002", 0, true}, {ByAPI, "10.0.0.1:9002", 0, true}, {ByAPI, "self:80", 1, false},
		{ByAPI, "10.96.0.9:80", 0, true}, {ByAPI, "front:80", 0, true}, {ByAPI, "front:81", 1, false},
		{ByAPI, "10.0.0.7:9002", 1, false},
	} {
		var spec Spec
		spec.Pools.Set("pods", Pool{Author: ByAPI, ClusterIP: endpoint("10.96.0.9:80"), Endpoints: []Endpoint{endpoint("10.0.0.1:9002")}})
		id := spec.Pools.AddBy(c.author, endpoint(c.backend))
		spec.Expose(Site{Listeners: []Listener{Forward(Origin{Object: "service/a/b"}, TCP, 80, id, "")}})
		own := AdminAddrs(spec.Pools.Suspects(9002), dns, func(a netip.Addr) bool { return a == addr("10.0.0.1") })
		plan := Compile(spec, Facts{DNS: dns, AdminPort: 9002, AdminAddrs: own})
		reported := slices.ContainsFunc(plan.Problems, func(p Problem) bool { return p.Reason == BackendForbidden })
		if got := plan.Pools[id].Addrs; len(got) != c.addresses || reported != c.hasAProblem {
			t.Errorf("%s by author %d leads to %v, with the problems %v", c.backend, c.author, got, plan.Problems)
		}
	}
}

func TestANameThatTurnsToLoopbackLosesItsAddress(t *testing.T) {
	var spec Spec
	var cache Cache
	id := spec.Pools.AddBy(ByAPI, Endpoint{Host{Name: "app"}, 80})
	spec.Expose(Site{Listeners: []Listener{Forward(Origin{}, TCP, 80, id, "")}})
	for i, text := range []string{"10.0.0.7", "127.0.0.1", "10.0.0.8"} {
		plan := cache.Compile(spec, Facts{DNS: map[string]Answer{"app": {Addrs: []netip.Addr{netip.MustParseAddr(text)}}}})
		if got := plan.Pools[id].Addrs; len(got) != 1-i%2 {
			t.Errorf("with the answer %s it leads to %v", text, got)
		}
	}
}
