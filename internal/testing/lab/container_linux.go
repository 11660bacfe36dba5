package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// StateDir is the only writable directory in a Container, as its processes see it.
const StateDir = "/state"

// Nobody is the user of an unprivileged Container.
const Nobody = 65532

// Container is a place to run programs that looks like an image built FROM
// scratch: a read-only root with /bin, /proc, /dev/null and StateDir. Its
// mounts exist only in the private mount namespace of each process.
type Container struct {
	*Host
	// Env is the whole environment of the processes started from now on.
	Env []string
	// Capabilities, if not nil, are all that root has.
	Capabilities []uintptr
	// ReadOnlySysctls mounts /proc/sys as a container runtime does.
	ReadOnlySysctls bool

	root string
	uid  int
	// binds maps a path in the container to the machine's.
	binds  map[string]string
	volume *Volume // may be nil
}

// NewContainer returns a container on h with the programs of the directory bin.
// Root gets /dev/net/tun; any other user gets no capability and cannot gain one.
func NewContainer(t testing.TB, h *Host, bin string, uid int) *Container {
	t.Helper()
	root := shortTempDir(t)
	c := &Container{Host: h, root: root, uid: uid, binds: map[string]string{}}
	Must(t, "make a root", errors.Join(os.Chmod(root, 0o755), os.Mkdir(c.Path(StateDir), 0o700)))
	Need(t, "root, to give files away", os.Chown(c.Path(StateDir), uid, uid))

	c.bind(t, "/bin", bin)
	c.bind(t, "/proc", "/proc")
	c.bind(t, "/dev/null", "/dev/null")
	if uid == 0 {
		c.bind(t, "/dev/net/tun", "/dev/net/tun")
	}
	if raceEnabled() {
		// The race detector links the C library.
		for _, dir := range []string{"/lib", "/lib64", "/usr/lib"} {
			if _, err := os.Stat(dir); err == nil {
				c.bind(t, dir, dir)
			}
		}
	}
	return c
}

// shortTempDir stands in for t.TempDir, whose name is too long for a socket's path.
func shortTempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "lab")
	Must(t, "make a directory", err)
	t.Cleanup(func() { Must(t, "remove "+dir, os.RemoveAll(dir)) })
	return dir
}

// Path returns where the test finds a file of the container.
func (c *Container) Path(name string) string { return filepath.Join(c.root, name) }

// WriteFile puts a file in the container. Running processes see it at once.
func (c *Container) WriteFile(t testing.TB, name, text string) {
	t.Helper()
	Must(t, "write "+name, os.MkdirAll(filepath.Dir(c.Path(name)), 0o755))
	Must(t, "write "+name, os.WriteFile(c.Path(name), []byte(text), 0o644))
}

func (c *Container) bind(t testing.TB, name, source string) {
	t.Helper()
	info, err := os.Stat(source)
	Need(t, source, err)
	if info.IsDir() {
		Must(t, "make a mount point", os.MkdirAll(c.Path(name), 0o755))
	} else {
		c.WriteFile(t, name, "")
	}
	c.binds[name] = source
}

// Install shows a directory of the machine's at name.
func (c *Container) Install(t testing.TB, dir, name string) {
	t.Helper()
	c.bind(t, name, dir)
}

// MakeWritable lets the processes started from now on write a file or a directory.
func (c *Container) MakeWritable(name string) { c.binds[name] = c.Path(name) }

// bindSystem adds the machine's programs and libraries.
func (c *Container) bindSystem(t testing.TB) {
	t.Helper()
	for _, dir := range []string{"/usr", "/lib", "/lib64"} {
		if _, err := os.Stat(dir); err == nil {
			c.bind(t, dir, dir)
		}
	}
}

// Remove takes a file or a mount away from the processes started from now on.
func (c *Container) Remove(t testing.TB, name string) {
	t.Helper()
	delete(c.binds, name)
	Must(t, "remove "+name, os.Remove(c.Path(name)))
}

// confine prepares the calling thread, for good, to fork a process of the container.
func (c *Container) confine() error {
	if err := unix.Setns(int(c.ns), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter %s: %w", c.Name, err)
	}
	if err := c.mount(); err != nil {
		return err
	}
	if c.uid == 0 && c.Capabilities == nil {
		return nil
	}
	// The other sets follow from this one and the user. EINVAL marks the last capability.
	for capability := uintptr(0); ; capability++ {
		if slices.Contains(c.Capabilities, capability) {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		} else if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
}

func (c *Container) mount() error {
	if c.volume != nil {
		if err := c.volume.enter(); err != nil {
			return fmt.Errorf("reach the volume: %w", err)
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	type mount struct {
		source, target string
		flags          uintptr
	}
	// The first keeps the rest from propagating to the machine.
	mounts := []mount{
		{"", "/", unix.MS_REC | unix.MS_PRIVATE},
		{c.root, c.root, unix.MS_BIND | unix.MS_REC},
		{c.Path(StateDir), c.Path(StateDir), unix.MS_BIND},
	}
	for name, source := range c.binds {
		mounts = append(mounts, mount{source, c.Path(name), unix.MS_BIND | unix.MS_REC})
	}
	if sys := c.Path("/proc/sys"); c.ReadOnlySysctls {
		mounts = append(mounts, mount{sys, sys, unix.MS_BIND}, mount{"", sys, unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY})
	}
	for _, m := range append(mounts, mount{"", c.root, unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY}) {
		if err := unix.Mount(m.source, m.target, "", m.flags, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	return nil
}
