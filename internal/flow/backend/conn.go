package backend

import (
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// MostDiscarded is how much is taken from a side whose peer has gone, in the hope that it
// will then read what that peer had sent. One that writes more is taken never to read.
const MostDiscarded = 64 << 20

// Conn is a connection to a backend. Only Close ends it with a FIN. If the
// process is killed the backend gets a reset, so it cannot take half an upload
// for a whole one.
//
// Its kernel buffers are charged to a budget, and kept within what that allows.
type Conn struct {
	stream
	socket        socket
	keepAliveIdle time.Duration
	sawFIN        atomic.Bool

	// writeMu is held for the whole of a Write.
	writeMu  sync.Mutex
	writing  atomic.Bool
	unsent   []byte
	writeErr error
	tryWrite func(fd uintptr) bool // writeUnsent, bound once so that writes do not allocate

	quiet   bool
	tryPeek func(fd uintptr) // peek, bound once

	// The kernel reports a reset once. If a write gets it, the next read sees what
	// looks like a FIN. sendMu makes a write and its record in broken one step.
	sendMu       sync.Mutex
	broken       error
	inLastPacket int

	mu       sync.Mutex
	in, out  buffer
	watchdog *time.Timer // nil once closed
}

// stream is a TCP connection or a Unix socket's.
type stream interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// SetLinger does nothing to a Unix socket, which has no reset.
func (c *Conn) SetLinger(seconds int) error {
	if tcp, ok := c.stream.(*net.TCPConn); ok {
		return tcp.SetLinger(seconds)
	}
	return nil
}

// PeerState reports whether the peer has sent its FIN, and whether the connection is over. Both are false off Linux.
func (c *Conn) PeerState() (finished, over bool) {
	state := c.socket.state()
	return state.sawFIN, state.over
}

// Unacknowledged counts the bytes that the peer has yet to take.
func (c *Conn) Unacknowledged() int { return c.socket.queued(sending) }

// newConn returns a Conn that is charged for, and has no socket yet.
func newConn(memory *limit.Budget) *Conn {
	c := &Conn{}
	c.tryWrite, c.tryPeek = c.writeUnsent, c.peek
	c.in = newBuffer(receiving, memory, leastReceiveBuffer, &c.mu)
	c.out = newBuffer(sending, memory, leastSendBuffer, &c.mu)
	return c
}

// attach is told by prepared whether the handshake offered a window and a segment size of our choice.
func (c *Conn) attach(open stream, timeout time.Duration, prepared bool) {
	const usualKeepAliveIdle = 15 * time.Second // package net's
	raw, _ := open.SyscallConn()                // fails only for a nil connection
	c.stream, c.socket = open, socket{raw}
	_ = c.SetLinger(0) // a broken connection shows in the first read
	c.keepAliveIdle = cmp.Or(KeepAlive(timeout).Idle, usualKeepAliveIdle)
	state := c.socket.state()
	c.mu.Lock()
	defer c.mu.Unlock()
	if !prepared {
		c.in.floor = max(usualBuffer, 4*state.segment)
	}
	c.in.attach(c.socket, state.rtt)
	c.out.attach(c.socket, state.rtt)
	if timeout > 0 {
		c.watch(timeout)
	}
}

// watch resets the connection if what it sends goes unacknowledged for
// timeout. Keep-alive is silent then, and the kernel would retry for a quarter of
// an hour. TCP_USER_TIMEOUT would also end a live backend that has paused reading.
func (c *Conn) watch(timeout time.Duration) {
	// After a long pause the last answer is old, and the next may be on its way. So it takes two looks.
	suspect := false
	c.watchdog = time.AfterFunc(timeout/4, func() {
		defer contain.Connection(c.Reset)
		state := c.socket.state()
		unanswered := state.unanswered && !state.over && c.socket.queued(sending) > 0
		c.mu.Lock()
		dead := suspect && unanswered && state.sinceAck >= timeout
		suspect = unanswered
		if c.watchdog != nil {
			c.watchdog.Reset(timeout / 4)
		}
		c.mu.Unlock()
		if state.sawFIN {
			c.sawFIN.Store(true)
		}
		// Closing would throw away what came before the FIN.
		if dead && (!c.SawFIN() || c.socket.queued(receiving) == 0) {
			c.Reset()
		}
	})
}

// SawFIN reports whether a FIN had come before the backend fell silent, though it may not have been read yet.
func (c *Conn) SawFIN() bool { return c.sawFIN.Load() }

// Forgotten reports whether the backend has sent no data for so long that a keep-alive
// has gone out. A reset may then mean only that its kernel has dropped a socket that
// was closed in good order. It is always false off Linux.
func (c *Conn) Forgotten() bool { return c.socket.state().sinceData >= c.keepAliveIdle }

// Introduce sends a PROXY header, unless version is empty.
func (c *Conn) Introduce(version exposure.ProxyProtocol, flow exposure.Flow) error {
	if version == "" {
		return nil
	}
	number := byte(1)
	if version == exposure.ProxyV2 {
		number = 2
	}
	_, err := proxyproto.HeaderProxyFromAddrs(number, net.TCPAddrFromAddrPort(flow.Src), net.TCPAddrFromAddrPort(flow.Dst)).WriteTo(c)
	return err
}

// Pending reports whether the peer has yet to acknowledge something, and still can.
func (c *Conn) Pending() bool {
	return (c.writing.Load() || c.socket.queued(sending) > 0) && !c.socket.state().over
}

// Flush waits until the backend has acknowledged everything, or has gone, or
// ctx ends. What is still queued is lost to a reset, or to the end of the pod.
func (c *Conn) Flush(ctx context.Context) {
	backoff := retry.Backoff{Min: time.Millisecond, Max: 100 * time.Millisecond}
	for c.Pending() {
		if !backoff.Wait(ctx) {
			return
		}
	}
}

// Close ends the connection in good order.
func (c *Conn) Close() error {
	_ = c.SetLinger(-1) // fails only if it is closed already
	return c.close()
}

// Reset ends the connection with a reset.
func (c *Conn) Reset() { _ = c.close() }

func (c *Conn) close() error {
	c.release()
	return c.stream.Close()
}

func (c *Conn) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watchdog != nil {
		c.watchdog.Stop()
		c.watchdog = nil
	}
	c.in.close()
	c.out.close()
}
