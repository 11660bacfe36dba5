//go:build linux

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func readUnit(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../deploy/systemd/tsappliance.service")
	lab.Must(t, "read the unit", err)
	return string(text)
}

// unitSettings returns each value of a key.
func unitSettings(t *testing.T, key string) (values []string) {
	t.Helper()
	for line := range strings.Lines(readUnit(t)) {
		if value, ok := strings.CutPrefix(line, key+"="); ok {
			values = append(values, strings.TrimSpace(value))
		}
	}
	return values
}

func systemdAnalyze(t *testing.T, args ...string) string {
	t.Helper()
	_, err := exec.LookPath("systemd-analyze")
	lab.Need(t, "systemd-analyze", err)
	out, err := exec.CommandContext(t.Context(), "systemd-analyze", args...).CombinedOutput()
	lab.Must(t, "run systemd-analyze:\n"+string(out), err)
	return string(out)
}

func TestSystemdUnitIsValidAndHardened(t *testing.T) {
	t.Parallel()
	unit := filepath.Join(t.TempDir(), "tsappliance.service")
	text := strings.ReplaceAll(readUnit(t), "/usr/local/bin", lab.Product(t)) // the program must exist
	lab.Must(t, "copy the unit", os.WriteFile(unit, []byte(text), 0o644))
	// An unknown key is only a warning.
	if out := systemdAnalyze(t, "verify", unit); strings.Contains(out, "tsappliance") {
		t.Errorf("systemd-analyze says:\n%s", out)
	}
	systemdAnalyze(t, "security", "--offline=true", "--threshold=20", unit)
}

// systemCalls expands the groups among names.
func systemCalls(t *testing.T, names []string) (calls []string) {
	t.Helper()
	for _, name := range names {
		if !strings.HasPrefix(name, "@") {
			calls = append(calls, name)
			continue
		}
		var members []string
		for _, match := range regexp.MustCompile(`(?m)^ +([@\w-]+)$`).FindAllStringSubmatch(systemdAnalyze(t, "syscall-filter", name), -1) {
			members = append(members, match[1])
		}
		calls = append(calls, systemCalls(t, members)...)
	}
	return calls
}

// TestSystemdUnitAllowsWhatTheProgramDoes traces a login, a certificate, traffic, a reload and a stop.
func TestSystemdUnitAllowsWhatTheProgramDoes(t *testing.T) {
	_, err := exec.LookPath("strace")
	lab.Need(t, "strace", err)
	if os.Getenv("TSAPPLIANCE_TEST_RACE") == "1" {
		t.Skip("the race detector makes system calls of its own")
	}
	s := newWebSite(t, tailnet.Options{})
	s.usePebble(t, longLife)
	serveName(t, s.backend, 7000, "backend")
	s.DNS.Set("db.test", s.backend.IPv4)
	told := listenAsSystemd(t, s.pod)
	s.pod.WriteFile(t, "/apps/none.yaml", "apiVersion: v1\nkind: Namespace\nmetadata: {name: apps}\n")
	// With -D the program takes the shell's process, and so gets the test's signals.
	line := "exec strace -D -f -qq -o /state/trace tsappliance run -f /apps --admin-addr 127.0.0.1:9002 " +
		"--dnat db.test --https 443=http://db.test:7000 " + strings.Join(s.pod.Flags, " ")
	a := &lab.Appliance{Pod: s.pod, Process: s.pod.Shell(t, line), Admin: at(loopback, 9002)}
	a.WaitReady(t)
	waitTold(t, told, "READY=1")
	s.client.Reach(t, a)
	wantName(t, s.client, "tcp", at(a.Node4, 7000), "backend")
	wantName(t, s.client, "udp", at(a.Node4, 7000), "backend")
	a.Signal(t, syscall.SIGHUP)
	a.Stop(t)
	var trace []byte
	lab.WaitFor(t, "the end of the trace", func() error {
		trace, _ = os.ReadFile(s.pod.Path("/state/trace")) // a failure is tried again
		return contains(string(trace), "exit_group(", "socket(AF_NETLINK")
	})

	var allowed, denied []string
	for _, filter := range unitSettings(t, "SystemCallFilter") {
		if names, denies := strings.CutPrefix(filter, "~"); denies {
			denied = append(denied, systemCalls(t, strings.Fields(names))...)
		} else {
			allowed = append(allowed, systemCalls(t, strings.Fields(names))...)
		}
	}
	for _, call := range distinctMatches(`(?m)^\d+ +(\w+)\(`, trace) {
		if !slices.Contains(allowed, call) || slices.Contains(denied, call) {
			t.Errorf("the unit forbids the system call %s", call)
		}
	}
	families := strings.Fields(strings.Join(unitSettings(t, "RestrictAddressFamilies"), " "))
	for _, family := range distinctMatches(`socket\((AF_\w+)`, trace) {
		if !slices.Contains(families, family) {
			t.Errorf("the unit forbids sockets of %s", family)
		}
	}
	if found := distinctMatches(`(PROT_WRITE\|PROT_EXEC|mprotect\(.*PROT_EXEC)`, trace); len(found) > 0 {
		t.Errorf("MemoryDenyWriteExecute forbids %v", found)
	}
}

// distinctMatches returns the texts that the pattern's first group takes.
func distinctMatches(pattern string, text []byte) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(text, -1) {
		found = append(found, string(match[1]))
	}
	slices.Sort(found)
	return slices.Compact(found)
}
