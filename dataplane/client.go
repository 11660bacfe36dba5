package dataplane

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/retry"
)

var (
	errClientGone  = fmt.Errorf("the client has gone or stopped answering: %w", syscall.ECONNRESET)
	errNothingRead = errors.New("there is nothing to read yet")
)

// clientEnd is our end of a client's connection. It reads from the stack and writes to a
// sendHalf. One goroutine may read while another writes. It lets either wait without holding
// a buffer, and never takes a reset for EOF.
type clientEnd struct {
	ep       tcpip.Endpoint
	out      *sendHalf
	queue    *waiter.Queue
	entry    waiter.Entry
	readable chan struct{}
	window   window
	flow     *flow
	silence  *silentFlows

	// sawFIN stays set when the endpoint's state no longer shows it.
	sawFIN atomic.Bool
	// passedOn says that all which came before the FIN is out of our hands.
	passedOn   atomic.Bool
	isBroken   atomic.Bool
	whenBroken atomic.Pointer[func()]
}

func newClientEnd(f *flow, ep tcpip.Endpoint, queue *waiter.Queue, silence *silentFlows) *clientEnd {
	c := &clientEnd{ep: ep, out: f.out, queue: queue, flow: f, silence: silence, readable: make(chan struct{}, 1)}
	c.window.start(ep, c.out, f.receiveBuffer)
	c.out.open(c, &ep.Stats().(*tcp.Stats).ReceiveErrors.SegmentQueueDropped)
	c.entry = waiter.NewFunctionEntry(waiter.ReadableEvents|waiter.EventHUp|waiter.EventErr, c.notify)
	queue.EventRegister(&c.entry)
	c.notify(waiter.EventHUp)
	return c
}

// notify may run under the endpoint's lock.
func (c *clientEnd) notify(events waiter.EventMask) {
	defer contain.Connection(c.flow.cancel)
	state := tcp.EndpointState(c.ep.State())
	if events&(waiter.EventHUp|waiter.EventErr) != 0 && (state == tcp.StateError || state == tcp.StateClose) {
		if c.receivedFIN() && c.out.finished() {
			c.out.end(lingering) // both sides had said all that they had to
		}
		if c.flow.ctx.Err() != nil {
			c.reset() // it was we who ended the endpoint, as its handshake finished
		}
		c.out.end(ended)
	}
	retry.Wake(c.readable)
}

// receivedFIN reports whether the stack has all that the client will send. As it never closes
// its own side, only a reset that follows a FIN takes it to StateClose.
func (c *clientEnd) receivedFIN() bool {
	if state := tcp.EndpointState(c.ep.State()); state == tcp.StateCloseWait || state == tcp.StateClose {
		c.sawFIN.Store(true)
	}
	return c.sawFIN.Load()
}

func (c *clientEnd) silent(lastHeard time.Duration) {
	if !c.receivedFIN() || c.passedOn.Load() {
		c.silence.add(c.flow, epoch.Add(lastHeard))
	}
}

func (c *clientEnd) heard() { c.silence.remove(c.flow) }

func (c *clientEnd) broken() {
	c.silence.remove(c.flow)
	c.isBroken.Store(true)
	if f := c.whenBroken.Load(); f != nil {
		(*f)()
	}
	retry.Wake(c.readable)
}

// onBreak has f called if the connection ends other than by two FINs. f must not block, and
// may be called twice.
func (c *clientEnd) onBreak(f func()) {
	c.whenBroken.Store(&f)
	if c.isBroken.Load() {
		f()
	}
}

// awaitReadable returns once readTo has something to report.
func (c *clientEnd) awaitReadable() {
	for c.ep.Readiness(waiter.ReadableEvents)&waiter.ReadableEvents == 0 && !c.isBroken.Load() {
		<-c.readable
	}
}

// readTo gives dst what has come, until dst fails. It does not wait. What dst has not taken
// stays in the stack, and its error is dst's to keep.
func (c *clientEnd) readTo(dst io.Writer) (int, error) {
	wasBroken := c.isBroken.Load()
	res, err := c.ep.Read(dst, tcpip.ReadOptions{})
	switch err.(type) {
	case nil:
		c.window.took(res.Count)
		return res.Count, nil
	case *tcpip.ErrBadBuffer:
		return 0, nil
	case *tcpip.ErrWouldBlock:
		if !wasBroken {
			return 0, errNothingRead
		}
	default:
		if state := tcp.EndpointState(c.ep.State()); c.receivedFIN() && state != tcp.StateError || c.passedOn.Load() {
			return 0, io.EOF
		}
	}
	return 0, errClientGone
}

// discard throws away what has come, and reports whether more may.
func (c *clientEnd) discard() bool {
	_, err := c.readTo(io.Discard)
	return err == nil || errors.Is(err, errNothingRead)
}

// flushAndReset gives the client backend.ResetGrace to take what has been written. A reset
// discards whatever is still queued, and that is often the server's reason for hanging up.
func (c *clientEnd) flushAndReset() {
	timeout := time.AfterFunc(backend.ResetGrace, contain.Func(c.reset, nil))
	defer timeout.Stop()
	_ = c.out.await(needFlush) // if it has gone, there is nothing to wait for
	c.reset()
}

func (c *clientEnd) reset() { c.out.end(resetting) }

// finish sends a FIN, waits until the client has acknowledged everything or is gone, and
// releases the endpoint. Nobody else may be reading or writing.
func (c *clientEnd) finish() {
	defer c.release()
	c.out.closeWrite()
	for {
		// A client that cannot finish its writing may never come to read.
		c.discard()
		flushed, err := c.out.ask(needFlush)
		if flushed || err != nil {
			break
		}
		select {
		case <-c.out.writable:
		case <-c.readable:
		}
	}
	c.out.end(lingering)
}

func (c *clientEnd) release() {
	c.reset() // does nothing unless finish has panicked
	c.queue.EventUnregister(&c.entry)
	c.window.close()
	c.ep.Abort()
	c.out.detach()
}

// makeWay lets a new connection have the tuple of one that is over but for its bookkeeping.
func (c *clientEnd) makeWay() {
	unread, _ := c.ep.GetSockOptInt(tcpip.ReceiveQueueSizeOption) // 0 once the connection is over
	if !c.receivedFIN() || unread > 0 || !c.out.finished() {
		return
	}
	c.passedOn.Store(true)
	c.out.end(lingering)
	c.ep.Abort()
}
