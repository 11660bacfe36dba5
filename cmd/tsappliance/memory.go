package main

import (
	"os"
	"runtime/debug"
	"strconv"
	"strings"
)

// followMemoryLimit has the garbage collector work harder near the container's limit.
// The runtime follows its CPU limit by itself. The rest is left for what the limit also
// counts: the program's code and the kernel's socket buffers.
func followMemoryLimit() {
	if os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	for _, path := range []string{"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"} {
		text, _ := os.ReadFile(path)
		// Packet buffers count in full for the collector, though little of them is ever
		// resident. Below this floor it would run without pause and free nothing.
		const floor = 128 << 20
		if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
			debug.SetMemoryLimit(max(limit/8*7, floor))
			return
		}
	}
}
