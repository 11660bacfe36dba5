package httpclient

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// IDField is the canonical name of the field that has a request's ID.
const IDField = "X-Request-Id"

// ErrTimeout is the failure of a backend that took longer than its rule allows.
var ErrTimeout = errors.New("the backend took longer than the rule allows")

// Field is one line of a header.
type Field struct{ Name, Value string }

// Listener follows a Call, on the goroutine that makes it.
type Listener interface {
	// Interim takes an answer that comes before the final one, such as 103.
	Interim(code int, header http.Header)
	// Waiting is called before a read of the answer's body that may have to wait.
	Waiting()
}

// Call is one request and its answer. Set the exported fields before Do.
type Call struct {
	// Request gives the method, the host, the header, the length and the trailer. The
	// header must have no field that is for one hop only.
	Request *http.Request
	// Target is the path and the query, as they are to be sent.
	Target string
	// Fields are added to the header.
	Fields []Field
	// ID, unless it is empty, is added as IDField.
	ID []byte
	// Body is nil if there is none. It may be read until Finish returns.
	Body io.Reader
	// Upgrade is the protocol to ask for, if any.
	Upgrade string
	// Client and Token are for affinity. Token is one that an earlier Call has given. Key, if set, is hashed to an endpoint.
	Client     netip.Addr
	Token, Key string
	// ConnectTimeout, if set, stands in for the Dialer's.
	ConnectTimeout time.Duration
	Session        *Session
	Listener       Listener

	// Response is read through the Call, and not through its Body.
	Response *http.Response

	group    *Group
	endpoint *endpoint
	// surplus is set for a new connection that is made for this request alone.
	resent, lastFailedToDial, surplus bool
	// whole is set once all of the answer has been read.
	whole       bool
	replay      *replay
	moved       atomic.Int64
	passedOnFIN atomic.Bool

	interimMu      sync.Mutex
	interimAllowed bool

	// mu guards the rest, which other goroutines use.
	mu    sync.Mutex
	cause error
	// isLate is set if this attempt alone has been broken off.
	isLate, isAnswered bool
	conn               *conn
	socket             *backend.Conn
	upload             *upload
	ctx                context.Context
	cancel             context.CancelFunc
}

func (c *Call) isRepeatable() bool {
	switch c.Request.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return c.Body == nil
	}
	return false
}

// isGRPC leaves out gRPC-Web, which is made for HTTP/1.1.
func (c *Call) isGRPC() bool {
	if c.Request.ProtoMajor != 2 {
		return false
	}
	rest, ok := strings.CutPrefix(c.Request.Header.Get("Content-Type"), "application/grpc")
	return ok && !strings.HasPrefix(rest, "-")
}

// unansweredError is the failure of a request to which not a byte came back.
type unansweredError struct{ error }

func (e unansweredError) Unwrap() error { return e.error }

// turnedAwayError is the failure of a request that the backend says it did not look at.
type turnedAwayError struct{ error }

func (e turnedAwayError) Unwrap() error { return e.error }

func (c *Call) mayResend(err error) bool {
	if c.PassedOnFIN() {
		return false // the backend has taken that for the client's leaving
	}
	if _, turnedAway := errors.AsType[turnedAwayError](err); turnedAway {
		return c.Body == nil || c.replay.canRewind()
	}
	_, unanswered := errors.AsType[unansweredError](err)
	return unanswered && c.isRepeatable()
}

// context is made only for a dial or for HTTP/2, since the usual request needs none.
func (c *Call) context() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx == nil {
		c.ctx, c.cancel = context.WithCancel(context.Background())
	}
	if c.causeLocked() != nil {
		c.cancel()
	}
	return c.ctx
}

// Abort breaks the Call off, from any goroutine. The first cause is what Do or Read returns.
func (c *Call) Abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cause = cmp.Or(c.cause, cause)
	c.breakOffLocked()
}

// AbortAttempt is Abort with ErrTimeout, except that Again may follow.
func (c *Call) AbortAttempt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isLate = true
	c.breakOffLocked()
}

func (c *Call) causeLocked() error {
	if c.cause == nil && c.isLate {
		return ErrTimeout
	}
	return c.cause
}

// AfterAbort runs f on a goroutine of its own once the Call is aborted, unless stop comes first. stop must come before Do.
func (c *Call) AfterAbort(f func()) (stop func() bool) { return context.AfterFunc(c.context(), f) }

// IsAborted reports whether Abort has been called.
func (c *Call) IsAborted() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause != nil
}

// WasSent reports whether the backend may have seen the request of a Do that has failed.
func (c *Call) WasSent() bool { return c.resent || !c.lastFailedToDial }

// Again ends an attempt, waits for pause unless the Call is aborted, and makes it ready for another Do. The caller must renew the Body.
func (c *Call) Again(pause time.Duration) {
	c.release()
	c.Response, c.replay, c.resent, c.surplus, c.whole = nil, nil, false, false, false
	c.mu.Lock()
	if c.cancel != nil {
		c.cancel()
	}
	c.ctx, c.cancel, c.socket, c.upload, c.isLate, c.isAnswered = nil, nil, nil, nil, false, false
	c.mu.Unlock()
	retry.Sleep(c.context(), pause, nil)
}

// Phase is how far a Call has come.
type Phase int

// The phases, in their order.
const (
	Connecting Phase = iota
	Sending
	Reading
)

// Phase may be called from any goroutine.
func (c *Call) Phase() Phase {
	isDelivered := c.Delivered()
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.isAnswered || isDelivered:
		return Reading
	case c.socket != nil:
		return Sending
	}
	return Connecting
}

// AwaitsAnswer reports whether only the backend holds the Call up: it is not being sent a body. It may be called from any goroutine.
func (c *Call) AwaitsAnswer() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.isAnswered && (c.socket == nil || c.upload.isOver())
}

// noteAnswered counts an answer's header as progress. It returns the cause of any Abort.
func (c *Call) noteAnswered() error {
	c.moved.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isAnswered = c.Response != nil
	return c.causeLocked()
}

func (c *Call) breakOffLocked() {
	if c.cancel != nil {
		c.cancel()
	}
	if c.conn != nil {
		c.conn.reset()
	}
}

// AbortCause returns why the Call has been broken off, or nil.
func (c *Call) AbortCause() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.causeLocked()
}

// use fails if the Call has been aborted.
func (c *Call) use(over *conn, socket *backend.Conn, body *upload) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conn, c.socket, c.upload = over, socket, body
	return c.causeLocked()
}

// CloseWrite tells an HTTP/1.1 backend that the client has finished sending, once the request is on its way.
func (c *Call) CloseWrite() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn != nil && c.conn.headSent.Load() && c.upload.isWhole() {
		c.passedOnFIN.Store(true)
		c.conn.closeWrite()
	}
}

// PassedOnFIN reports whether CloseWrite has had its effect.
func (c *Call) PassedOnFIN() bool { return c.passedOnFIN.Load() }

// Delivered reports whether the backend's host has all of the request that it will get.
func (c *Call) Delivered() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.socket != nil && c.upload.isOver() && (c.conn == nil || !c.socket.Pending())
}

// Progress changes whenever some of a body has moved.
func (c *Call) Progress() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conn == nil {
		return c.moved.Load()
	}
	return c.moved.Load() - int64(c.socket.Unacknowledged())
}

// EndpointToken stands for the endpoint that answered.
func (c *Call) EndpointToken() string { return c.endpoint.token }

// Read reads the answer's body.
func (c *Call) Read(p []byte) (int, error) {
	if c.conn == nil && c.Response.ContentLength != 0 {
		c.Listener.Waiting()
	}
	n, err := c.Response.Body.Read(p)
	c.moved.Add(int64(n))
	if err == nil {
		return n, nil
	}
	// A backend that closes with some of the upload unread ends its answer with a reset.
	endsByClosing := c.conn != nil && c.Response.ContentLength < 0 && len(c.Response.TransferEncoding) == 0
	if endsByClosing && c.Response.StatusCode >= http.StatusBadRequest && c.Body != nil && errors.Is(err, syscall.ECONNRESET) {
		err = io.EOF
	}
	c.whole = errors.Is(err, io.EOF) && c.AbortCause() == nil
	if c.whole {
		return n, io.EOF
	}
	return n, cmp.Or(c.AbortCause(), err)
}

// Sent is closed once no more of the Body will be read.
func (c *Call) Sent() <-chan struct{} { return c.upload.done }

// Upgraded is a connection that has left HTTP.
type Upgraded struct {
	io.Reader
	Writer interface {
		io.Writer
		CloseWrite() error
	}
	Socket *backend.Conn
}

// TakeUpgraded follows the answer 101. Finish still has to be called, after the connection has ended.
func (c *Call) TakeUpgraded() Upgraded {
	c.conn.wire.endless.Store(true)
	c.conn.listener = nil
	return Upgraded{c.conn.in, c.conn.stream, c.socket}
}

// Finish keeps the connection if it is fit for another request. A read of the Body may still be waiting.
func (c *Call) Finish() {
	if c.group != nil && !c.isRepeatable() {
		c.Session.notePosted()
	}
	c.release()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cancel != nil {
		c.cancel()
	}
}

// release ends one attempt.
func (c *Call) release() {
	c.mu.Lock()
	used, aborted := c.conn, c.causeLocked() != nil
	c.conn = nil
	c.mu.Unlock()
	if used != nil {
		used.finish(c, aborted)
	} else if c.Response != nil {
		_ = c.Response.Body.Close() // it only cancels the stream
	}
	if c.endpoint == nil {
		return
	}
	c.endpoint.busy.Add(-1)
	if c.endpoint.retired.Load() {
		c.endpoint.closeIdle(true)
	}
	c.endpoint = nil
}
