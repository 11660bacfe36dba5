package serve

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// lastWriteDelay is left for net/http, which reports a request as written before it has flushed its buffer.
const lastWriteDelay = 100 * time.Millisecond

// upload is a request's body. If the client has sent all of it, the backend gets all of
// it, though the client may have gone by then. Closing it is left to the server.
type upload struct {
	http1 bool
	ended atomic.Bool
	// written is closed once the transport has finished with the body, well or not.
	written     chan struct{}
	markWritten func()

	mu   sync.Mutex
	body io.Reader
}

func newUpload(body io.Reader, http1 bool) *upload {
	u := &upload{body: body, http1: http1, written: make(chan struct{})}
	u.markWritten = sync.OnceFunc(func() { close(u.written) })
	return u
}

func (u *upload) Read(b []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	n, err := u.body.Read(b)
	if errors.Is(err, io.EOF) {
		u.ended.Store(true)
	}
	return n, err
}

func (*upload) Close() error { return nil }

// unfinished reports whether some of an HTTP/1 body is still to be read from the connection.
func (u *upload) unfinished() bool { return u != nil && u.http1 && !u.ended.Load() }

// mayBeWhole is for after the client has gone. HTTP/2 has then buffered all that will come.
// With HTTP/1 the rest is in the connection, and the transport fails if it falls short.
func (u *upload) mayBeWhole() bool {
	if u.http1 {
		return true
	}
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

// outlastClient takes the place of the client's context, which has ended. It ends the
// exchange once the backend has the body.
func (x *exchange) outlastClient(u *upload) {
	defer x.cancel(context.Canceled)
	if !u.mayBeWhole() {
		return
	}
	select {
	case <-u.written:
	case <-x.ctx.Done():
		return
	}
	if conn := x.backend.Load(); conn != nil && retry.Sleep(x.ctx, lastWriteDelay, nil) {
		conn.Flush(x.ctx)
	}
}

// takeUpload replaces the body of r, and returns what to call when the exchange is over.
func (s *Server) takeUpload(x *exchange, r *http.Request) (over func()) {
	source := &backlogReader{ReadCloser: r.Body, backlog: x.conn.uploads}
	u := newUpload(source, false)
	control := http.NewResponseController(x.out)
	if r.ProtoMajor == 1 {
		u.body, u.http1 = r.Body, true
		// Otherwise HTTP/1.1 discards the rest of an upload once the answer begins.
		_ = control.EnableFullDuplex() // HTTP/1.1 always supports it
	}
	x.out.upload, r.Body = u, u
	stopOutlasting := context.AfterFunc(x.client, func() { x.outlastClient(u) })
	stopWithServer := context.AfterFunc(s.ctx, func() { x.cancel(context.Canceled) })
	return func() {
		stopOutlasting()
		stopWithServer()
		source.release()
		if u.unfinished() {
			_ = control.SetReadDeadline(time.Now().Add(bodyGrace))
		}
	}
}
