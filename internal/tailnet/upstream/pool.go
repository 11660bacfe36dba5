package upstream

import (
	"os"
	"reflect"
	"runtime"
	"runtime/debug"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"tailscale.com/net/tstun"
)

// WireGuard's readers take their buffers as they start, which is before tsnet lets anyone reach the pool.
// Those of the network log a line first, and wait there for the budget. That of the device does not, so its
// first batch is adopted afterwards. If any of this stops working, only memory is lost.

// starting has a place for each tsnet that is starting.
var starting = make(chan struct{}, 2)

// TakeTurnToStart waits until few other tsnets are starting. Each has 8 MiB of buffers resident until budgetBuffers
// gets to them, so dozens at once would overrun a memory limit. One that is slow to call done holds up no other.
func TakeTurnToStart() (done func()) {
	const longest = time.Second
	starting <- struct{}{}
	leave := sync.OnceFunc(func() { <-starting })
	overdue := time.AfterFunc(longest, leave)
	return func() {
		overdue.Stop()
		leave()
	}
}

func (ext *extension) awaitBudget() {
	const limit = 5 * time.Second // tsnet may fail before it calls newExtension
	select {
	case <-ext.budgeted:
	case <-time.After(limit):
	}
}

func (ext *extension) budgetBuffers(engine reflect.Value, wrapper *tstun.Wrapper) {
	defer close(ext.budgeted)
	if pool := reach[sync.Pool](ext, engine, "wgdev", "pool", "messageBuffers", "pool"); pool != nil {
		spare := spareBuffers(runtime.GOMAXPROCS(0), debug.SetMemoryLimit(-1)-BufferMemory())
		ext.buffers = governBuffers(pool, &stock, readerBuffers, spare)
	}
	bufs := ext.deviceBuffers(wrapper)
	for _, buf := range bufs {
		releasePages(buf)
	}
	if count := int64(len(bufs)); count > 0 {
		stock.count.Add(count)
		runtime.AddCleanup(&bufs[0][0], func(count int64) { stock.count.Add(-count) }, count)
	}
}

// deviceBuffers returns those into which tsnet will read the device. tsnet's reader may be
// storing each slice again, with the same array and capacity, which are all that this takes.
//
//go:norace
func (ext *extension) deviceBuffers(wrapper *tstun.Wrapper) [][]byte {
	theirs := reach[[][]byte](ext, reflect.ValueOf(wrapper), "vectorBuffer")
	if theirs == nil {
		return nil
	}
	bufs := make([][]byte, len(*theirs))
	for i, buf := range *theirs {
		bufs[i] = buf[:cap(buf)]
	}
	return bufs
}

// releasePages gives the kernel back the pages of a buffer that holds nothing. The runtime
// clears memory that it has used before, which makes all of it resident.
func releasePages(buf []byte) {
	page := os.Getpagesize()
	startsAPage := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))%uintptr(page) == 0
	// The runtime gives so large an object whole pages, so the last byte of the last one is unused.
	if startsAPage && (len(buf)+1)%page == 0 {
		_ = unix.Madvise(buf, unix.MADV_DONTNEED) // only memory is lost
	}
}
