package httpclient

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// What a connection holds apart from the kernel's buffers.
	connCost, tlsCost = 12 << 10, 56 << 10

	maxAnswerHeader = 1 << 20
	maxInterim      = 16
	// keepAliveMargin is how long before a backend's announced time a connection is given up.
	keepAliveMargin = time.Second
)

var errHeaderTooLarge = errors.New("the answer's header is larger than 1 MiB")

// wire lies under any TLS.
type wire struct {
	*backend.Conn
	// endless lifts the write deadline for good, so that a stream outwaits a paused reader. TLS
	// gives its closing alert five seconds to be written, and would then leave it half sent.
	endless atomic.Bool
}

func (w *wire) SetWriteDeadline(deadline time.Time) error {
	if w.endless.Load() {
		return nil
	}
	return w.Conn.SetWriteDeadline(deadline)
}

// conn is a connection to an endpoint. One Call has it at a time.
type conn struct {
	endpoint *endpoint
	wire     wire
	// stream is the wire, or TLS over it.
	stream interface {
		net.Conn
		CloseWrite() error
	}
	secure *tls.Conn
	in     *bufio.Reader
	// head is the request's, and headMu is held while it is written.
	head   []byte
	headMu sync.Mutex

	// room is what may still be read of a header.
	room int
	// listener is set while a body is read.
	listener Listener
	// private is set once it has carried a login, and carriedBody once it has carried a request's body.
	private, carriedBody bool
	idleUntil            time.Time
	// movable is set while it awaits the answer to a request that could go elsewhere.
	movable, headSent, halfClosed, closed atomic.Bool
	charge                                limit.Allowance
}

func newConn(e *endpoint, socket *backend.Conn) *conn {
	cost := connCost
	if e.group.tls != nil {
		cost += tlsCost
	}
	c := &conn{endpoint: e, wire: wire{Conn: socket}, charge: e.group.client.memory.Open(cost, cost)}
	c.stream, c.in = &c.wire, bufio.NewReader(c)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.open == nil {
		e.open = map[*conn]struct{}{}
	}
	e.open[c] = struct{}{}
	return c
}

func (c *conn) startTLS(ctx context.Context, protocols []string) error {
	config := c.endpoint.group.tls.Clone()
	config.NextProtos = protocols
	c.secure = tls.Client(&c.wire, config)
	c.stream = c.secure
	return c.secure.HandshakeContext(ctx)
}

func (c *conn) negotiatedHTTP2() bool {
	return c.secure != nil && c.secure.ConnectionState().NegotiatedProtocol == http2.NextProtoTLS
}

// Read is for c.in.
func (c *conn) Read(p []byte) (int, error) {
	if c.room <= 0 {
		return 0, errHeaderTooLarge
	}
	if c.listener != nil {
		c.listener.Waiting()
	}
	n, err := c.stream.Read(p)
	c.room -= n
	return n, err
}

func (c *conn) isUsable() bool { return time.Now().Before(c.idleUntil) && c.isQuiet() }

// isQuiet reports whether the backend has said nothing since its last answer. Whatever it has
// would otherwise pass for the next one.
func (c *conn) isQuiet() bool {
	if c.secure == nil {
		return c.wire.Quiet()
	}
	// With its deadline past, TLS gives only what it has taken in already.
	_ = c.wire.SetReadDeadline(time.Unix(1, 0)) // a broken connection shows in the read
	_, err := c.in.Peek(1)
	_ = c.wire.SetReadDeadline(time.Time{})
	return os.IsTimeout(err) && c.wire.Quiet()
}

func (c *conn) roundTrip(call *Call) error {
	var body *upload
	if call.Body != nil {
		body = newUpload(call)
	}
	c.private = c.private || call.hasLogin()
	c.room = maxAnswerHeader
	c.headSent.Store(false)
	err := call.use(c, c.wire.Conn, body)
	if err == nil {
		err = c.begin(call, body)
	} else {
		body.end(false)
	}
	if err != nil {
		return unansweredError{err}
	}
	movable := call.isRepeatable() && !call.resent
	c.movable.Store(movable)
	_, err = c.in.Peek(1)
	if movable && !c.movable.CompareAndSwap(true, false) {
		err = errMoved
	}
	if err != nil {
		return unansweredError{fmt.Errorf("await the backend's answer: %w", err)}
	}
	return c.readAnswer(call, body)
}

// begin sends the request's head, and starts its body. A short body has usually come already, and
// then leaves with the head. The head never waits for one.
func (c *conn) begin(call *Call, body *upload) error {
	c.head = appendHead(c.head[:0], call, c.endpoint.addr)
	if body == nil {
		return c.writeAfterHead(nil)
	}
	length := call.Request.ContentLength
	if isShort := 0 < length && length < limit.SmallBuffer; isShort && body.permit == nil {
		go body.send(call, c)
		runtime.Gosched()
		_ = c.writeAfterHead(nil) // a broken connection shows in the read
		return nil
	}
	err := c.writeAfterHead(nil)
	if err != nil {
		body.end(false)
		return err
	}
	go body.send(call, c)
	return nil
}

// writeAfterHead writes some of a body, with the head in front if that has not left.
func (c *conn) writeAfterHead(piece []byte) error {
	var err error
	c.headMu.Lock()
	if !c.headSent.Load() {
		c.head = append(c.head, piece...)
		piece = nil
		_, err = c.stream.Write(c.head)
		c.headSent.Store(true)
	}
	c.headMu.Unlock()
	if len(piece) > 0 {
		_, err = c.stream.Write(piece)
	}
	return err
}

func (c *conn) readAnswer(call *Call, body *upload) error {
	for range maxInterim {
		resp, err := http.ReadResponse(c.in, call.Request) //nolint:bodyclose // closing would read it to its end
		if err != nil {
			return fmt.Errorf("read the backend's answer: %w", err)
		}
		switch code := resp.StatusCode; {
		case code < http.StatusContinue || resp.ProtoMajor != 1:
			return fmt.Errorf("the backend answered %q", resp.Proto+" "+resp.Status)
		case code == http.StatusContinue:
			body.proceed(true)
		case code < http.StatusOK && code != http.StatusSwitchingProtocols:
			call.Listener.Interim(code, resp.Header)
		default:
			body.proceed(code < http.StatusMultipleChoices)
			call.Response, c.listener, c.room = resp, call.Listener, math.MaxInt
			c.idleUntil = time.Now().Add(c.keepFor(resp, call.Request.Method))
			return nil
		}
	}
	return errors.New("the backend sends only interim answers")
}

// keepFor says how long a connection may be idle after an answer.
func (c *conn) keepFor(resp *http.Response, method string) time.Duration {
	// Such an answer has no body, but a careless backend sends the one that it announces. On a private
	// connection no other client could get that, and closing it would end a login.
	bodiless := method == http.MethodHead || resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified
	length := resp.Header.Get("Content-Length")
	announces := length != "" && length != "0" || len(resp.TransferEncoding) > 0 || method == http.MethodHead
	if resp.Close || resp.StatusCode == http.StatusSwitchingProtocols || bodiless && announces && !c.private {
		return 0
	}
	for _, value := range resp.Header["Keep-Alive"] {
		for parameter := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(strings.TrimSpace(parameter), "=")
			if seconds, err := strconv.ParseUint(number, 10, 16); err == nil && strings.EqualFold(name, "timeout") {
				announced := time.Duration(seconds) * time.Second
				return min(max(announced-keepAliveMargin, announced/2), idleTimeout)
			}
		}
	}
	return idleTimeout
}

func (c *conn) finish(call *Call, aborted bool) {
	c.listener = nil
	if cap(c.head) > limit.SmallBuffer {
		c.head = nil
	}
	call.upload.awaitLastWrite()
	c.carriedBody = c.carriedBody || call.Body != nil
	switch {
	case aborted || !call.upload.isWhole():
		c.reset() // a FIN could make half an upload pass for a whole one
	case !call.whole || c.in.Buffered() > 0 || c.halfClosed.Load() || !time.Now().Before(c.idleUntil):
		c.close()
	case c.private:
		if !call.Session.keep(c) {
			c.close()
		}
	case c.carriedBody:
		if call.surplus { // one is enough, for a time when no socket can be had
			call.Session.closeBound(c.endpoint)
		}
		if !call.Session.bind(c) {
			c.close()
		}
	case call.surplus || !c.endpoint.putIdle(c):
		c.close()
	}
}

// closeWrite sends no TLS alert, which could wait for a backend that does not read.
func (c *conn) closeWrite() {
	if !c.halfClosed.Swap(true) {
		_ = c.wire.CloseWrite() // a broken connection shows in the read
	}
}

func (c *conn) close() {
	_ = c.wire.Close() // there is nobody left to tell
	c.forget()
}

func (c *conn) reset() {
	c.wire.Reset()
	c.forget()
}

func (c *conn) forget() {
	if c.closed.Swap(true) {
		return
	}
	c.charge.Close()
	c.endpoint.mu.Lock()
	defer c.endpoint.mu.Unlock()
	delete(c.endpoint.open, c)
}
