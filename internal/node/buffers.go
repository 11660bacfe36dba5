package node

import (
	"runtime"
	"sync"
	"time"

	"github.com/tailscale/wireguard-go/device"
	"golang.org/x/sys/unix"
)

const (
	bufferBatch = 128
	// bufferPatience is how long a shortage may last before the budget gives way. Packets
	// that wait for a handshake keep their buffers, and the handshake needs one too.
	bufferPatience = 20 * time.Millisecond
)

type packetBuffer = [device.MaxMessageSize]byte

// spareBuffers keeps each CPU in work, beside what WireGuard's readers took at their start.
// They are never freed, so they get a quarter of the collector's limit at most.
func spareBuffers(cpus int, memoryLimit int64) int {
	return int(max(4*bufferBatch, min(int64(bufferBatch*(2+2*min(cpus, 8))), memoryLimit/4/device.MaxMessageSize)))
}

// bufferBudget makes WireGuard wait for a packet buffer instead of making another. It
// takes 64 KiB for each packet however small, and would queue a whole TCP window in
// them. Waiting leaves the packets in the socket or the stack, at their own size.
type bufferBudget struct {
	pool  *sync.Pool
	limit int

	mu sync.Mutex
	// free holds what the pool has dropped. A buffer that is made anew is cleared, which
	// makes all of it resident, and not only the page that a packet needs.
	free []*packetBuffer
	// made counts those that exist, and granted is how many may.
	made, granted int
	shortSince    time.Time
}

func newBufferBudget(pool *sync.Pool, limit int) *bufferBudget {
	return &bufferBudget{pool: pool, limit: limit, granted: limit}
}

// installing orders a budget's making before its first use.
var installing sync.Mutex

// govern is not ordered with the pool's first users, which have started. They see
// the old function or the new, and either will do.
//
//go:norace
func (b *bufferBudget) govern() {
	get := b.get
	installing.Lock()
	defer installing.Unlock()
	b.pool.New = get
}

func awaitInstalled() {
	installing.Lock()
	defer installing.Unlock()
}

// get is called when the pool is empty. The pool does not say when it has a buffer
// again, so this gives the others a turn and asks it.
func (b *bufferBudget) get() any {
	awaitInstalled()
	if buf := b.take(); buf != nil {
		runtime.SetFinalizer(buf, b.dropped)
		return buf
	}
	began := time.Now()
	if b.longShort() { // a slow link: there is no hurry
		time.Sleep(time.Millisecond)
	} else {
		runtime.Gosched()
	}
	if time.Since(began) < 5*time.Microsecond { // they are on other CPUs
		_, _ = unix.Select(0, nil, nil, nil, &unix.Timeval{Usec: 20}) // a timer would take a millisecond
	}
	buf := b.pool.Get()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.shortSince = time.Time{}
	return buf
}

func (b *bufferBudget) longShort() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.shortSince.IsZero() && time.Since(b.shortSince) > 2*time.Millisecond
}

func (b *bufferBudget) take() (buf *packetBuffer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch last := len(b.free) - 1; {
	case last >= 0:
		buf, b.free[last], b.free = b.free[last], nil, b.free[:last]
		return buf
	case b.made < b.granted:
	case b.shortSince.IsZero():
		b.shortSince = time.Now()
		return nil
	case time.Since(b.shortSince) < bufferPatience:
		return nil
	default:
		b.granted += bufferBatch
	}
	b.made++
	return new(packetBuffer)
}

func (b *bufferBudget) dropped(buf *packetBuffer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.free) < b.limit { // whatever waits for a handshake leaves the others their share
		b.free = append(b.free, buf)
		return
	}
	b.made--
	b.granted = b.made
}
