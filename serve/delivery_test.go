package serve

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// rawBackend is a backend that the test plays by hand.
type rawBackend struct {
	t  *testing.T
	ln net.Listener
}

func newRawBackend(r *rig) rawBackend {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	r.t.Cleanup(func() { _ = ln.Close() })
	r.route(rule("", "/", ln.Addr().String()))
	return rawBackend{r.t, ln}
}

func (b rawBackend) accept() (*rawConn, *http.Request) {
	b.t.Helper()
	conn, err := b.ln.Accept()
	must(b.t, err)
	b.t.Cleanup(func() { _ = conn.Close() })
	must(b.t, conn.SetDeadline(time.Now().Add(patience)))
	c := &rawConn{conn, b.t, bufio.NewReader(conn)}
	req, err := http.ReadRequest(c.in)
	must(b.t, err)
	return c, req
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// startH2Upload sends a body that fits the first window, and waits until the server has read it.
func startH2Upload(c *rawConn, size int, whole bool) {
	c.send(http2.ClientPreface)
	var block bytes.Buffer
	fields := hpack.NewEncoder(&block)
	for name, value := range map[string]string{":method": "POST", ":scheme": "http", ":authority": "web", ":path": "/"} {
		must(c.t, fields.WriteField(hpack.HeaderField{Name: name, Value: value}))
	}
	frames := http2.NewFramer(c, c.in)
	must(c.t, frames.WriteSettings())
	must(c.t, frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true}))
	const chunk = 10_000
	for left := size; left > 0; left -= chunk {
		must(c.t, frames.WriteData(1, whole && left == chunk, make([]byte, chunk)))
	}
	must(c.t, frames.WritePing(false, [8]byte{}))
	for {
		frame, err := frames.ReadFrame()
		must(c.t, err)
		if frame.Header().Type == http2.FramePing {
			return
		}
	}
}

func TestHTTP2UploadOutlastsItsClientOnlyIfWhole(t *testing.T) {
	t.Parallel()
	const size = 1_000_000
	for _, whole := range []bool{true, false} {
		r := newRig(t)
		b, client := newRawBackend(r), r.dial(viaTailnet)
		startH2Upload(client, size, whole)
		_, req := b.accept()
		conn := r.inFlight.list()[0].conn
		must(t, client.Close())
		waitFor(t, "the server to close", conn.closed.Load)
		if whole {
			if n, err := io.Copy(io.Discard, req.Body); n != size || err != nil {
				t.Errorf("the backend got %d bytes, %v", n, err)
			}
		}
		waitFor(t, "the request to end", func() bool { return len(r.inFlight.list()) == 0 })
	}
}

// gatedConn is the server's end of a client that takes nothing until open is closed.
type gatedConn struct {
	net.Conn
	open <-chan struct{}
}

func (c gatedConn) Write(b []byte) (int, error) {
	<-c.open
	return c.Conn.Write(b)
}

func TestAnswerOutlastsAFailedUpload(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	b := newRawBackend(r)
	near, err := net.Dial("tcp", r.ln.Addr().String())
	must(t, err)
	defer near.Close()
	must(t, near.SetDeadline(time.Now().Add(patience)))
	far, err := r.ln.Accept()
	must(t, err)
	gate, open := context.WithCancel(t.Context())
	defer open()
	r.ServeConn(gatedConn{far, gate.Done()})
	client := &rawConn{near, t, bufio.NewReader(near)}
	client.send("POST / HTTP/1.1\r\nHost: web\r\nContent-Length: 1000000000\r\n\r\n")

	server, _ := b.accept()
	conn := r.inFlight.list()[0].conn
	text := strings.Repeat("no ", 25_000) // more than the proxy's buffer
	server.send(fmt.Sprintf("HTTP/1.1 413 Too Large\r\nContent-Length: %d\r\n\r\n%s", len(text), text))
	sending := backend.Adopt(server.Conn.(*net.TCPConn), limit.Unlimited())
	sending.Flush(t.Context())
	sending.Reset()
	_, err = client.Write(make([]byte, 32<<20)) // more than the sockets hold, so some meets the reset
	must(t, err)

	open()
	a := client.answer()
	got, err := io.ReadAll(a.body)
	if a.code != http.StatusRequestEntityTooLarge || string(got) != text {
		t.Errorf("got %d and %d bytes, %v", a.code, len(got), err)
	}
	waitFor(t, "the server to close", conn.closed.Load)
}

func TestUpgradeKeepsWhatTheClientSentEarly(t *testing.T) {
	t.Parallel()
	const upgrade = "Connection: Upgrade\r\nUpgrade: test\r\n\r\n"
	r := newRig(t)
	b, client := newRawBackend(r), r.dial(viaTailnet)
	client.send("GET / HTTP/1.1\r\nHost: web\r\n" + upgrade + "early")
	server, _ := b.accept()
	server.send("HTTP/1.1 101 Switching Protocols\r\n" + upgrade)
	client.answer()
	client.send(" and late")
	must(t, client.Close())
	if got, err := io.ReadAll(server.in); string(got) != "early and late" || err != nil {
		t.Errorf("the backend got %q, %v", got, err)
	}
}
