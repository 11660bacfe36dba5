package exposure

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"
)

func TestCacheAgreesWithCompile(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{10, 0, 0, rapid.ByteRange(1, 3).Draw(t, "host")})
	})
	endpoint := rapid.OneOf(
		rapid.Map(addr, func(a netip.Addr) Endpoint { return Endpoint{Host{Addr: a}, 80} }), rapid.Just(Endpoint{Host{Name: "db"}, 80}))
	rapid.Check(t, func(t *rapid.T) {
		var spec Spec
		spec.Expose(webSite, VIP{Service: "svc:web"})
		spec.Expose(Site{Listeners: ForwardAll(from("all"), "other", "")})
		spec.Expose(port80)
		var cache Cache
		for range 10 {
			spec.Pools = Pools{}
			for _, id := range []PoolID{"web", "other"} {
				spec.Pools[id] = Pool{Endpoints: rapid.SliceOfN(endpoint, 0, 2).Draw(t, "endpoints")}
			}
			facts := Facts{Grants: Grants{Addrs: []netip.Addr{self}}, DNS: map[string]Answer{
				"db": {Addrs: rapid.SliceOfN(addr, 0, 2).Draw(t, "answer"), Err: rapid.SampledFrom([]string{"", "", "timeout"}).Draw(t, "error")},
			}}
			if got, want := cache.Compile(spec, facts), Compile(spec, facts); got.String() != want.String() || got.Serves() != want.Serves() {
				t.Fatalf("the cache gives\n%s\nand Compile\n%s", got, want)
			}
			if first := cache.Compile(spec, facts); cache.Compile(spec, facts) != first {
				t.Fatal("the same inputs gave another Plan")
			}
		}
	})
}

func TestACureSurvivesASemicolonInTheUsersText(t *testing.T) {
	_, err := ParseRulePath("a; b", Prefix)
	if p := ProblemFrom(Origin{}, InvalidIngress, err); p.Message != `"a; b" does not start with a slash` || p.Cure != "write /a; b" {
		t.Errorf("got the message %q and the cure %q", p.Message, p.Cure)
	}
}
