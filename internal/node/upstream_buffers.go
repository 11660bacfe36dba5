package node

import (
	"bytes"
	"reflect"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"tailscale.com/net/tstun"
	"tailscale.com/wgengine"
)

// WireGuard's readers take their buffers as they start, which is before tsnet lets anyone
// reach the pool. Each calls into the node first, and waits there for the budget.
// If any of this stops working, only memory is lost.

// receiverStarts is in the line that each reader of the network logs.
const receiverStarts = "Routine: receive incoming %s - started"

func (n *Node) awaitBudget() {
	const limit = 5 * time.Second // tsnet may fail before it calls attach
	select {
	case <-n.budgeted:
	case <-time.After(limit):
	}
}

// BatchSize is the first call of the device's reader.
func (d *ownedDevice) BatchSize() int {
	d.node.holdDeviceReader()
	return d.Device.BatchSize()
}

func (d *ownedTUN) BatchSize() int {
	d.node.holdDeviceReader()
	return d.GRODevice.BatchSize()
}

// holdDeviceReader lets any other caller go on. One of those is the start-up that it waits for.
func (n *Node) holdDeviceReader() {
	select {
	case <-n.budgeted:
	default:
		if bytes.Contains(debug.Stack(), []byte(".RoutineReadFromTUN(")) {
			n.awaitBudget()
		}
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
func deviceBuffersOf(wrapper *tstun.Wrapper) [][]byte {
	field := reflect.ValueOf(wrapper).Elem().FieldByName("vectorBuffer")
	if !field.IsValid() || field.Type() != reflect.TypeFor[[][]byte]() {
		return nil
	}
	return *(*[][]byte)(field.Addr().UnsafePointer())
}
