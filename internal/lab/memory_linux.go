package lab

import (
	"errors"
	"os"
	"path/filepath"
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
