package serve

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// bodyGrace is how long the rest of an upload may pause, once it has been answered.
const bodyGrace = 2 * time.Second

// mostExpected is the longest body whose early acceptance leaves the client's connection open.
const mostExpected = 1 << 20

// upload is a request's body. If the client has sent all of it, the backend gets all of
// it, though the client may have gone by then. Closing it is left to the server.
type upload struct {
	http1 bool
	// window is nil for HTTP/1.
	window *limit.BacklogReader
	// isReading is set while the client is being waited for.
	ended, isReading atomic.Bool
	// isExpected is set if the rest will probably come soon, so that the client's connection can be kept.
	isExpected bool

	mu   sync.Mutex
	body io.Reader
	read int64
	// trailer is the request's, which the server fills in as the body ends.
	trailer *http.Header
	of      *exchange
}

func (u *upload) Read(b []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.isReading.Store(true)
	n, err := u.body.Read(b)
	u.isReading.Store(false)
	u.read += int64(n)
	u.of.route.metrics.app().Carried(int64(n), 0)
	if most := u.of.mostBodyBytes; most > 0 && u.read > most {
		return 0, errBodySize
	}
	if errors.Is(err, io.EOF) {
		maps.DeleteFunc(*u.trailer, func(name string, _ []string) bool { return u.of.isOursToSet(name) })
		u.ended.Store(true)
	}
	return n, err
}

// unfinished reports whether some of an HTTP/1 body is still to be read from the connection.
func (u *upload) unfinished() bool { return u != nil && u.http1 && !u.ended.Load() }

// isWhole is for after an HTTP/2 stream has closed, when all that will come is buffered.
func (u *upload) isWhole() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.ended.Load() {
		return true
	}
	rest, err := io.ReadAll(u.body)
	if err == nil {
		u.body = bytes.NewReader(rest)
	}
	return err == nil
}

func (s *Server) takeUpload(x *exchange, r *http.Request) {
	u := &upload{body: r.Body, http1: r.ProtoMajor == 1, trailer: &r.Trailer, of: x}
	maps.DeleteFunc(r.Trailer, func(name string, _ []string) bool { return x.isOursToSet(name) })
	if u.http1 {
		// Otherwise HTTP/1.1 discards the rest of an upload once the answer begins.
		_ = http.NewResponseController(&x.out).EnableFullDuplex() // HTTP/1.1 always supports it
	} else {
		u.window = x.charge.Budget().Backlog(x.conn.uploadWindow).Reader(r.Body)
		u.body = u.window
	}
	x.upload, x.out.upload, x.call.Body = u, u, u
}

// expectAfter follows the backend's answer, which may have come before the body's end.
func (u *upload) expectAfter(r *http.Request, answer *http.Response) {
	isShort := 0 < r.ContentLength && r.ContentLength <= mostExpected
	u.isExpected = isShort && answer.StatusCode < http.StatusMultipleChoices && !answer.Close && r.Header["Expect"] == nil
}

// finishUpload goes on sending to a backend that has accepted the request before its end.
func (x *exchange) finishUpload() {
	for moved := int64(-1); !x.upload.ended.Load() || x.upload.http1; {
		select {
		case <-x.call.Sent():
			return
		default:
		}
		// gRPC waits for the trailers, and has nothing more to send after them.
		if x.call.Response.ProtoMajor == 2 {
			return
		}
		if moved == x.call.Progress() {
			x.upload.isExpected = false
			return
		}
		moved = x.call.Progress()
		if !x.upload.ended.Load() {
			x.out.flush()
		}
		select {
		case <-x.call.Sent():
		case <-time.After(bodyGrace):
		}
	}
}

// discardExpected takes the rest of a body that the backend will not get, since the client has been told that it may go on.
func (x *exchange) discardExpected() {
	x.out.flush()
	client := http.NewResponseController(&x.out)
	discardRest(x.server.ctx, x.upload, client.SetReadDeadline)
	_ = client.SetReadDeadline(time.Time{}) // fails only if it is closed already
}

// discardRest reads what nobody wants, until it ends, pauses for bodyGrace or has taken too long.
func discardRest(ctx context.Context, from io.Reader, setDeadline func(time.Time) error) {
	const longest = 30 * time.Second
	buf := make([]byte, 32<<10)
	for end := time.Now().Add(longest); time.Now().Before(end) && ctx.Err() == nil; {
		_ = setDeadline(time.Now().Add(bodyGrace)) // a client that has gone shows in the read
		if _, err := from.Read(buf); err != nil {
			return
		}
	}
}

// endUpload follows the end of the Call, and ends a read that still waits for the client.
func (x *exchange) endUpload() {
	if x.upload.isExpected && x.upload.unfinished() {
		x.discardExpected()
	}
	if x.upload.window != nil {
		x.upload.window.Release() // the server closes the body
	} else if x.out.closes || x.upload.unfinished() {
		x.conn.lingers.Store(x.upload.unfinished())
		x.conn.spent.Store(true)
		_ = http.NewResponseController(&x.out).SetReadDeadline(time.Now()) // fails only if it is closed already
	}
}

// onStreamClosed follows an HTTP/2 client's cancelling, or its going.
func (x *exchange) onStreamClosed() {
	if x.upload == nil || x.call.Delivered() || !x.upload.isWhole() {
		x.call.Abort(errClientGone)
	}
}

// followClient is called each second. A FIN may come from a client that waits for its answer,
// or from one that has gone. The backend is told, and decides as it would for the client itself.
func (x *exchange) followClient(now time.Time) {
	finished, over := x.conn.peerState()
	cancelled := x.call.Request.Context().Err() != nil
	if !finished && !over && !cancelled || x.upgraded.Load() != nil {
		return
	}
	http1 := x.call.Request.ProtoMajor == 1
	// The kernel forgets a FIN at a reset, but still gives what came before it.
	cut := http1 && over && !finished && x.conn.socket == nil && x.upload.unfinished()
	gone := over || !http1 && cancelled
	still := x.standstill.Observe(now, x.call.Progress(), x.writing.Load())
	switch {
	case cut, gone && (x.upload == nil || x.call.Delivered()), still > limit.AbandonAfter:
		x.call.Abort(errClientGone)
	case still > 0 && http1:
		x.call.CloseWrite()
	}
}
