package firewall_test

import (
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/host/firewall"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var wanted = []firewall.Opening{
	{Hook: firewall.Input}, {Hook: firewall.Input, UDPPort: 41641}, {Hook: firewall.Forward}, {Hook: firewall.Forward, Outward: true},
}

func keep(t *testing.T, h *lab.Host, openings ...firewall.Opening) {
	t.Helper()
	lab.Must(t, "keep the openings", h.Do(func() error { return firewall.Openings{Device: "tun9"}.Keep(openings...) }))
}

func TestOpeningsInIPTables(t *testing.T) {
	for _, program := range []string{"iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"} {
		for name, c := range map[string]struct {
			rules string
			want  int
		}{
			"both drop":        {"$p -P INPUT DROP; $p -P FORWARD DROP; $p -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT", 4},
			"a last rule":      {"$p -A FORWARD -m comment --comment rest -j REJECT", 2},
			"single denials":   {"$p -A INPUT -p tcp -j DROP; $p -A FORWARD -m conntrack --ctstate INVALID -j DROP", 0},
			"names the device": {"$p -P INPUT DROP; $p -N user; $p -A user -i tun9 -p tcp --dport 22 -j ACCEPT", 0},
		} {
			t.Run(program+"/"+name, func(t *testing.T) {
				t.Parallel()
				h := lab.NewHost(t, "host")
				run := func(script string) string { return h.Command(t, "sh", "-ec", "p="+program+"; "+script) }
				found := run(c.rules + "; $p -S")
				for range 2 {
					keep(t, h, wanted...)
					if rules := run("$p -S"); strings.Count(rules, "tsappliance:tun9:") != c.want {
						t.Fatalf("want %d openings, got\n%s", c.want, rules)
					}
					run(`saved=$($p-save); echo "$saved" | $p-restore`)
				}
				keep(t, h)
				if left := run("$p -S"); left != found {
					t.Errorf("it has left\n%s\nof\n%s", left, found)
				}
			})
		}
	}
}

func TestOpeningsInNFTables(t *testing.T) {
	h := lab.NewHost(t, "host")
	h.Command(t, "nft", `table inet filter {
		chain in { type filter hook input priority 0; ct state established accept; tcp dport { 22, 80 } accept; reject; }
		chain through { type filter hook forward priority 10; policy drop; }
		chain out { type filter hook output priority 0; policy drop; }
	}`)
	found := h.Command(t, "nft", "list", "ruleset")
	keep(t, h, wanted...)
	rules := h.Command(t, "nft", "list", "ruleset")
	if strings.Count(rules, "tsappliance:tun9:") != len(wanted) || strings.Index(rules, "udp dport 41641") > strings.Index(rules, "ct state") {
		t.Errorf("want each opening once, and first; got\n%s", rules)
	}
	keep(t, h)
	if left := h.Command(t, "nft", "list", "ruleset"); left != found {
		t.Errorf("it has left\n%s", left)
	}
}
