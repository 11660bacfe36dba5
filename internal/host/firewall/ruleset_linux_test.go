package firewall

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// everything has each match and each action.
var everything = Ruleset{Table: "tsappliance-test", Chains: []Chain{
	{Mangle, Prerouting, []Rule{
		{In: "tun9", Family: IPv6, Proto: exposure.TCP, Action: ClampMSS},
		{In: "tun9", Action: MarkConnection},
		{Marked: true, Action: MarkPacket},
	}},
	{NAT, Prerouting, []Rule{
		{
			Dst: netip.MustParsePrefix("100.64.0.1/32"), Proto: exposure.UDP, Port: 53, OneIn: 2,
			Action: Translate, To: netip.MustParseAddrPort("10.7.0.4:5353"),
		},
		{Proto: exposure.TCP, Port: 8000, MorePorts: 9},
		{Action: Translate, To: netip.MustParseAddrPort("[fd07::4]:0")},
	}},
	{NAT, Postrouting, []Rule{{Out: "tun9", Action: Masquerade}}},
	{Filter, Forward, []Rule{{Translated: true}, {Established: true}, {Dst: netip.MustParsePrefix("10.7.0.0/24"), Action: Drop}}},
}}

func TestNFTablesHoldsWhatIsPrinted(t *testing.T) {
	t.Parallel()
	installed, printed := lab.NewHost(t, "installed"), lab.NewHost(t, "printed")
	lab.Must(t, "install", installed.Do(func() error { return new(NFTables).Install(everything) }))
	printed.Command(t, "nft", everything.String())
	if diff := cmp.Diff(printed.Command(t, "nft", "list", "ruleset"), installed.Command(t, "nft", "list", "ruleset")); diff != "" {
		t.Errorf("the rules differ (-printed +installed):\n%s", diff)
	}
}

type installer interface {
	Install(Ruleset) error
	Intact() bool
}

func TestAnInstallerNoticesDamageAndLeavesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		open         func() (installer, error)
		damage, list string
	}{
		"nftables": {
			func() (installer, error) { return new(NFTables), nil },
			"nft flush chain inet tsappliance-test filter-forward", "nft list ruleset",
		},
		"iptables": {
			func() (installer, error) { return NewIPTables("iptables-nft", true) },
			"iptables-nft -F FORWARD", "iptables-nft-save; ip6tables-nft-save",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := lab.NewHost(t, "host")
			firewall, err := c.open()
			lab.Need(t, name, err)
			install := func(r Ruleset) { lab.Must(t, "install", h.Do(func() error { return firewall.Install(r) })) }
			intact := func() (is bool) {
				lab.Must(t, "enter the host", h.Do(func() error {
					is = firewall.Intact()
					return nil
				}))
				return is
			}
			install(everything)
			before := intact()
			h.Command(t, "sh", "-ec", c.damage)
			damaged := intact()
			install(everything)
			if repaired := intact(); !before || damaged || !repaired {
				t.Errorf("intact at first: %t, after damage: %t, after the repair: %t", before, damaged, repaired)
			}
			install(Ruleset{Table: everything.Table})
			if left := h.Command(t, "sh", "-ec", c.list); strings.Contains(strings.ToLower(left), "tsappliance") {
				t.Errorf("it has left\n%s", left)
			}
		})
	}
}
