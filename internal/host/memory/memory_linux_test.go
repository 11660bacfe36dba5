package memory

import (
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func TestMemoryLimit(t *testing.T) {
	const (
		machine = 8 << 30
		v1, v2  = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
		self    = "proc/self/cgroup"
		mounts  = "proc/self/mountinfo"
	)
	type files map[string]string
	for name, c := range map[string]struct {
		files       files
		asked, want int64
	}{
		"version 2 at the root": {files{self: "0::/\n", v2 + "memory.max": "1000\n"}, 5, 1000},
		"version 2 below it":    {files{self: "0::/a/b\n", v2 + "a/b/memory.max": "1000\n"}, 0, 1000},
		"a parent's limit": {
			files{self: "0::/a/b\n", v2 + "a/b/memory.max": "max\n", v2 + "a/memory.max": "900\n", v2 + "memory.max": "950"}, 0, 900,
		},
		"version 1 below the root": {
			files{self: "5:cpu:/x\n4:memory,pids:/a\n0::/\n", v1 + "a/memory.limit_in_bytes": "1000\n"}, 0, 1000,
		},
		"version 1 under the host's name": {
			files{self: "4:memory:/docker/1\n", mounts: mounted("/docker/1"), v1 + "memory.limit_in_bytes": "1000\n"}, 0, 1000,
		},
		"a limit above the machine's": {files{self: "0::/\n", v2 + "memory.max": "9000000000\n"}, 0, machine},
		"version 1 without a limit":   {files{self: "4:memory:/\n", v1 + "memory.limit_in_bytes": "9223372036854771712\n"}, 5, 5},
		"version 2 without a limit":   {files{self: "0::/\n", v2 + "memory.max": "max\n"}, 0, machine},
		"nothing to read":             {files{"proc/meminfo": ""}, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			all := files{"proc/meminfo": "MemTotal:        8388608 kB\nMemFree: 1 kB\n", mounts: mounted("/")}
			maps.Copy(all, c.files)
			root := t.TempDir()
			for name, text := range all {
				path := filepath.Join(root, name)
				lab.Must(t, "make a directory", os.MkdirAll(filepath.Dir(path), 0o755))
				lab.Must(t, "write a file", os.WriteFile(path, []byte(text), 0o644))
			}
			if got := limitUnder(t, root, c.asked); got != c.want {
				t.Errorf("got %d, want %d", got, c.want)
			}
		})
	}
}

// mounted returns a table of mounts in which version 1's tree begins at group.
func mounted(group string) string {
	return "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n" +
		"31 30 0:27 " + group + " /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory,pids\n"
}

// limitUnder calls memoryLimit on a thread that has its own root directory, and that ends with the call.
func limitUnder(t *testing.T, root string, asked int64) (limit int64) {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = unix.Chroot(root)
		}
		if err == nil {
			limit = memoryLimit(asked)
		}
		done <- err
	}()
	lab.Need(t, "the right to change the root directory", <-done)
	return limit
}

// The main thread stands for the process in /proc, and could not end. This keeps limitUnder off it.
func init() { runtime.LockOSThread() }
