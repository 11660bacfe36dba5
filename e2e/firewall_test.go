//go:build linux

package e2e

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// incidental matches what may differ between two installations of the same rules:
// which of a chain's two names is in use, and the port of the HTTP listener.
var incidental = regexp.MustCompile(`-[AB]\b|\b\d{5}\b|\b1024\b`)

// footprint lists all that the kernel engine could have changed on the pod.
func (s *site) footprint(t *testing.T) (lines []string) {
	t.Helper()
	text := s.pod.Command(t, "sh", "-ec", `
		for family in -4 -6; do ip $family rule; ip $family route show table all | grep -v fe80; done
		grep -r . /proc/sys/net/ipv4/conf/*/forwarding /proc/sys/net/ipv4/conf/*/src_valid_mark /proc/sys/net/ipv6/conf/all/forwarding
		nft list tables inet | while read -r table; do nft list $table; done
		for program in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do
			$program-save | sed -n "s/^-A/$program/p; s/^:\(.*\) - .*/$program \1/p"
		done`)
	return strings.Split(incidental.ReplaceAllString(text, ""), "\n")
}

func (s *site) waitFootprint(t *testing.T, want []string) {
	t.Helper()
	lab.WaitFor(t, "the same rules and routes", func() error {
		if diff := cmp.Diff(want, s.footprint(t)); diff != "" {
			return fmt.Errorf("they differ (-want +got):\n%s", diff)
		}
		return nil
	})
}

func testHostIsLeftAsFound(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	other := "nftables"
	if e == lab.NFTables {
		other = "iptables"
		s.pod.InstallIPTables(t, lab.IPTablesNFT)
	}
	serveEcho(t, s.backend, 7)
	s.pod.Sysctl(t, "ipv4/conf/all/rp_filter", "2")
	s.pod.Command(t, "sh", "-ec", `
		nft 'add table inet theirs; add chain inet theirs c { type filter hook forward priority 0; }; add rule inet theirs c tcp dport 99 drop'
		ip rule add priority 5101 to 10.5.0.0/16 table 9
		for program in iptables-nft iptables-legacy; do
			$program -w -N THEIRS; $program -w -A FORWARD -j THEIRS; $program -w -t nat -A POSTROUTING -d 10.5.0.0/16 -j MASQUERADE
		done`)
	found := s.footprint(t)
	run := func(args ...string) *lab.Appliance {
		t.Helper()
		a := s.dnat(t, args...)
		s.waitKernelCarries(t, at(a.Node4, 7))
		return a
	}

	a := run()
	running := s.footprint(t)
	for _, line := range found {
		if !slices.Contains(running, line) && !strings.HasPrefix(line, "/proc/sys/") {
			t.Errorf("%q is gone", line)
		}
	}
	a.Stop(t)
	s.waitFootprint(t, found)
	if left := s.pod.Command(t, "conntrack", "-L", "--mark", "0x2000"); left != "" {
		t.Errorf("conntrack still has\n%s", left)
	}

	run().Kill(t)
	a = run()
	s.waitFootprint(t, running)
	a.Kill(t)
	run("--firewall", other).Kill(t)
	a = run()
	s.waitFootprint(t, running)
	a.Stop(t)
	// What a killed process turned on cannot be told from the host's own setting.
	for _, name := range []string{"lan/forwarding", "wan/forwarding", "lan/src_valid_mark", "wan/src_valid_mark"} {
		s.pod.Sysctl(t, "ipv4/conf/"+name, "0")
	}
	s.waitFootprint(t, found)
}

func testFlushedRulesAreRestored(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveEcho(t, s.backend, 7)
	serveName(t, s.backend, 80, "backend")
	serveName(t, s.pod.Host, 80, "sidecar")
	a := s.run(t, "--tcp", "7="+at(s.backend.IPv4, 7).String(), "--route", lab.LAN.String())
	waitName(t, s.client, at(s.backend.IPv4, 80), "backend")
	s.waitKernelCarries(t, at(s.backend.IPv4, 7)) // the route's rules are the last to go in
	open := openEcho(t, s.client, "tcp", at(a.Node4, 7))
	installed := s.footprint(t)

	flush := "nft flush ruleset"
	if e == lab.IPTablesLegacy {
		flush = "for table in mangle nat filter; do iptables-legacy -w -t $table -F; done"
	}
	for _, damage := range []string{flush, "ip rule del priority 5102; ip route flush table 7473"} {
		s.pod.Command(t, "sh", "-ec", damage)
		wantRefused(t, s.client, "tcp", at(a.Node4, 80))
		wantDropped(t, s.client, at(s.pod.IPv4, 80))
		s.waitFootprint(t, installed)
		s.waitKernelCarries(t, at(a.Node4, 7))
	}
	pass(t, open, open, "unharmed")
	lab.Must(t, "log it", contains(a.Stderr.String(), "restoring"))
}

func TestKernelEngineNamesWhatItLacks(t *testing.T) {
	t.Parallel()
	l := lab.New(t, tailnet.Options{})
	for name, c := range map[string]struct {
		engine lab.Engine
		spoil  func(*testing.T, *lab.Pod)
		cure   string
	}{
		"NET_ADMIN":  {lab.NFTables, func(_ *testing.T, p *lab.Pod) { p.Capabilities = p.Capabilities[:0] }, "--cap-add NET_ADMIN"},
		"device":     {lab.NFTables, func(t *testing.T, p *lab.Pod) { p.Remove(t, "/dev/net/tun") }, "--device /dev/net/tun"},
		"forwarding": {lab.NFTables, func(t *testing.T, p *lab.Pod) { p.Sysctl(t, "ipv6/conf/all/forwarding", "0") }, "--sysctl net.ipv6.conf.all.forwarding=1"},
		"iptables":   {lab.IPTablesNFT, func(t *testing.T, p *lab.Pod) { p.Remove(t, "/sbin/iptables") }, "compat image"},
		"NET_RAW":    {lab.IPTablesLegacy, func(_ *testing.T, p *lab.Pod) { p.Capabilities = p.Capabilities[:1] }, "--cap-add NET_RAW"},
		"run":        {lab.IPTablesLegacy, func(t *testing.T, p *lab.Pod) { p.Remove(t, "/run") }, "--tmpfs /run"},
	} {
		t.Run(name, func(t *testing.T) {
			s := &site{pod: l.PodFor(t, c.engine)}
			c.spoil(t, s.pod)
			found := s.footprint(t)
			p := s.pod.Exec(t, "tsappliance", slices.Concat([]string{"run", "--dnat", lab.Silent.String()}, s.pod.Flags)...)
			p.WantExit(t, 1)
			lab.Must(t, "give the cure", contains(p.Stderr.String(), c.cure, "In Kubernetes"))
			s.waitFootprint(t, found)
		})
	}
}

func TestKernelEngineWantsANamespaceOfItsOwn(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	serveEcho(t, s.backend, 7)
	a := s.dnat(t)
	installed := s.footprint(t)
	second := s.pod.Exec(t, "tsappliance", slices.Concat([]string{"run"}, s.pod.Flags,
		[]string{"--dnat", lab.Silent.String(), "--state-dir", lab.StateDir + "/second", "--admin-addr", "127.0.0.1:0"})...)
	second.WantExit(t, 1)
	lab.Must(t, "give the cure", contains(second.Stderr.String(), "a network namespace of its own"))
	s.waitFootprint(t, installed)
	s.waitKernelCarries(t, at(a.Node4, 7))
}

func TestKernelEngineChoosesAFirewallAndTurnsOnForwarding(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	s.pod.ReadOnlySysctls = false
	s.pod.Sysctl(t, "ipv6/conf/all/forwarding", "0")
	serveEcho(t, s.backend, 7)
	found := s.footprint(t)
	a := s.run(t, "--firewall", "auto", "--dnat", s.backend.IPv6.String())
	lab.Must(t, "log the choice", contains(a.Stderr.String(), "using nftables", "it needs no program"))
	if st := a.Status(t); st.Engine != "kernel" || st.Firewall != "nftables" {
		t.Errorf("the status names %q and %q", st.Engine, st.Firewall)
	}
	s.waitKernelCarries(t, at(a.Node6, 7))
	a.Stop(t)
	s.waitFootprint(t, found)
}

func TestCheckPrintsTheRulesThatAreInstalled(t *testing.T) {
	s := newWebSiteOn(t, lab.NFTables, lab.Approving(tailnet.Options{}))
	a := s.serve(t, exposed("db", "", s.backend.IPv4, 53), ingress{name: "web", host: "web.example.com", paths: []string{"/"}}.yaml(),
		exposed("vip", `tailscale.com/expose-via-vip: "`+vip6.String()+`"`, s.backend.IPv6, 7))
	s.waitVIPs(t, a, vip6)
	check := a.Exec(t, "tsappliance", "check", "--engine", "kernel", "-f", manifestDir)
	check.WantExit(t, 0)
	_, rules, _ := strings.Cut(check.Stdout.String(), "stand for the node\n")
	example := []netip.Addr{netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("fd7a:115c:a1e0::1")}
	s.pod.WriteFile(t, "/rules.nft", strings.NewReplacer(example[0].String()+" ", a.Node4.String()+" ", example[1].String()+" ", a.Node6.String()+" ").Replace(rules))

	// nft puts both into the same words.
	scratch := lab.NewHost(t, "scratch")
	scratch.Command(t, "nft", "-f", s.pod.Path("/rules.nft"))
	list := func(h *lab.Host) string {
		return incidental.ReplaceAllString(h.Command(t, "nft", "list", "ruleset"), "")
	}
	if diff := cmp.Diff(list(scratch), list(s.pod.Host)); diff != "" {
		t.Errorf("the rules differ (-printed +installed):\n%s", diff)
	}
}
