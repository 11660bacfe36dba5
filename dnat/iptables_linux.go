package dnat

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

	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

const (
	chainPrefix = netdev.EngineChains
	// lockSeconds bounds the wait for another user of iptables.
	lockSeconds = 5
)

// xtables keeps a Ruleset in chains of its own. Each has two names, used in turn:
// the idle one is filled, and then the jump moves to it.
type xtables struct {
	program  string
	families []*xfamily
}

type xfamily struct {
	*iptables.IPTables
	family family
	path   string
	// rules are those of each chain, and listed how each table showed them.
	rules  map[string][]rule
	listed map[stage][]string
}

// newXTables takes iptables or one of its variants, such as iptables-legacy.
func newXTables(program string, withIPv6 bool) (*xtables, error) {
	x := &xtables{program: program}
	for _, f := range []family{ipv4, ipv6} {
		name, proto := program, iptables.ProtocolIPv4
		if f == ipv6 && !withIPv6 {
			break
		} else if f == ipv6 {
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
		x.families = append(x.families, &xfamily{client, f, path, map[string][]rule{}, map[stage][]string{}})
	}
	return x, nil
}

func (x *xtables) String() string { return x.program }

func (x *xtables) install(r Ruleset) (err error) {
	for _, f := range x.families {
		for _, s := range []stage{filter, nat, mangle} { // the mark that lets packets in comes last
			err = errors.Join(err, f.install(s, r))
		}
	}
	return err
}

func (x *xtables) intact() bool {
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
func (f *xfamily) list(s stage) ([]string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*lockSeconds*time.Second)
	defer cancel()
	out, err := exec.CommandContext(ctx, f.path, "--wait", strconv.Itoa(lockSeconds), "-t", string(s), "-S").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", f.path, err, strings.Join(strings.Fields(string(out)), " "))
	}
	return slices.DeleteFunc(strings.Split(string(out), "\n"), func(line string) bool { return !strings.Contains(line, " "+chainPrefix) }), nil
}

func (f *xfamily) install(s stage, r Ruleset) error {
	lines, err := f.list(s)
	if err != nil {
		return err
	}
	trusted, changed := slices.Equal(lines, f.listed[s]), false
	f.listed[s] = []string{"incomplete"}
	for _, h := range []hook{prerouting, input, forward, output, postrouting} {
		want := chain{stage: s, hook: h}
		i := slices.IndexFunc(r.chains, func(c chain) bool { return c.name() == want.name() })
		if i >= 0 {
			want.rules = slices.DeleteFunc(slices.Clone(r.chains[i].rules), func(r rule) bool { return r.family != bothFamilies && r.family != f.family })
		}
		if have, known := f.rules[want.name()]; trusted && known == (i >= 0) && slices.Equal(have, want.rules) {
			continue
		}
		if err := f.replace(want, i >= 0, lines); err != nil {
			return err
		}
		f.rules[want.name()], changed = want.rules, true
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
func (f *xfamily) replace(c chain, wanted bool, lines []string) error {
	table, builtIn := string(c.stage), strings.ToUpper(string(c.hook))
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
		for i := 0; err == nil && i < len(c.rules); i++ {
			err = f.Append(table, idle, xtablesArgs(c.rules[i])...)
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

func xtablesArgs(r rule) (args []string) {
	when := func(is bool, more ...string) {
		if is {
			args = append(args, more...)
		}
	}
	bit := fmt.Sprintf("%#x/%#x", mark, mark)
	when(r.fromTUN, "-i", deviceName)
	when(r.toTUN, "-o", deviceName)
	when(r.dst.IsValid(), "-d", r.dst.String())
	when(r.proto != "", "-p", string(r.proto))
	when(r.port != 0, "--dport", r.ports(":"))
	when(r.marked, "-m", "connmark", "--mark", bit)
	when(r.translated, "-m", "conntrack", "--ctstate", "DNAT")
	when(r.established, "-m", "conntrack", "--ctstate", "ESTABLISHED,RELATED")
	when(r.oneIn > 0, "-m", "statistic", "--mode", "random", "--probability", strconv.FormatFloat(1/float64(r.oneIn), 'f', 9, 64))
	when(r.action == accept, "-j", "ACCEPT")
	when(r.action == drop, "-j", "DROP")
	when(r.action == markConnection, "-j", "CONNMARK", "--set-mark", bit)
	when(r.action == markPacket, "-j", "MARK", "--set-mark", bit)
	when(r.action == clampMSS, "--tcp-flags", "SYN", "SYN", "-j", "TCPMSS", "--set-mss", strconv.Itoa(int(r.family.mss())))
	when(r.action == translate, "-j", "DNAT", "--to-destination", r.target())
	when(r.action == masquerade, "-j", "MASQUERADE")
	return args
}
