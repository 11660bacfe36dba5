package exposure

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

var (
	ownAddr, vipAddr = netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("100.64.9.1")
	onePool          = Pools{"web": {Endpoints: []Endpoint{EndpointAt(netip.MustParseAddrPort("10.0.0.7:80"))}}}
	port80           = Site{Listeners: []Listener{Forward(Origin{}, TCP, 80, "web", "")}}
	webSite          = Site{
		Listeners:    []Listener{{Port: 443, Kind: KindHTTPS, Rules: []Rule{{Match: Match{Kind: Default}, Action: ProxyTo(Backend{Pool: "web"})}}}},
		Certificates: []Certificate{{Host: NodeHost}},
	}
)

func TestPlainVIPNeedsItsOwnPrefix(t *testing.T) {
	spec := Spec{Pools: onePool}
	spec.Routes = append(ExitRoutes(Origin{}), Route{Prefix: netip.MustParsePrefix("100.64.9.0/24")})
	spec.Expose(port80, VIP{Addr: vipAddr})
	for name, c := range map[string]struct {
		allowed         []netip.Prefix
		withdrawn       bool
		exposed, closed FlowAction
	}{
		"nothing":        {nil, false, Hold, Hold},
		"wider prefixes": {prefixes("100.64.9.0/24", "0.0.0.0/0"), false, Hold, Hold},
		"its own":        {prefixes("100.64.9.1/32", "100.64.9.0/24", "100.64.8.1/32"), false, Relay, Refuse},
		"withdrawn":      {prefixes("100.64.9.1/32"), true, Hold, Hold},
	} {
		plan := Compile(spec, Facts{Grants: Grants{Addrs: []netip.Addr{ownAddr}, AllowedIPs: c.allowed}, Withdrawn: c.withdrawn})
		for dst, want := range map[string]FlowAction{"100.64.9.1:80": c.exposed, "100.64.9.1:81": c.closed, "100.64.0.1:80": Refuse, "100.64.8.1:80": Refuse} {
			if got := plan.Lookup(TCP, Flow{Dst: netip.MustParseAddrPort(dst)}).Action; got != want {
				t.Errorf("%s: %s gets action %d, want %d", name, dst, got, want)
			}
		}
		if advertised := slices.Contains(plan.Prefixes(), hostPrefix(vipAddr)); advertised == c.withdrawn {
			t.Errorf("%s: advertised is %t", name, advertised)
		}
	}
}

func TestServiceIsAdvertisedOnlyWhenItCanBeServed(t *testing.T) {
	const name, fqdn = ServiceName("svc:web"), "web.tail.ts.net"
	spec := Spec{Pools: onePool, Services: []Service{{Name: name}}}
	spec.Expose(webSite, VIP{Service: name})
	certified := map[string]Issued{fqdn: {Pair: KeyPair{Cert: "issued"}}}
	for title, c := range map[string]struct {
		owned              map[ServiceName]bool
		issued             map[string]Issued
		hosted, advertised bool
		action             FlowAction
	}{
		"no certificate yet": {nil, nil, true, false, Refuse},
		"certified":          {nil, certified, true, true, Serve},
		"not created yet":    {map[ServiceName]bool{}, certified, false, false, Refuse},
		"someone else's":     {map[ServiceName]bool{name: false}, certified, false, false, Refuse},
		"ours":               {map[ServiceName]bool{name: true}, certified, true, true, Serve},
	} {
		plan := Compile(spec, Facts{Issued: c.issued, Shared: Shared{Owned: c.owned}, Grants: Grants{
			Addrs: []netip.Addr{ownAddr}, FQDN: "pod.tail.ts.net", CertDomains: []string{fqdn}, Services: map[ServiceName][]netip.Addr{name: {vipAddr}},
		}})
		site, action := plan.VIPs[0], plan.Lookup(TCP, flowTo(vipAddr, 443)).Action
		if site.State.Hosted() != c.hosted || site.State.Advertised() != c.advertised || action != c.action || slices.Contains(plan.WantedCertificates, fqdn) != c.hosted {
			t.Errorf("%s: hosted %t, advertised %t, action %d, orders %v", title, site.State.Hosted(), site.State.Advertised(), action, plan.WantedCertificates)
		}
	}
}

func TestServiceIsActiveUntilItIsApproved(t *testing.T) {
	const name, fqdn = ServiceName("svc:web"), "web.tail.ts.net"
	spec := Spec{Pools: onePool}
	spec.Expose(webSite, VIP{Service: name})
	joined := Grants{Addrs: []netip.Addr{ownAddr}, FQDN: "pod.tail.ts.net", CertDomains: []string{"pod.tail.ts.net"}}
	approved := joined
	approved.CertDomains, approved.Services = []string{fqdn}, map[ServiceName][]netip.Addr{name: {vipAddr}}
	certified := map[string]Issued{fqdn: {Pair: KeyPair{Cert: "issued"}}}
	for title, c := range map[string]struct {
		facts      Facts
		advertised bool
		action     FlowAction
	}{
		"before login":              {Facts{}, false, Refuse},
		"not approved":              {Facts{Grants: joined}, true, Refuse},
		"not approved and stopping": {Facts{Grants: joined, HandingOver: true}, false, Refuse},
		"approved":                  {Facts{Grants: approved}, false, Refuse},
		"certified":                 {Facts{Grants: approved, Issued: certified}, true, Serve},
		"handing over":              {Facts{Grants: approved, Issued: certified, HandingOver: true}, false, Serve},
	} {
		plan := Compile(spec, c.facts)
		action := plan.Lookup(TCP, flowTo(vipAddr, 443)).Action
		if site := plan.VIPs[0]; !site.State.Hosted() || site.State.Advertised() != c.advertised || action != c.action {
			t.Errorf("%s: hosted %t, advertised %t, action %d", title, site.State.Hosted(), site.State.Advertised(), action)
		}
	}
}

func TestOnlyAVIPThatNobodyServesIsReported(t *testing.T) {
	other := netip.MustParseAddr("100.64.9.2")
	spec := Spec{Pools: onePool}
	spec.Expose(port80, VIP{Addr: vipAddr}, VIP{Addr: other})
	for title, facts := range map[string]Facts{
		"a replica of the Lease serves it": {Shared: Shared{Served: map[VIP][]netip.Addr{{Addr: vipAddr}: {vipAddr}}}},
		"control routes it to a peer":      {RoutedToPeers: []netip.Prefix{hostPrefix(vipAddr)}},
	} {
		facts.Grants.Addrs = []netip.Addr{ownAddr}
		plan := Compile(spec, facts)
		if states := plan.VIPStatuses(); states[0].State != Standby || states[1].State != NotApproved {
			t.Errorf("%s: the VIPs are %+v", title, states)
		}
		p := plan.Problems
		if len(p) != 1 || p[0].Reason != VIPNotApproved || p[0].Warning || !strings.Contains(p[0].Message, other.String()) {
			t.Errorf("%s: the problems are %v, want one about %s", title, p, other)
		}
	}
}

func TestAVIPsStateKeepsEachFact(t *testing.T) {
	for bits := range 1 << 5 {
		f := vipFacts{bits&1 != 0, bits&2 != 0, bits&4 != 0, bits&8 != 0, bits&16 != 0}
		state := f.state()
		got := [...]bool{state.Hosted(), state.Granted(), state.Advertised(), state.Standby(), state == VIPTaking}
		want := [...]bool{true, f.granted, f.wanted, !f.granted && f.servedElsewhere, f.granted && f.wanted && f.told}
		if !f.hosted {
			want = [len(want)]bool{}
		}
		if got != want {
			t.Errorf("%+v gives state %d, which means %v, not %v", f, state, got, want)
		}
	}
}

func TestAReplicaIsAStandbyUnlessItIsKnownNotToBeApproved(t *testing.T) {
	spec := Spec{Pools: onePool}
	spec.Expose(port80, VIP{Addr: vipAddr})
	route := []netip.Prefix{hostPrefix(vipAddr)}
	for title, c := range map[string]struct {
		grants         Grants
		state          State
		action         FlowAction
		cannotTakeOver bool
	}{
		"approved":     {Grants{AllowedIPs: route, Backup: route}, Standby, Relay, false},
		"not approved": {Grants{Unapproved: route}, NotApproved, Hold, true},
		"not known":    {Grants{}, Standby, Hold, false},
	} {
		c.grants.Addrs = []netip.Addr{ownAddr}
		for _, facts := range []Facts{
			{Grants: c.grants, RoutedToPeers: route},
			{Grants: c.grants, Shared: Shared{Served: map[VIP][]netip.Addr{{Addr: vipAddr}: {vipAddr}}}},
		} {
			plan := Compile(spec, facts)
			state, action := plan.VIPStatuses()[0].State, plan.Lookup(TCP, flowTo(vipAddr, 80)).Action
			if state != c.state || action != c.action || plan.CannotTakeOver != c.cannotTakeOver || (len(plan.Problems) > 0) != c.cannotTakeOver {
				t.Errorf("%s: %s, action %d, cannot take over: %t, %v", title, state, action, plan.CannotTakeOver, plan.Problems)
			}
		}
	}
}
