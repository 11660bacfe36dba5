package firewall

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
)

const (
	// chainPrefix begins the names of our own chains.
	chainPrefix = "TSAPPLIANCE-"
	// lockSeconds bounds the wait for another user of iptables.
	lockSeconds = 5
)

// IPTables keeps a Ruleset in chains of its own. Each has two names, used in turn: the idle
// one is filled, and then the jump moves to it. The names are fixed, so a host has room for one.
type IPTables struct {
	program  string
	families []*iptablesFamily
}

type iptablesFamily struct {
	*iptables.IPTables
	family Family
	path   string
	// rules are those of each chain, and listed how each table showed them.
	rules  map[string][]Rule
	listed map[Stage][]string
}

// NewIPTables takes iptables or one of its variants, such as iptables-legacy.
func NewIPTables(program string, withIPv6 bool) (*IPTables, error) {
	x := &IPTables{program: program}
	for _, f := range []Family{IPv4, IPv6} {
		name, proto := program, iptables.ProtocolIPv4
		if f == IPv6 && !withIPv6 {
			break
		} else if f == IPv6 {
			name, proto = strings.Replace(program, "ip", "ip6", 1), iptables.ProtocolIPv6
		}
		path, err := exec.LookPath(name)
		if err != nil {
			return nil, fmt.Errorf("the program %s is missing: %w", name, exec.ErrNotFound)
		}
		client, err := iptables.New(iptables.IPFamily(proto), iptables.Path(path), iptables.Timeout(lockSeconds))
		if err != nil {
			return nil, err
		}
		x.families = append(x.families, &iptablesFamily{client, f, path, map[string][]Rule{}, map[Stage][]string{}})
	}
	return x, nil
}

func (x *IPTables) String() string { return x.program }

// Install also removes what an earlier process has left.
func (x *IPTables) Install(r Ruleset) (err error) {
	for _, f := range x.families {
		for _, s := range []Stage{Filter, NAT, Mangle} { // the mark that lets packets in comes last
			err = errors.Join(err, f.install(s, r))
		}
	}
	return err
}

// Intact reports whether what was installed is still there.
func (x *IPTables) Intact() bool {
	for _, f := range x.families {
		for s, listed := range f.listed {
			if now, err := f.list(s); err == nil && !slices.Equal(now, listed) {
				return false
			}
		}
	}
	return true
}

// list returns the lines of a table that are ours. The library would need a
// process for each chain.
func (f *iptablesFamily) list(s Stage) ([]string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*lockSeconds*time.Second)
	defer cancel()
	out, err := exec.CommandContext(ctx, f.path, "--wait", strconv.Itoa(lockSeconds), "-t", string(s), "-S").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", f.path, err, strings.Join(strings.Fields(string(out)), " "))
	}
	return slices.DeleteFunc(strings.Split(string(out), "\n"), func(line string) bool { return !strings.Contains(line, " "+chainPrefix) }), nil
}

func (f *iptablesFamily) install(s Stage, r Ruleset) error {
	lines, err := f.list(s)
	if err != nil {
		return err
	}
	trusted, changed := slices.Equal(lines, f.listed[s]), false
	f.listed[s] = []string{"incomplete"}
	for _, h := range []Hook{Prerouting, Input, Forward, Output, Postrouting} {
		want := Chain{Stage: s, Hook: h}
		i := slices.IndexFunc(r.Chains, func(c Chain) bool { return c.name() == want.name() })
		if i >= 0 {
			isForOther := func(r Rule) bool { return r.family() != bothFamilies && r.family() != f.family }
			want.Rules = slices.DeleteFunc(slices.Clone(r.Chains[i].Rules), isForOther)
		}
		if have, known := f.rules[want.name()]; trusted && known == (i >= 0) && slices.Equal(have, want.Rules) {
			continue
		}
		if err := f.replace(want, i >= 0, lines); err != nil {
			return err
		}
		f.rules[want.name()], changed = want.Rules, true
		if i < 0 {
			delete(f.rules, want.name())
		}
	}
	if changed {
		lines, err = f.list(s)
	}
	f.listed[s] = lines
	return err
}

// replace also removes whatever an earlier process left in the chain's place.
func (f *iptablesFamily) replace(c Chain, wanted bool, lines []string) error {
	table, builtIn := string(c.Stage), c.Hook.builtIn()
	idle, busy := chainPrefix+builtIn+"-A", chainPrefix+builtIn+"-B"
	jump := func(name string) int { return slices.Index(lines, "-A "+builtIn+" -j "+name) }
	if jump(idle) >= 0 && (jump(busy) < 0 || jump(idle) < jump(busy)) {
		idle, busy = busy, idle
	}
	remove := func(name string) (err error) {
		for _, line := range lines {
			if line == "-A "+builtIn+" -j "+name {
				err = errors.Join(err, f.Delete(table, builtIn, "-j", name))
			}
		}
		if slices.Contains(lines, "-N "+name) {
			err = errors.Join(err, f.ClearAndDeleteChain(table, name))
		}
		return err
	}
	err := remove(idle)
	if err == nil && wanted {
		err = f.NewChain(table, idle)
		for i := 0; err == nil && i < len(c.Rules); i++ {
			err = f.Append(table, idle, iptablesArgs(c.Rules[i])...)
		}
		if err == nil {
			err = f.Insert(table, builtIn, 1, "-j", idle)
		}
	}
	if err != nil {
		return err
	}
	return remove(busy)
}

func iptablesArgs(r Rule) (args []string) {
	when := func(is bool, more ...string) {
		if is {
			args = append(args, more...)
		}
	}
	bit := fmt.Sprintf("%#x/%#x", Mark, Mark)
	when(r.In != "", "-i", r.In)
	when(r.Out != "", "-o", r.Out)
	when(r.Dst.IsValid(), "-d", r.Dst.String())
	when(r.Proto != "", "-p", string(r.Proto))
	when(r.Port != 0, "--dport", r.ports(":"))
	when(r.Marked, "-m", "connmark", "--mark", bit)
	when(r.Translated, "-m", "conntrack", "--ctstate", "DNAT")
	when(r.Established, "-m", "conntrack", "--ctstate", "ESTABLISHED,RELATED")
	when(r.OneIn > 0, "-m", "statistic", "--mode", "random", "--probability", strconv.FormatFloat(1/float64(r.OneIn), 'f', 9, 64))
	when(r.Action == Accept, "-j", "ACCEPT")
	when(r.Action == Drop, "-j", "DROP")
	when(r.Action == MarkConnection, "-j", "CONNMARK", "--set-mark", bit)
	when(r.Action == MarkPacket, "-j", "MARK", "--set-mark", bit)
	when(r.Action == ClampMSS, "--tcp-flags", "SYN", "SYN", "-j", "TCPMSS", "--set-mss", strconv.Itoa(int(r.mss())))
	when(r.Action == Translate, "-j", "DNAT", "--to-destination", r.target())
	when(r.Action == Masquerade, "-j", "MASQUERADE")
	return args
}
