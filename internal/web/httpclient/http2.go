package httpclient

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/contain"
)

const (
	// The window of each answer, usually and when memory is short. An answer that its client has paused holds one.
	wideWindow, narrowWindow = 256 << 10, 64 << 10
	// maxReplay is how much of a body is kept, in case the backend turns its request away unread.
	maxReplay = 64 << 10
)

// newHTTP2 uses x/net's transport, since net/http's own cannot be given a connection that is open.
//
//nolint:staticcheck // for that reason
func newHTTP2(window int) *http2.Transport {
	t, _ := http2.ConfigureTransports(&http.Transport{ // fails only if it is done twice
		DisableCompression: true, ExpectContinueTimeout: continueTimeout, MaxResponseHeaderBytes: maxAnswerHeader,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: window, MaxReadFrameSize: 16 << 10},
	})
	t.AllowHTTP = true
	return t
}

// http2Conn is a connection that many Calls share.
type http2Conn struct {
	*http2.ClientConn
	under  *conn
	out    *gatherer
	window int
}

func (c *Client) window() int {
	if c.memory.Short() {
		return narrowWindow
	}
	return wideWindow
}

func (e *endpoint) reserveHTTP2() *http2Conn {
	window := e.group.client.window()
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, shared := range e.multiplexed {
		if shared.window <= window && shared.ReserveNewRequest() {
			return shared
		}
	}
	return nil
}

func (e *endpoint) startHTTP2(c *conn) (*http2Conn, error) {
	shared, transport := &http2Conn{under: c, window: e.group.client.window()}, e.group.client.wide
	if shared.window == narrowWindow {
		transport = e.group.client.narrow
	}
	shared.out = &gatherer{Conn: c.stream, onPanic: c.reset}
	var err error
	if shared.ClientConn, err = transport.NewClientConn(shared.out); err != nil { //nolint:staticcheck // see newHTTP2
		c.reset()
		return nil, fmt.Errorf("start HTTP/2 with the backend: %w", err)
	}
	shared.ReserveNewRequest()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.multiplexed = append(e.multiplexed, shared)
	return shared, nil
}

func (c *http2Conn) closeIfIdle(now bool) {
	e, state := c.under.endpoint, c.State()
	inUse := state.StreamsActive+state.StreamsReserved+state.StreamsPending > 0
	// With no request in flight, the streams that are left are being cancelled.
	if now && e.retired.Load() && e.busy.Load() == 0 {
		inUse = false
	}
	if !state.Closed && (inUse || !now && !state.Closing && time.Since(state.LastIdle) < idleTimeout) {
		return
	}
	e.mu.Lock()
	reserved := c.State().StreamsReserved > 0
	if !reserved || state.Closed {
		e.multiplexed = slices.DeleteFunc(e.multiplexed, func(other *http2Conn) bool { return other == c })
	}
	e.mu.Unlock()
	if !reserved || state.Closed {
		c.out.flushAtOnce()
		c.under.close()
	}
}

func (c *http2Conn) roundTrip(call *Call) error {
	var body *upload
	trace := &httptrace.ClientTrace{Got1xxResponse: func(code int, header textproto.MIMEHeader) (err error) {
		defer contain.AsError(&err)
		call.interim(code, http.Header(header))
		return nil
	}}
	out := http2Request(call, c.under.endpoint)
	if call.Body != nil {
		body = newUpload(call)
		trace.WroteRequest = func(info httptrace.WroteRequestInfo) { body.end(info.Err == nil) }
		if call.replay == nil {
			call.replay = &replay{call: call, body: call.Body}
		}
		out.Body = &replayReader{replay: call.replay}
	}
	_ = call.use(nil, c.under.wire.Conn, body) // an aborted Call's context has ended, which frees the reservation
	call.allowInterim(true)
	resp, err := c.RoundTrip(out.WithContext(httptrace.WithClientTrace(call.context(), trace))) //nolint:bodyclose // Finish does
	call.allowInterim(false)
	if err != nil {
		body.end(false)
		err = unansweredError{err}
		if requiresHTTP1(err) {
			c.under.endpoint.wantsHTTP1.Store(true)
		}
		if wasTurnedAway(err) || requiresHTTP1(err) {
			return turnedAwayError{err}
		}
		return err
	}
	if resp.ContentLength != 0 {
		window := c.window
		if resp.ContentLength > 0 {
			window = int(min(int64(window), resp.ContentLength))
		}
		resp.Body = call.group.client.memory.Backlog(window).Reader(resp.Body)
	}
	call.Response = resp
	return nil
}

// interim comes from the connection's goroutine, which may be late.
func (c *Call) interim(code int, header http.Header) {
	c.interimMu.Lock()
	defer c.interimMu.Unlock()
	if c.interimAllowed && code != http.StatusContinue {
		c.Listener.Interim(code, header)
	}
}

func (c *Call) allowInterim(allowed bool) {
	c.interimMu.Lock()
	defer c.interimMu.Unlock()
	c.interimAllowed = allowed
}

func http2Request(call *Call, e *endpoint) *http.Request {
	r := call.Request
	header := make(http.Header, len(r.Header)+len(call.Fields)+1)
	header["User-Agent"] = nil // or the transport would add its own
	maps.Copy(header, r.Header)
	for _, f := range call.Fields {
		header[f.Name] = []string{f.Value}
	}
	if len(call.ID) > 0 {
		header[IDField] = []string{string(call.ID)}
	}
	u := &url.URL{Scheme: "http", Host: hostOf(r, e.addr)}
	if e.group.tls != nil {
		u.Scheme = "https"
	}
	var path string
	path, u.RawQuery, u.ForceQuery = strings.Cut(call.Target, "?")
	// Opaque is sent as it is, where Path would be encoded afresh. But Go takes an Opaque that
	// begins with two slashes for a host, and HTTP/2 takes that host off again.
	u.Opaque = path
	if strings.HasPrefix(path, "//") {
		u.Opaque = "//" + u.Host + path
	}
	return &http.Request{Method: r.Method, URL: u, Host: u.Host, Header: header, ContentLength: r.ContentLength, Trailer: r.Trailer}
}

// wasTurnedAway reports whether an HTTP/2 backend has said that it did not look at a request.
// x/net has only the text for two of the three ways.
func wasTurnedAway(err error) bool {
	if stream, ok := errors.AsType[http2.StreamError](err); ok {
		return stream.Code == http2.ErrCodeRefusedStream
	}
	return strings.Contains(err.Error(), "graceful shutdown GOAWAY") || strings.Contains(err.Error(), "client conn not usable")
}

// requiresHTTP1 reports whether a backend has turned away a request, or its whole connection, for being HTTP/2.
func requiresHTTP1(err error) bool {
	stream, _ := errors.AsType[http2.StreamError](err)
	goAway, _ := errors.AsType[http2.GoAwayError](err) //nolint:staticcheck // its ClientConn returns no other
	return stream.Code == http2.ErrCodeHTTP11Required || goAway.ErrCode == http2.ErrCodeHTTP11Required ||
		strings.Contains(err.Error(), "GOAWAY from server ErrCode:HTTP_1_1_REQUIRED") // x/net's text for a connection's first request
}

// replay keeps the start of a body for a second attempt. The first may still be reading then.
type replay struct {
	call *Call
	body io.Reader
	// lost is set once more has been read than is kept.
	lost atomic.Bool

	mu    sync.Mutex
	kept  []byte
	total int
	err   error
}

func (r *replay) canRewind() bool { return !r.lost.Load() }

type replayReader struct {
	*replay
	offset int
}

func (*replayReader) Close() error { return nil }

// Read is called on a goroutine of the transport's.
func (r *replayReader) Read(p []byte) (_ int, err error) {
	defer contain.AsError(&err)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.offset < r.total && r.lost.Load():
		return 0, errors.New("the body is too long to be sent again")
	case r.offset < r.total:
		n := copy(p, r.kept[r.offset:])
		r.offset += n
		return n, nil
	case r.err != nil:
		return 0, r.err
	}
	var n int
	n, r.err = r.body.Read(p)
	r.call.moved.Add(int64(n))
	r.offset, r.total = r.offset+n, r.total+n
	if r.total <= maxReplay {
		r.kept = append(r.kept, p[:n]...)
	} else {
		r.kept = nil
		r.lost.Store(true)
	}
	if r.err != nil && !errors.Is(r.err, io.EOF) {
		r.call.Abort(BodyError{r.err})
	}
	return n, r.err
}
