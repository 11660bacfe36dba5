package main

import (
	"testing"
	"testing/fstest"
)

func TestMemoryLimit(t *testing.T) {
	const (
		machine = 8 << 30
		v1, v2  = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
		self    = "proc/self/cgroup"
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
		"version 1 under the host's name": {files{self: "4:memory:/docker/1\n", v1 + "memory.limit_in_bytes": "1000\n"}, 0, 1000},
		"version 1 without a limit":       {files{self: "4:memory:/\n", v1 + "memory.limit_in_bytes": "9223372036854771712\n"}, 5, 5},
		"version 2 without a limit":       {files{self: "0::/\n", v2 + "memory.max": "max\n"}, 0, machine},
		"nothing to read":                 {files{"proc/meminfo": ""}, 0, 0},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal:        8388608 kB\nMemFree: 1 kB\n")}}
		for name, text := range c.files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := memoryLimit(root, c.asked); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestGarbageFollowsWhatIsResident(t *testing.T) {
	const mb = 1 << 20
	for _, c := range []struct {
		gogc          int
		live, buffers int64
		want          int
	}{{100, 0, 0, 100}, {100, 1050 * mb, 1000 * mb, 4}, {200, 1050 * mb, 1000 * mb, 9}, {100, 9000 * mb, 8990 * mb, 1}, {100, 2000 * mb, 1000 * mb, 50}} {
		if got := percentFor(c.gogc, c.live, c.buffers); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestOneNodesGarbageGrowsWithHalfItsHeap(t *testing.T) {
	const mb = 1 << 20
	for live, want := range map[int64]int{0: 100, 40 * mb: 100, 80 * mb: 50, 1040 * mb: 48} {
		if got := percentAlone(100, live, 40*mb); got != want {
			t.Errorf("%d MB: %d%%, want %d%%", live/mb, got, want)
		}
	}
}
