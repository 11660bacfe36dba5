package upstream

import (
	"runtime"
	"sync"
	"time"

	"github.com/tailscale/wireguard-go/device"
	"golang.org/x/sys/unix"
)

const (
	bufferBatch = 128
	// readerBuffers are held by WireGuard's four readers, whether packets come or not.
	readerBuffers = 4 * bufferBatch
	// bufferPatience is how long a shortage may last before the budget gives way. Packets
	// that wait for a handshake keep their buffers, and the handshake needs one too.
	bufferPatience = 20 * time.Millisecond
)

type packetBuffer = [device.MaxMessageSize]byte

// spareBuffers keeps each CPU in work, beside what WireGuard's readers hold.
// They are never freed, so they get a quarter of the collector's limit at most.
func spareBuffers(cpus int, memoryLimit int64) int {
	return int(max(4*bufferBatch, min(int64(bufferBatch*(2+2*min(cpus, 8))), memoryLimit/4/device.MaxMessageSize)))
}

// bufferBudget makes one node's WireGuard wait for a packet buffer instead of making another.
// It takes 64 KiB for each packet however small, and would queue a whole TCP window in
// them. Waiting leaves the packets in the socket or the stack, at their own size.
type bufferBudget struct {
	pool  *sync.Pool
	stock *bufferStock
	// held is how many never come back, and spare how many more there may be.
	held, spare int

	mu sync.Mutex
	// made counts those that the node has, and granted is how many it may.
	made, granted int
	shortSince    time.Time
	// first has those that it has made, for as long as others may be adopted.
	first map[*packetBuffer]bool
}

// governBuffers comes before the pool's first use, but for that of the device's reader, which may be running.
func governBuffers(pool *sync.Pool, stock *bufferStock, held, spare int) *bufferBudget {
	b := &bufferBudget{pool: pool, stock: stock, held: held, spare: spare, granted: held + spare, first: map[*packetBuffer]bool{}}
	ready := make(chan struct{})
	defer close(ready)
	pool.New = func() any {
		<-ready // nothing else orders that reader after the writes of b
		return b.get()
	}
	return b
}

// get is called when the pool is empty. The pool does not say when it has a buffer
// again, so this gives the others a turn and asks it.
func (b *bufferBudget) get() any {
	allowed := b.allowOne()
	if allowed {
		buf := b.stock.take()
		runtime.SetFinalizer(buf, b.dropped)
		b.noteMade(buf)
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

func (b *bufferBudget) noteMade(buf *packetBuffer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.first) >= b.held+b.spare { // the adoption is not going to come
		b.first = nil
	}
	if b.first != nil {
		b.first[buf] = true
	}
}

// adopt takes in a buffer that holds nothing, unless the budget has made it.
func (b *bufferBudget) adopt(buf *packetBuffer) {
	releasePages(buf[:])
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.first == nil || b.first[buf] {
		return
	}
	b.first[buf] = true
	b.made++
	b.stock.count.Add(1)
	runtime.SetFinalizer(buf, b.dropped)
}

func (b *bufferBudget) endAdoption() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.first = nil
}

func (b *bufferBudget) longShort() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.shortSince.IsZero() && time.Since(b.shortSince) > 2*time.Millisecond
}

func (b *bufferBudget) allowOne() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.made < b.granted:
	case b.shortSince.IsZero():
		b.shortSince = time.Now()
		return false
	case time.Since(b.shortSince) < bufferPatience:
		return false
	default:
		b.granted += bufferBatch
	}
	b.made++
	return true
}

func (b *bufferBudget) dropped(buf *packetBuffer) {
	kept := b.stock.keep(buf, b.spare)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.made--
	if !kept { // whatever waits for a handshake leaves the others their share
		b.granted = max(b.held+b.spare, b.granted-1)
	}
}
