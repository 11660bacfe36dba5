package main

import (
	"cmp"
	"context"
	"io/fs"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// followMemoryLimit returns how much memory the process may use, or 0 if nothing says.
// Until stop is called, it has the garbage collector work harder near that limit.
// The runtime follows its CPU limit by itself.
func followMemoryLimit(manyNodes bool) (limit int64, stop func()) {
	var asked int64
	setting := os.Getenv("GOMEMLIMIT")
	if setting != "" && setting != "off" {
		asked = debug.SetMemoryLimit(-1)
	}
	limit = memoryLimit(os.DirFS("/"), asked)
	c := &collector{asked: asked, manyNodes: manyNodes}
	if setting == "" {
		c.limit = limit
	}
	c.start()
	ctx, cancel := context.WithCancel(context.Background())
	var following sync.WaitGroup
	following.Go(func() {
		for retry.Sleep(ctx, 250*time.Millisecond, nil) {
			c.adjust()
		}
	})
	return limit, func() {
		cancel()
		following.Wait()
	}
}

// collectorLimit leaves room for what limit also counts: the program's code and the
// kernel's socket buffers.
func collectorLimit(limit, socketBuffers int64) int64 {
	// Packet buffers count in full for the collector, though at least untouched of them is
	// never resident. Below floor it would run without pause and free nothing.
	const untouched, floor = 32 << 20, 128 << 20
	return max(limit/8*7-max(socketBuffers-untouched, 0), floor)
}

// memoryLimit is the control group's limit, or else asked, or else the machine's memory.
func memoryLimit(root fs.FS, asked int64) int64 {
	machine, group := machineMemory(root), groupLimit(root)
	if machine > 0 && group >= machine { // version 1 spells "no limit" as a huge one
		group = 0
	}
	return cmp.Or(group, asked, machine)
}

func machineMemory(root fs.FS) int64 {
	text, _ := fs.ReadFile(root, "proc/meminfo") // only Linux has it
	_, rest, _ := strings.Cut(string(text), "MemTotal:")
	number, _, _ := strings.Cut(rest, "kB")
	return parseSize(number) << 10
}

// groupLimit is the lowest limit of the process's control group and those above it.
// A container may see its own group at the root, under a name that is not there.
func groupLimit(root fs.FS) (lowest int64) {
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup") // without it, only the root is tried
	version1, version2 := "/", "/"
	for line := range strings.Lines(string(memberships)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		if controllers == "" {
			version2 = group
		} else if slices.Contains(strings.Split(controllers, ","), "memory") {
			version1 = group
		}
	}
	for _, tree := range []struct{ mount, group, file string }{
		{"sys/fs/cgroup", version2, "memory.max"},
		{"sys/fs/cgroup/memory", version1, "memory.limit_in_bytes"},
	} {
		for group := path.Clean("/" + tree.group); ; group = path.Dir(group) {
			text, _ := fs.ReadFile(root, path.Join(tree.mount, group, tree.file))
			if limit := parseSize(string(text)); limit > 0 && (lowest == 0 || limit < lowest) {
				lowest = limit
			}
			if group == "/" {
				break
			}
		}
	}
	return lowest
}

// parseSize returns 0 for what is not a number, such as "max".
func parseSize(text string) int64 {
	size, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return size
}
