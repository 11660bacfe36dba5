package dataplane

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// servedConn is a client's connection in the hands of an HTTP server.
type servedConn struct {
	client      *clientEnd
	m           *protocolMetrics
	read, write direction
	dst         tcpip.SliceWriter // read's lock guards it

	resets    atomic.Bool
	closed    chan struct{}
	closeOnce sync.Once
}

// direction has the deadline of the reads or the writes, and lets one of them run at a time.
type direction struct {
	mu       sync.Mutex
	ready    chan struct{}
	deadline atomic.Pointer[time.Time]
	timer    *time.Timer
}

func (d *direction) setDeadline(t time.Time) {
	if t.IsZero() {
		d.deadline.Store(nil)
		return // a wait that ends too early looks again
	}
	d.deadline.Store(&t)
	retry.Wake(d.ready)
}

func (d *direction) check(closed <-chan struct{}) error {
	select {
	case <-closed:
		return net.ErrClosed
	default:
	}
	if t := d.deadline.Load(); t != nil && time.Until(*t) <= 0 {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// awaitIdle follows Close, after which a call that is running returns at once and no other waits.
func (d *direction) awaitIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
	}
}

// wait returns when it is worth looking again.
func (d *direction) wait(closed <-chan struct{}) {
	var expired <-chan time.Time
	if t := d.deadline.Load(); t != nil {
		if d.timer == nil {
			d.timer = time.NewTimer(time.Until(*t))
		} else {
			d.timer.Reset(time.Until(*t))
		}
		expired = d.timer.C
	}
	select {
	case <-d.ready:
	case <-expired:
	case <-closed:
	}
}

// Read returns all that came before the client's FIN and then io.EOF, even if a reset followed.
func (c *servedConn) Read(b []byte) (_ int, err error) {
	defer contain.AsError(&err) // net/http reads and writes on goroutines of its own
	c.read.mu.Lock()
	defer c.read.mu.Unlock()
	for {
		if err := c.read.check(c.closed); err != nil || len(b) == 0 {
			return 0, c.describe("read", err)
		}
		c.dst = b
		n, err := c.client.readTo(&c.dst)
		c.dst = nil
		switch {
		case errors.Is(err, errNothingRead):
			c.read.wait(c.closed)
		case errors.Is(err, io.EOF):
			c.client.passedOn.Store(true)
			return 0, io.EOF
		default:
			c.m.toBackend.Add(float64(n))
			return n, c.describe("read", err)
		}
	}
}

func (c *servedConn) Write(b []byte) (written int, err error) {
	defer contain.AsError(&err)
	c.write.mu.Lock()
	defer c.write.mu.Unlock()
	for err == nil && written < len(b) {
		var n int
		n, err = c.writeSome(b[written:])
		written += n
	}
	c.m.toClient.Add(float64(written))
	return written, c.describe("write", err)
}

func (c *servedConn) writeSome(b []byte) (int, error) {
	if err := c.write.check(c.closed); err != nil {
		return 0, err
	}
	n, err := c.client.out.offer(b)
	if n == 0 && err == nil {
		c.write.wait(c.closed)
	}
	return n, err
}

// describe wraps an error as the net package would.
func (c *servedConn) describe(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

func (c *servedConn) CloseWrite() error {
	c.client.out.closeWrite()
	return nil
}

// Close returns at once. What was written is still delivered.
func (c *servedConn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return nil
}

// SetLinger makes Close send a reset if seconds is 0, as for a [net.TCPConn].
func (c *servedConn) SetLinger(seconds int) error {
	c.resets.Store(seconds == 0)
	return nil
}

// PeerState reports whether the client has sent its FIN, and whether the connection is over.
func (c *servedConn) PeerState() (finished, over bool) {
	return c.client.receivedFIN(), c.client.isBroken.Load()
}

func (c *servedConn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.client.flow.dst) }
func (c *servedConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.client.flow.src) }

func (c *servedConn) SetDeadline(t time.Time) error {
	c.read.setDeadline(t)
	c.write.setDeadline(t)
	return nil
}

func (c *servedConn) SetReadDeadline(t time.Time) error {
	c.read.setDeadline(t)
	return nil
}

func (c *servedConn) SetWriteDeadline(t time.Time) error {
	c.write.setDeadline(t)
	return nil
}

// handOver gives the connection to serve, and keeps its place in the
// tables until that has closed it and the client has acknowledged everything.
func handOver(f *flow, client *clientEnd, m *protocolMetrics, serve func(net.Conn)) {
	stop := context.AfterFunc(f.ctx, contain.Func(client.reset, nil))
	defer stop()
	c := &servedConn{client: client, m: m, closed: make(chan struct{})}
	c.read.ready, c.write.ready = client.readable, client.out.writable
	contain.Run(func() { serve(c) }, f.cancel)
	select {
	case <-c.closed:
	case <-f.ctx.Done():
		client.reset()
		_ = c.Close()
	}
	c.read.awaitIdle()
	c.write.awaitIdle()
	if c.resets.Load() {
		client.flushAndReset()
	}
	client.finish()
}
