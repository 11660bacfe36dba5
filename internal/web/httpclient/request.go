package httpclient

import (
	"errors"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/contain"
)

const (
	// continueTimeout is how long a body waits for the backend's 100 Continue.
	continueTimeout = time.Second
	// lastWriteTimeout is for an answer that overtakes the news that its request was written.
	lastWriteTimeout = 50 * time.Millisecond
	// chunkHeadRoom holds a chunk's size in hexadecimal, and a line end.
	chunkHeadRoom = 8
)

// BodyError is a failure to read the request's own body.
type BodyError struct{ Err error }

func (e BodyError) Error() string { return e.Err.Error() }
func (e BodyError) Unwrap() error { return e.Err }

func appendField(b []byte, name, value string) []byte {
	b = append(b, name...)
	b = append(b, ": "...)
	b = append(b, value...)
	return append(b, "\r\n"...)
}

// UsualSpelling returns a field's name as its standard has it. Some servers and clients know it by no other.
func UsualSpelling(canonical string) string {
	switch canonical {
	case "Sec-Websocket-Key":
		return "Sec-WebSocket-Key"
	case "Sec-Websocket-Version":
		return "Sec-WebSocket-Version"
	case "Sec-Websocket-Protocol":
		return "Sec-WebSocket-Protocol"
	case "Sec-Websocket-Extensions":
		return "Sec-WebSocket-Extensions"
	case "Sec-Websocket-Accept":
		return "Sec-WebSocket-Accept"
	case "Soapaction":
		return "SOAPAction"
	case "Content-Md5":
		return "Content-MD5"
	case "Last-Event-Id":
		return "Last-Event-ID"
	case "X-Real-Ip":
		return "X-Real-IP"
	case IDField:
		return "X-Request-ID"
	}
	return canonical
}

func appendHeader(b []byte, header http.Header) []byte {
	for name, values := range header {
		if name == "Content-Length" || name == "Host" {
			continue
		}
		for _, value := range values {
			b = appendField(b, UsualSpelling(name), value)
		}
	}
	return b
}

// appendHead frames the body by what the server has parsed, and never by the client's own fields.
func appendHead(b []byte, call *Call, endpoint netip.AddrPort) []byte {
	r := call.Request
	b = append(b, r.Method...)
	b = append(b, ' ')
	b = append(b, call.Target...)
	b = append(b, " HTTP/1.1\r\n"...)
	b = appendField(b, "Host", hostOf(r, endpoint))
	b = appendHeader(b, r.Header)
	for _, f := range call.Fields {
		b = appendField(b, UsualSpelling(f.Name), f.Value)
	}
	if len(call.ID) > 0 {
		b = append(b, "X-Request-ID: "...)
		b = append(b, call.ID...)
		b = append(b, "\r\n"...)
	}
	if call.Upgrade != "" {
		b = appendField(b, "Connection", "Upgrade")
		b = appendField(b, "Upgrade", call.Upgrade)
	}
	expectsBody := r.Method == http.MethodPost || r.Method == http.MethodPut || r.Method == http.MethodPatch
	switch {
	case call.Body != nil && r.ContentLength < 0:
		b = appendField(b, "Transfer-Encoding", "chunked")
		if len(r.Trailer) > 0 {
			b = appendField(b, "Trailer", strings.Join(slices.Sorted(maps.Keys(r.Trailer)), ","))
		}
	case call.Body != nil:
		b = appendField(b, "Content-Length", strconv.FormatInt(r.ContentLength, 10))
	case expectsBody || r.Header["Content-Length"] != nil:
		b = appendField(b, "Content-Length", "0")
	}
	return append(b, "\r\n"...)
}

// hostOf makes one up for an HTTP/1.0 client that named none.
func hostOf(r *http.Request, endpoint netip.AddrPort) string {
	if r.Host != "" {
		return r.Host
	} else if endpoint.Addr().Zone() != "" {
		return "localhost"
	}
	return endpoint.String()
}

// upload is the sending of a body. Its methods take nil for a request that has none.
type upload struct {
	body io.Reader
	// permit is nil unless the client waits for 100 Continue.
	permit chan bool
	done   chan struct{}
	ending sync.Once
	// allRead is set before the last write, and whole after it.
	allRead, whole atomic.Bool
}

func newUpload(call *Call) *upload {
	u := &upload{body: call.Body, done: make(chan struct{})}
	if call.replay != nil { // HTTP/2 has begun to read it
		u.body = &replayReader{replay: call.replay}
	}
	if httpguts.HeaderValuesContainsToken(call.Request.Header["Expect"], "100-continue") {
		u.permit = make(chan bool, 1)
	}
	return u
}

// proceed says whether a body that is held back is wanted. The first word counts.
func (u *upload) proceed(wanted bool) {
	if u == nil {
		return
	}
	select {
	case u.permit <- wanted:
	default:
	}
}

func (u *upload) end(whole bool) {
	if u != nil {
		u.ending.Do(func() {
			u.whole.Store(whole)
			close(u.done)
		})
	}
}

func (u *upload) isWhole() bool { return u == nil || u.whole.Load() }

func (u *upload) isOver() bool {
	if u == nil {
		return true
	}
	select {
	case <-u.done:
		return true
	default:
		return false
	}
}

func (u *upload) awaitLastWrite() {
	u.proceed(false)
	if u.isOver() || !u.allRead.Load() {
		return
	}
	select {
	case <-u.done:
	case <-time.After(lastWriteTimeout):
	}
}

// send leaves a failed write for the answer to explain: the backend may have given one and gone.
func (u *upload) send(call *Call, c *conn) {
	defer contain.Connection(func() {
		u.end(false)
		call.Abort(contain.ErrPanic)
	})
	if u.permit != nil {
		select {
		case wanted := <-u.permit:
			if !wanted {
				u.end(false)
				return
			}
		case <-time.After(continueTimeout):
		}
	}
	buf := call.group.client.memory.CopyBuffer()
	defer buf.Close()
	for {
		room := buf.Bytes()
		n, readErr := u.body.Read(room[chunkHeadRoom : len(room)-len("\r\n")])
		last := errors.Is(readErr, io.EOF)
		if readErr != nil && !last {
			call.Abort(BodyError{readErr})
			u.end(false)
			return
		}
		u.allRead.Store(last)
		out := room[chunkHeadRoom : chunkHeadRoom+n]
		if call.Request.ContentLength < 0 {
			out = frameChunk(room, n, last, call.Request.Trailer)
		}
		err := c.writeAfterHead(out)
		call.moved.Add(int64(n))
		if last {
			u.end(err == nil)
			return
		} else if err != nil {
			u.end(false)
			// A client that cannot finish its writing may never come to read.
			_, _ = io.Copy(io.Discard, u.body)
			return
		}
		buf.Follow(n)
	}
}

// frameChunk takes n bytes that follow chunkHeadRoom.
func frameChunk(room []byte, n int, last bool, trailer http.Header) (out []byte) {
	if n > 0 {
		var size [chunkHeadRoom]byte
		head := append(strconv.AppendInt(size[:0], int64(n), 16), "\r\n"...)
		start := chunkHeadRoom - len(head)
		copy(room[start:], head)
		out = append(room[start:chunkHeadRoom+n], "\r\n"...)
	}
	if last {
		out = append(appendHeader(append(out, "0\r\n"...), trailer), "\r\n"...)
	}
	return out
}
