package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// LimitMemory makes a control group under the test's own, and shows it to the container.
// join moves a process into it. It needs the memory controller of cgroup version 1.
func (c *Container) LimitMemory(t testing.TB, bytes int) (join func(*Process)) {
	t.Helper()
	const mount = "/sys/fs/cgroup/memory"
	memberships, err := os.ReadFile("/proc/self/cgroup")
	_, rest, found := strings.Cut(string(memberships), ":memory:")
	if own, _, _ := strings.Cut(rest, "\n"); found {
		rest, err = os.MkdirTemp(filepath.Join(mount, own), "tsappliance-")
	} else if err == nil {
		err = errors.New("this system has none")
	}
	Need(t, "a version 1 memory cgroup", err)
	dir := rest
	t.Cleanup(func() { WaitFor(t, "the cgroup to empty", func() error { return os.Remove(dir) }) })
	Must(t, "limit memory", errors.Join(os.Chmod(dir, 0o755), os.WriteFile(filepath.Join(dir, "memory.limit_in_bytes"), []byte(strconv.Itoa(bytes)), 0)))
	c.binds[mount] = dir // a container sees its own group at the root
	Must(t, "make a mount point", os.MkdirAll(c.Path(mount), 0o755))
	return func(p *Process) {
		Must(t, "join the cgroup", os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(p.PID())), 0))
	}
}

// RunLimited is Run in a control group of its own, which the process is in from its start.
func (p *Pod) RunLimited(t testing.TB, bytes int, args ...string) *Appliance {
	t.Helper()
	join := p.LimitMemory(t, bytes)
	admin := netip.MustParseAddrPort("127.0.0.1:9002")
	args = slices.Concat(p.Flags, []string{"--admin-addr", admin.String()}, args)
	process := p.Shell(t, "until [ -e /go ]; do sleep 0.01; done; exec tsappliance run "+strings.Join(args, " "))
	join(process)
	p.WriteFile(t, "/go", "")
	a := &Appliance{Pod: p, Process: process, Admin: admin}
	a.WaitReady(t)
	return a
}

// ResidentMemory is in bytes, and includes the program's code.
func (p *Process) ResidentMemory(t testing.TB) int {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.PID()))
	Must(t, "read the process's memory", err)
	var mapped, resident int
	_, err = fmt.Sscan(string(text), &mapped, &resident)
	Must(t, "parse the process's memory", err)
	return resident * os.Getpagesize()
}

// socketMemory matches what is received, reserved and queued to be sent, as ss prints it.
var socketMemory = regexp.MustCompile(`skmem:\(r(\d+),rb\d+,t\d+,tb\d+,f(\d+),w(\d+),`)

// SocketMemory is how many bytes the kernel holds in the buffers of the host's TCP sockets.
// A version 2 control group counts them against its limit, and a version 1 group does not.
func (h *Host) SocketMemory(t testing.TB) (total int) {
	t.Helper()
	for _, match := range socketMemory.FindAllStringSubmatch(h.Command(t, "ss", "-Htnm"), -1) {
		for _, number := range match[1:] {
			bytes, err := strconv.Atoi(number)
			Must(t, "parse "+match[0], err)
			total += bytes
		}
	}
	return total
}
