package serve

import (
	"io"
	"sync"

	"github.com/tsappliance/tsappliance/internal/budget"
)

// What is held apart from socket buffers and copy buffers: goroutines, bufio and state.
const (
	connCost        = 28 << 10
	backendConnCost = 24 << 10
	// tlsCost is a record each way, and the goroutines of HTTP/2.
	tlsCost     = 56 << 10
	requestCost = 16 << 10
	copierCost  = 4 << 10
	// uploadCost is the buffer with which net/http copies a request's body.
	uploadCost = 32 << 10
	// funnelBuffer is what tsnet's own stack may queue each way. It cannot be set.
	funnelBuffer = 1 << 20

	// The HTTP/2 windows of a client's connection, usually and when memory is short.
	wideUploadWindow, narrowUploadWindow = 1 << 20, 64 << 10
	// bulk is how much must have come before a sender is taken to fill its window.
	bulk = 4 << 10
)

// A large buffer holds as many whole segments as WireGuard can give the kernel at once.
var largeBuffers, smallBuffers = &bufferPool{size: 51 * 1180}, &bufferPool{size: bulk}

type bufferPool struct {
	size int
	// pool holds pointers to slices. spare keeps the pointers meanwhile, so that Put does not allocate.
	pool, spare sync.Pool
}

func (p *bufferPool) Get() []byte {
	kept, ok := p.pool.Get().(*[]byte)
	if !ok {
		return make([]byte, p.size)
	}
	buf := *kept
	*kept = nil
	p.spare.Put(kept)
	return buf
}

func (p *bufferPool) Put(buf []byte) {
	kept, ok := p.spare.Get().(*[]byte)
	if !ok {
		kept = new([]byte)
	}
	*kept = buf
	p.pool.Put(kept)
}

// short reports whether new buffers and windows should be small.
func short(memory *budget.Budget) bool { return memory.Used() > memory.Size()/4 }

// nearlyFull reports whether what is left should be kept for the tailnet's traffic.
func nearlyFull(memory *budget.Budget) bool { return memory.Used() > memory.Size()/4*3 }

func (s *Server) admit(from *caller, cost int) bool {
	if from.via == viaFunnel && nearlyFull(s.memory) {
		return false
	}
	return s.memory.Admit(cost)
}

// backendWindow is the HTTP/2 window of each answer from a backend.
func backendWindow(memory *budget.Budget) int {
	return int(min(max(memory.Size()/256, 64<<10), 4<<20-1))
}

// backlog is a queue that someone else keeps, such as an HTTP/2 window. It is empty while
// its readers wait for data, so it is charged only while one of them is busy elsewhere.
type backlog struct {
	mu     sync.Mutex
	size   int
	busy   int
	charge budget.Allowance
}

func newBacklog(memory *budget.Budget, size int) *backlog {
	return &backlog{size: size, charge: memory.Open(0, 0)}
}

func (b *backlog) add(readers int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.busy += readers
	b.charge.Set(min(b.busy, 1) * b.size)
}

// backlogReader reads from a backlog.
type backlogReader struct {
	io.ReadCloser
	backlog *backlog

	mu         sync.Mutex
	total      int64
	busy, over bool
}

func (r *backlogReader) Read(p []byte) (int, error) {
	r.mark(0, false)
	n, err := r.ReadCloser.Read(p)
	r.mark(n, err == nil)
	return n, err
}

func (r *backlogReader) mark(read int, busy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.total += int64(read)
	busy = busy && !r.over && r.total >= bulk
	if busy && !r.busy {
		r.backlog.add(1)
	} else if r.busy && !busy {
		r.backlog.add(-1)
	}
	r.busy = busy
}

// release ends the charge, and leaves the source open.
func (r *backlogReader) release() {
	r.mu.Lock()
	r.over = true
	r.mu.Unlock()
	r.mark(0, false)
}

func (r *backlogReader) Close() error {
	r.release()
	return r.ReadCloser.Close()
}
