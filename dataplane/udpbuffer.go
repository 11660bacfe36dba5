package dataplane

import (
	"sync"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// leastDatagramBuffer holds a few answers. An empty buffer takes a datagram of any size.
	leastDatagramBuffer = 16 << 10
	// A socket is busy if it gets busyDatagrams in each busyInterval.
	busyDatagrams = 8
	busyInterval  = time.Second
)

// receiveBuffer keeps the kernel's buffer of a UDP socket within the memory budget. Among
// many flows it starts below the host's usual size, and has that only while it is busy.
type receiveBuffer struct {
	socket *udpSocket
	usual  int
	count  int // datagrams since the last review; it belongs to the socket's reader

	mu        sync.Mutex
	allowance limit.Allowance
	closed    bool
}

func newReceiveBuffer(socket *udpSocket, memory *limit.Budget) *receiveBuffer {
	b := &receiveBuffer{socket: socket}
	_ = socket.raw.Control(func(fd uintptr) { // neither can fail on a new socket
		b.usual, _ = syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF)
	})
	b.allowance = memory.Open(leastDatagramBuffer, b.usual)
	if b.allowance.Size() < b.usual {
		socket.setReceiveBuffer(b.allowance.Size())
	}
	return b
}

// received counts a datagram.
func (b *receiveBuffer) received() {
	b.count++
	if b.count == busyDatagrams {
		b.resize(b.usual)
	}
}

// review is due when the socket's read deadline passes.
func (b *receiveBuffer) review() {
	want := b.usual
	if b.count < busyDatagrams {
		want = 0
	}
	b.count = 0
	b.resize(want)
}

func (b *receiveBuffer) resize(want int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed || b.allowance.Start() >= b.usual {
		return
	}
	now := time.Now()
	size := b.allowance.Permit(max(want, b.allowance.Start()), now)
	b.allowance.Set(size)
	b.socket.setReceiveBuffer(size)
	var nextReview time.Time
	if want > 0 {
		nextReview = now.Add(busyInterval)
	}
	_ = b.socket.conn.SetReadDeadline(nextReview) // a closed socket shows in the read
}

func (b *receiveBuffer) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.allowance.Close()
}
