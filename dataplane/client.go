package dataplane

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/retry"
)

var errClientGone = errors.New("the client reset the connection or stopped answering")

// clientEnd is the stack's end of a client's connection. One goroutine may read
// while another writes. Unlike gonet.TCPConn it allocates nothing for each call,
// lets the reader wait without holding a buffer, and never takes a reset for EOF.
type clientEnd struct {
	ep                 tcpip.Endpoint
	queue              *waiter.Queue
	entry              waiter.Entry
	readable, writable chan struct{}
	window             window
	src                bytes.Reader
	dst                tcpip.SliceWriter

	// done is closed once the connection is over. broken is then final.
	done chan struct{}

	mu         sync.Mutex
	ended      bool
	broken     bool
	sentFIN    bool
	whenBroken func()
}

func newClientEnd(ep tcpip.Endpoint, queue *waiter.Queue, w window) *clientEnd {
	c := &clientEnd{
		ep: ep, queue: queue, window: w,
		readable: make(chan struct{}, 1), writable: make(chan struct{}, 1), done: make(chan struct{}),
	}
	c.entry = waiter.NewFunctionEntry(waiter.ReadableEvents|waiter.WritableEvents|waiter.EventHUp|waiter.EventErr, c.notify)
	queue.EventRegister(&c.entry)
	c.checkEnded()
	return c
}

// notify runs under the endpoint's lock.
func (c *clientEnd) notify(events waiter.EventMask) {
	if events&(waiter.EventHUp|waiter.EventErr) != 0 {
		c.checkEnded()
	}
	if events&waiter.ReadableEvents != 0 {
		retry.Wake(c.readable)
	}
	if events&waiter.WritableEvents != 0 {
		retry.Wake(c.writable)
	}
}

// checkEnded records how the connection ended, if it has. The endpoint's own
// error will not do: it goes to whichever call comes first, and is then gone.
func (c *clientEnd) checkEnded() {
	c.mu.Lock()
	defer c.mu.Unlock()
	state := tcp.EndpointState(c.ep.State())
	if c.ended || state != tcp.StateError && state != tcp.StateClose && state != tcp.StateTimeWait {
		return
	}
	c.ended = true
	c.broken = state == tcp.StateError || state == tcp.StateClose && !c.sentFIN
	close(c.done)
	if c.broken && c.whenBroken != nil {
		c.whenBroken()
	}
}

// onBreak has f called, at most once, if the connection ends other than by two
// FINs. f must not block.
func (c *clientEnd) onBreak(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.whenBroken = f
	if c.broken {
		f()
	}
}

func (c *clientEnd) isBroken() bool {
	c.checkEnded()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.broken
}

// awaitReadable returns once read has something to report.
func (c *clientEnd) awaitReadable() {
	for c.ep.Readiness(waiter.ReadableEvents)&waiter.ReadableEvents == 0 {
		<-c.readable
	}
}

// read does not wait: with nothing to read it returns 0 and no error.
func (c *clientEnd) read(buf []byte) (int, error) {
	c.dst = buf
	res, err := c.ep.Read(&c.dst, tcpip.ReadOptions{})
	c.dst = nil
	switch err.(type) {
	case nil:
		c.ep.ModerateRecvBuf(res.Count)
		return res.Count, nil
	case *tcpip.ErrWouldBlock:
		return 0, nil
	}
	if c.isBroken() {
		return 0, errClientGone
	}
	return 0, io.EOF
}

// write waits until all of b is queued.
func (c *clientEnd) write(b []byte) (int, error) {
	c.src.Reset(b)
	defer c.src.Reset(nil)
	written := 0
	c.window.begin()
	defer func() { c.window.end(written) }()
	for written < len(b) {
		// Atomic holds the lock while it copies, so it takes no byte that it then drops.
		n, err := c.ep.Write(&c.src, tcpip.WriteOptions{Atomic: true})
		written += int(n)
		switch err.(type) {
		case nil:
		case *tcpip.ErrWouldBlock:
			<-c.writable
		default:
			return written, errClientGone
		}
	}
	return written, nil
}

func (c *clientEnd) closeWrite() {
	c.mu.Lock()
	c.sentFIN = true
	c.mu.Unlock()
	_ = c.ep.Shutdown(tcpip.ShutdownWrite) // fails only if the connection is over
}

// flushAndReset gives the client until timeout to take what has been written,
// then resets the connection. A reset discards whatever is still queued, and
// that is often the server's reason for hanging up.
func (c *clientEnd) flushAndReset(timeout time.Duration) {
	// With a buffer of one byte, the endpoint is writable only when it is empty.
	// The stack announces neither that nor the acknowledgement of a FIN.
	c.ep.SocketOptions().SetSendBufferSize(1, true)
	for deadline := time.Now().Add(timeout); !c.flushed() && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
	c.reset()
}

func (c *clientEnd) flushed() bool {
	c.mu.Lock()
	sentFIN, ended := c.sentFIN, c.ended
	c.mu.Unlock()
	if sentFIN {
		return ended || tcp.EndpointState(c.ep.State()) == tcp.StateFinWait2
	}
	return c.ep.Readiness(waiter.WritableEvents)&waiter.WritableEvents != 0
}

func (c *clientEnd) reset() {
	select {
	case <-c.done:
	default:
		c.ep.Abort()
	}
}

// finish waits until the client has acknowledged everything, or is gone.
func (c *clientEnd) finish() {
	c.mu.Lock()
	c.sentFIN = true
	c.mu.Unlock()
	c.ep.Close()
	c.checkEnded()
	// A client need not close its own side, and the stack is silent when it only
	// acknowledges our FIN.
	for backoff := (retry.Backoff{Min: 5 * time.Millisecond, Max: 250 * time.Millisecond}); !c.flushed(); {
		retry.Sleep(context.Background(), backoff.Next(), c.done)
	}
	c.queue.EventUnregister(&c.entry)
}
