package serve

import (
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/net/http2"
)

// scriptedConn gives out its bytes a few at a time, and keeps its deadline.
type scriptedConn struct {
	net.Conn
	rest     io.Reader
	piece    int
	deadline time.Time
}

func (c *scriptedConn) Read(b []byte) (int, error) { return c.rest.Read(b[:min(len(b), c.piece)]) }

func (c *scriptedConn) SetReadDeadline(deadline time.Time) error {
	c.deadline = deadline
	return nil
}

func TestDeadlineIsSetOnlyInsideHTTP2Headers(t *testing.T) {
	t.Parallel()
	wire := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(wire, nil)
	// This payload would be taken for HEADERS frames by a reader that lost its place.
	ones := bytes.Repeat([]byte{1}, 300)
	var blocks [][2]int
	for _, whole := range []bool{true, false, true} {
		must(t, framer.WriteSettings())
		start := wire.Len()
		must(t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: ones, EndHeaders: whole}))
		if !whole {
			must(t, framer.WriteContinuation(1, false, ones))
			must(t, framer.WriteContinuation(1, true, nil))
		}
		blocks = append(blocks, [2]int{start + 4, wire.Len()}) // the fourth byte is the type
		must(t, framer.WriteData(1, false, ones))
	}
	hasDeadline := func(sent []byte, piece int) bool {
		conn := &scriptedConn{rest: bytes.NewReader(sent), piece: piece}
		got, err := io.ReadAll(newFramedConn(conn, new(callerConn), time.Minute))
		if err != nil || !bytes.Equal(got, sent) {
			t.Fatalf("read %d of %d bytes: %v", len(got), len(sent), err)
		}
		return !conn.deadline.IsZero()
	}
	for sent := range wire.Len() {
		want := false
		for _, block := range blocks {
			want = want || block[0] <= sent && sent < block[1]
		}
		for _, piece := range []int{1, 7, 4096} {
			if got := hasDeadline(wire.Bytes()[:sent], piece); got != want {
				t.Fatalf("after %d bytes, %d at a time: a deadline is %v, want %v", sent, piece, got, want)
			}
		}
	}
	if hasDeadline(append([]byte("POST / HTTP/1.1\r\n\r\n"), ones...), 7) {
		t.Error("a body of HTTP/1.1 was taken for headers")
	}
}
