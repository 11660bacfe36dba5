package podnet

import (
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func planWithTarget() *exposure.Plan {
	plan := &exposure.Plan{AdminPort: 9002}
	plan.Outbound.TargetAddrs = []netip.Addr{peer.Addr()}
	plan.Outbound.Sockets = []exposure.PlannedEgress{
		{Egress: exposure.Egress{Socket: exposure.Socket{Protocol: exposure.TCP, Addr: netip.AddrPortFrom(netip.Addr{}, 1055)}}},
		{Egress: exposure.Egress{Socket: exposure.Socket{Protocol: exposure.TCP, Addr: netip.MustParseAddrPort("127.0.0.1:1056")}}},
	}
	return plan
}

func TestATargetGetsAllButTheNodesOwnPorts(t *testing.T) {
	const want = `table inet tsappliance-egress {
	chain nat-prerouting {
		type nat hook prerouting priority -100; policy accept;
		iifname "tailscale0" accept
		tcp dport 9002 accept
		tcp dport 1055 accept
		meta nfproto ipv4 dnat ip to 100.64.0.2
	}
	chain filter-forward {
		type filter hook forward priority 0; policy accept;
		oifname "tailscale0" accept
		ip daddr 100.64.0.2 drop
	}
	chain nat-postrouting {
		type nat hook postrouting priority 100; policy accept;
		oifname "tailscale0" ip daddr 100.64.0.2 masquerade
	}
}
`
	const noPortYet = 0
	if diff := cmp.Diff(want, targetRules(planWithTarget(), noPortYet).String()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestAnExitNodeGetsOnlyTheInternet(t *testing.T) {
	prefix := netip.MustParsePrefix
	own := prefix("203.0.113.0/24")
	routes := routesToPeers([]netip.Prefix{own, prefix("10.0.0.0/8"), prefix("0.0.0.0/0")})
	addExitRoutes(routes, []netip.Prefix{own}, []netip.Addr{netip.MustParseAddr("198.51.100.7")})
	for r, want := range map[route]bool{
		{prefix("0.0.0.0/0"), toTUN}:       true,
		{prefix("::/0"), barrier}:          true,
		{own, toTUN}:                       false,
		{own, throw}:                       true,
		{prefix("198.51.100.7/32"), throw}: true,
		{prefix("192.168.0.0/16"), throw}:  true,
		{prefix("10.0.0.0/8"), toTUN}:      true,
		{prefix("10.0.0.0/8"), throw}:      false,
	} {
		if routes[r] != want {
			t.Errorf("a route of kind %d to %s: %t, want %t", r.kind, r.prefix, routes[r], want)
		}
	}
}

func TestApplyRepairsTheHostAndCloseLeavesNothing(t *testing.T) {
	h := lab.NewHost(t, "pod")
	state := func() string {
		return h.Command(t, "sh", "-ec", "nft list ruleset; ip rule; ip -6 rule; ip route show table all")
	}
	found := state()
	var n *Network
	lab.Need(t, "a TUN", h.Do(func() (err error) {
		n, err = Open(Config{ResolvConf: filepath.Join(t.TempDir(), "resolv.conf"), StatefulFiltering: true})
		return err
	}))
	defer func() { lab.Must(t, "close", h.Do(n.Close)) }()
	apply := func() {
		lab.Must(t, "apply", h.Do(func() error {
			n.firewall.reviewed = n.firewall.reviewed.Add(-firewallReview)
			for _, problem := range n.Apply(planWithTarget(), Tailnet{Routes: []netip.Prefix{netip.MustParsePrefix("10.7.0.0/24")}, Port: 41641}) {
				t.Error(problem)
			}
			return nil
		}))
		now := state()
		for _, want := range []string{"10.7.0.0/24 dev tailscale0 table 52", "lookup 52", "udp dport 41641 accept", `oifname "tailscale0" drop`} {
			if !strings.Contains(now, want) {
				t.Errorf("%q is missing from\n%s", want, now)
			}
		}
	}
	apply()
	h.Command(t, "sh", "-ec", "nft delete table inet tsappliance-stateful; ip route flush table 52; ip rule del pref 5270; ip -6 rule del pref 5270")
	apply()
	lab.Must(t, "close", h.Do(n.Close))
	if diff := cmp.Diff(found, state()); diff != "" {
		t.Errorf("it has left (-before +after):\n%s", diff)
	}
}
