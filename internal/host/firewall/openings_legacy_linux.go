package firewall

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sys/unix"
)

// legacyFamily is where one family of iptables-legacy keeps its rules, and how it lays one out.
// They are read from the kernel, which needs only CAP_NET_ADMIN. go-iptables would need the
// program, so without that a chain that drops could not be told from one that accepts.
type legacyFamily struct {
	program, tableNames string
	protocol            iptables.Protocol
	domain, level       int
	// An entry begins with its conditions, in which the names of two devices lie at devicesAt.
	// Its matches begin at entrySize. The offsets of its target and of the next entry lie at offsetsAt.
	conditionsSize, devicesAt, offsetsAt, entrySize int
}

var (
	legacyIPv4 = legacyFamily{"iptables", "ip_tables_names", iptables.ProtocolIPv4, unix.AF_INET, unix.IPPROTO_IP, 84, 16, 88, 112}
	legacyIPv6 = legacyFamily{"ip6tables", "ip6_tables_names", iptables.ProtocolIPv6, unix.AF_INET6, unix.IPPROTO_IPV6, 136, 64, 140, 168}
)

const (
	filterTable = "filter"
	// A match or a target begins with its size and its name, and has its data after this many bytes.
	extensionHeader = 32
)

// legacyRule is one entry of a table.
type legacyRule struct {
	offset       int
	devices      []string
	comment      string
	hasCondition bool
	stops        bool
	// jumpsTo is the offset of the chain that it leads to, if any.
	jumpsTo int
	// chain is the name of the user's chain that the rule is in, if any.
	chain string
}

// legacyTable has the offsets of each built-in chain's first entry, and of its policy.
type legacyTable struct {
	rules         []legacyRule
	first, policy map[Hook]int
}

func (o Openings) keepInLegacy(family legacyFamily, wanted []Opening) error {
	names, _ := os.ReadFile("/proc/thread-self/net/" + family.tableNames) // it is missing without the module
	if !slices.Contains(strings.Fields(string(names)), filterTable) {
		return nil // asking for the table would make it
	}
	table, err := family.read()
	if err != nil {
		return fmt.Errorf("read the rules of %s-legacy: %w", family.program, err)
	}
	isNamed := slices.ContainsFunc(table.rules, func(r legacyRule) bool {
		return !o.owns(r.comment) && !strings.HasPrefix(r.chain, chainPrefix) && slices.Contains(r.devices, o.Device)
	})
	for _, hook := range []Hook{Input, Forward} {
		found := o.legacyChain(table, hook)
		missing, stale := o.changes(found, wanted)
		if isNamed {
			missing = nil
		}
		if len(missing)+len(stale) == 0 {
			continue
		}
		if err := o.changeLegacy(family, found, missing, stale); err != nil {
			return fmt.Errorf("chain %s of %s-legacy drops by default, and to open it needs that program, as in the compat image, "+
				"CAP_NET_RAW and a writable /run; or else add rules there that accept the device: %w", hook.builtIn(), family.program, err)
		}
	}
	return nil
}

func (o Openings) legacyChain(table legacyTable, hook Hook) hostChain {
	found := hostChain{hook: hook}
	lastStopsAll := false
	for _, rule := range table.rules {
		if rule.offset == table.policy[hook] {
			found.isClosed = rule.stops || lastStopsAll
		}
		if rule.offset < table.first[hook] || rule.offset >= table.policy[hook] {
			continue
		}
		lastStopsAll = rule.stops && !rule.hasCondition
		if o.owns(rule.comment) {
			found.ours = append(found.ours, rule.comment)
		}
		i, exists := slices.BinarySearchFunc(table.rules, rule.jumpsTo, func(r legacyRule, offset int) int { return r.offset - offset })
		found.hasEngine = found.hasEngine || exists && strings.HasPrefix(table.rules[i].chain, chainPrefix)
	}
	return found
}

func (o Openings) changeLegacy(family legacyFamily, chain hostChain, missing []Opening, stale []int) error {
	const lockSeconds = 2
	path, err := family.findProgram()
	if err != nil {
		return err
	}
	client, err := iptables.New(iptables.IPFamily(family.protocol), iptables.Path(path), iptables.Timeout(lockSeconds))
	if err != nil {
		return err
	}
	for _, i := range stale {
		err = errors.Join(err, client.Delete(filterTable, chain.hook.builtIn(), o.arguments(chain.ours[i])...))
	}
	for _, opening := range missing {
		err = errors.Join(err, client.Insert(filterTable, chain.hook.builtIn(), 1, o.arguments(o.comment(opening))...))
	}
	return err
}

// arguments returns the rule that has a comment of ours.
func (o Openings) arguments(comment string) []string {
	return append(iptablesArgs(o.rule(comment)), "-m", "comment", "--comment", comment)
}

// findProgram takes the plain name only if that is not the variant for nftables.
func (f legacyFamily) findProgram() (string, error) {
	path, err := exec.LookPath(f.program + "-legacy")
	if err == nil {
		return path, nil
	}
	version, plainErr := exec.Command(f.program, "--version").Output()
	if plainErr != nil || bytes.Contains(version, []byte("nf_tables")) {
		return "", err
	}
	return exec.LookPath(f.program)
}

// read uses the structures ipt_getinfo and ipt_get_entries.
func (f legacyFamily) read() (legacyTable, error) {
	const (
		getInfo, getEntries            = 64, 65
		nameSize, infoSize, entriesAt  = 32, 84, 40
		firstAt, policyAt, tableSizeAt = 36, 56, 80
	)
	fd, err := unix.Socket(f.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return legacyTable{}, err
	}
	defer func() { _ = unix.Close(fd) }()
	ask := func(option uintptr, request []byte) error {
		copy(request, filterTable)
		size := uint32(len(request))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(f.level), option,
			uintptr(unsafe.Pointer(&request[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}
	info := make([]byte, infoSize)
	if err := ask(getInfo, info); err != nil {
		return legacyTable{}, err
	}
	number := func(at int) int { return int(binary.NativeEndian.Uint32(info[at:])) }
	entries := make([]byte, entriesAt+number(tableSizeAt))
	copy(entries[nameSize:], info[tableSizeAt:])
	if err := ask(getEntries, entries); err != nil {
		return legacyTable{}, err
	}
	table := legacyTable{first: map[Hook]int{}, policy: map[Hook]int{}}
	for hook, i := range map[Hook]int{Input: unix.NF_INET_LOCAL_IN, Forward: unix.NF_INET_FORWARD} {
		table.first[hook], table.policy[hook] = number(firstAt+4*i), number(policyAt+4*i)
	}
	table.rules, err = f.parse(entries[entriesAt:])
	return table, err
}

func (f legacyFamily) parse(entries []byte) (rules []legacyRule, err error) {
	const verdictDrop, verdictSize = -1, 4
	chain := ""
	for offset := 0; offset+f.entrySize <= len(entries); {
		entry := entries[offset:]
		targetAt, size := int(binary.NativeEndian.Uint16(entry[f.offsetsAt:])), int(binary.NativeEndian.Uint16(entry[f.offsetsAt+2:]))
		if targetAt < f.entrySize || size < targetAt+extensionHeader || size > len(entry) {
			return nil, errors.New("cannot read the entry at " + strconv.Itoa(offset))
		}
		rule := f.conditionsOf(entry[:targetAt])
		switch name, data := extension(entry[targetAt:size]); {
		case name == "ERROR": // it heads a user's chain
			chain = unix.ByteSliceToString(data)
		case name == "REJECT":
			rule.stops = true
		case name == "" && len(data) >= verdictSize:
			verdict := int(int32(binary.NativeEndian.Uint32(data)))
			rule.stops, rule.jumpsTo = verdict == verdictDrop, verdict
		}
		rule.offset, rule.chain = offset, chain
		rules = append(rules, rule)
		offset += size
	}
	return rules, nil
}

// conditionsOf takes an entry without its target.
func (f legacyFamily) conditionsOf(entry []byte) (rule legacyRule) {
	devices := entry[f.devicesAt:]
	rule.devices = []string{unix.ByteSliceToString(devices[:unix.IFNAMSIZ]), unix.ByteSliceToString(devices[unix.IFNAMSIZ:][:unix.IFNAMSIZ])}
	rule.hasCondition = slices.Max(entry[:f.conditionsSize]) != 0
	for matches := entry[f.entrySize:]; len(matches) >= extensionHeader; {
		size := min(max(int(binary.NativeEndian.Uint16(matches)), extensionHeader), len(matches))
		if name, data := extension(matches[:size]); name == "comment" {
			rule.comment = unix.ByteSliceToString(data)
		} else {
			rule.hasCondition = true
		}
		matches = matches[size:]
	}
	return rule
}

// extension splits a match or a target.
func extension(raw []byte) (name string, data []byte) {
	const nameAt, revisionAt = 2, 31
	return unix.ByteSliceToString(raw[nameAt:revisionAt]), raw[extensionHeader:]
}
