package node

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
	"tailscale.com/wgengine"
)

// WireGuard's readers take their buffers as they start, which is before tsnet lets anyone
// reach the pool. Those of the network call into the node first, and wait there for the budget.
// That of the device does not, so its first batch may be outside it. If any of this stops working, only memory is lost.

// receiverStarts is in the line that each reader of the network logs.
const receiverStarts = "Routine: receive incoming %s - started"

func (n *Node) awaitBudget() {
	const limit = 5 * time.Second // tsnet may fail before it calls attach
	select {
	case <-n.budgeted:
	case <-time.After(limit):
	}
}

func (n *Node) budgetBuffers(engine wgengine.Engine, wrapper *tstun.Wrapper) {
	defer close(n.budgeted)
	if pool := bufferPool(engine); pool != nil {
		spare := spareBuffers(runtime.GOMAXPROCS(0), debug.SetMemoryLimit(-1)-BufferMemory())
		n.internals.Load().buffers = governBuffers(pool, &stock, readerBuffers, spare)
	}
	bufs := deviceBuffersOf(wrapper)
	for _, buf := range bufs {
		releasePages(buf)
	}
	if count := int64(len(bufs)); count > 0 {
		stock.count.Add(count)
		runtime.AddCleanup(&bufs[0][0], func(count int64) { stock.count.Add(-count) }, count)
	}
}

// bufferPool returns the pool of WireGuard's packet buffers, or nil if it has moved.
func bufferPool(engine wgengine.Engine) *sync.Pool {
	v := reflect.ValueOf(engine)
	for _, field := range []string{"wgdev", "pool", "messageBuffers", "pool"} {
		v = reflect.Indirect(v)
		if v.Kind() != reflect.Struct {
			return nil
		}
		v = v.FieldByName(field)
	}
	if !v.IsValid() || v.Type() != reflect.TypeFor[sync.Pool]() {
		return nil
	}
	return (*sync.Pool)(v.Addr().UnsafePointer())
}

// deviceBuffersOf returns those into which tsnet will read the device, or nil if they have moved.
// tsnet's reader may be storing each slice again, with the same array and capacity, which are all that this takes.
//
//go:norace
func deviceBuffersOf(wrapper *tstun.Wrapper) [][]byte {
	field := reflect.ValueOf(wrapper).Elem().FieldByName("vectorBuffer")
	if !field.IsValid() || field.Type() != reflect.TypeFor[[][]byte]() {
		return nil
	}
	theirs := *(*[][]byte)(field.Addr().UnsafePointer())
	bufs := make([][]byte, len(theirs))
	for i, buf := range theirs {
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
