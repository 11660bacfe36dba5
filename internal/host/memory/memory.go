// Package memory finds out how much memory the process may use, and keeps the garbage collector's settings
// true to that. The runtime follows its CPU limit by itself. [Follow] works until its stop is called.
package memory

import (
	"cmp"
	"context"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Follow returns how much memory the process may use, or 0 if nothing says. Until stop is called,
// it has the garbage collector work harder near that limit. setting is the value of GOMEMLIMIT.
func Follow(setting string, manyNodes bool) (limit int64, stop func()) {
	var asked int64
	if setting != "" && setting != "off" {
		asked = debug.SetMemoryLimit(-1)
	}
	limit = memoryLimit(asked)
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
func memoryLimit(asked int64) int64 {
	machine := machineMemory()
	group, _ := memlimit.FromCgroup() // it is 0 if there is no limit, or none can be read
	if machine > 0 && group >= uint64(machine) {
		group = 0
	}
	return cmp.Or(int64(group), asked, machine)
}

// machineMemory returns 0 on a system other than Linux.
func machineMemory() int64 {
	text, _ := os.ReadFile("/proc/meminfo")
	_, rest, _ := strings.Cut(string(text), "MemTotal:")
	number, _, _ := strings.Cut(rest, "kB")
	kilobytes, _ := strconv.ParseInt(strings.TrimSpace(number), 10, 64)
	return kilobytes << 10
}
