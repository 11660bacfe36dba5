package serve

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// timedConn lies under the HTTP server and any TLS. It counts and ends a connection
// that misses its deadline for a handshake or for headers.
type timedConn struct {
	net.Conn
	timeout  time.Duration
	timeouts prometheus.Counter
	once     sync.Once
	// forHeaders tells that deadline from the server's others: the idle limit,
	// which is later, and the one that interrupts a read, which has passed.
	forHeaders atomic.Bool
}

func (c *timedConn) SetReadDeadline(deadline time.Time) error {
	wait := time.Until(deadline)
	c.forHeaders.Store(wait > 0 && wait <= c.timeout)
	return c.Conn.SetReadDeadline(deadline)
}

func (c *timedConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if err != nil && c.forHeaders.Load() && os.IsTimeout(err) {
		c.once.Do(c.timeouts.Inc)
		_ = c.Close() // the server would wait once more, for another protocol
	}
	return n, err
}

func (c *timedConn) CloseWrite() error { return closeWrite(c.Conn) }

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// framedConn follows the frames of HTTP/2, whose server has no deadline for headers, and
// sets one while a block of them is unfinished. In HTTP/1 it only looks for a Content-Length.
type framedConn struct {
	net.Conn
	timeout time.Duration
	caller  *callerConn
	// matched is how much of lengthField the last read has ended in.
	matched int

	preface string // what is still to come of it
	other   bool
	head    []byte // of the current frame
	payload int    // what is still to come of it
	// inBlock is set from a HEADERS frame to the end of the frame that says END_HEADERS.
	inBlock, armed bool
}

const frameHeadSize = 9

func newFramedConn(conn net.Conn, caller *callerConn, timeout time.Duration) *framedConn {
	return &framedConn{Conn: conn, caller: caller, timeout: timeout, preface: http2.ClientPreface}
}

func (c *framedConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *framedConn) Read(b []byte) (n int, err error) {
	defer contain.AsError(&err)
	n, err = c.Conn.Read(b)
	got := b[:n]
	if size := min(len(c.preface), n); size > 0 && !c.other {
		c.other, c.preface, got = string(got[:size]) != c.preface[:size], c.preface[size:], got[size:]
	}
	if c.other && len(b) <= headerBuffer && !c.caller.mayHaveLength.Load() {
		c.findLength(b[:n])
	}
	for len(got) > 0 && !c.other {
		got = c.follow(got)
		if c.inBlock != c.armed {
			var deadline time.Time
			c.armed = c.inBlock
			if c.armed {
				deadline = time.Now().Add(c.timeout)
			}
			err = cmp.Or(err, c.SetReadDeadline(deadline))
		}
	}
	return n, err
}

// headerBuffer is the size of the reads by which net/http takes in a header.
const headerBuffer, lengthField = 4096, "\ncontent-length:"

func (c *framedConn) findLength(got []byte) {
	for _, b := range got {
		switch {
		case b == '\n':
			c.matched = 1
		case c.matched == 0:
		case b|0x20 != lengthField[c.matched]:
			c.matched = 0
		case c.matched == len(lengthField)-1:
			c.caller.mayHaveLength.Store(true)
			return
		default:
			c.matched++
		}
	}
}

// follow takes the part of got that belongs to the current frame, and returns the rest.
func (c *framedConn) follow(got []byte) []byte {
	if size := min(frameHeadSize-len(c.head), len(got)); size > 0 {
		c.head, got = append(c.head, got[:size]...), got[size:]
		c.inBlock = c.inBlock || len(c.head) > 3 && http2.FrameType(c.head[3]) == http2.FrameHeaders
		if len(c.head) < frameHeadSize {
			return got
		}
		c.payload = int(c.head[0])<<16 | int(c.head[1])<<8 | int(c.head[2])
	}
	size := min(c.payload, len(got))
	c.payload -= size
	if c.payload == 0 {
		// Inside a block, the server allows no frame in which this bit means anything else.
		c.inBlock = c.inBlock && !http2.Flags(c.head[4]).Has(http2.FlagHeadersEndHeaders)
		c.head = c.head[:0]
	}
	return got[size:]
}

// framedTLS still shows the HTTP server that it is secure.
type framedTLS struct {
	*framedConn
	secure *tls.Conn
}

func (c framedTLS) ConnectionState() tls.ConnectionState { return c.secure.ConnectionState() }

// followSecureFrames puts a framedConn between TLS and HTTP/2. net/http has no
// place for one, so its HTTP/2 server gives way to the same code in x/net.
// It also gives a connection its upload window.
//
//nolint:staticcheck // net/http has nothing in place of these
func followSecureFrames(server *http.Server, memory *limit.Budget) {
	narrow := &http.Server{
		ErrorLog: server.ErrorLog, ConnState: server.ConnState, MaxHeaderBytes: server.MaxHeaderBytes,
		HTTP2: http2Config(narrowUploadWindow),
	}
	h2 := new(http2.Server)
	_ = http2.ConfigureServer(server, h2) // fails only for cipher suites, and none are set
	server.TLSNextProto[http2.NextProtoTLS] = func(_ *http.Server, conn *tls.Conn, h http.Handler) {
		config := server
		if memory.Short() {
			config = narrow
			conn.NetConn().(*callerConn).uploadWindow = narrowUploadWindow
		}
		h2.ServeConn(framedTLS{newFramedConn(conn, conn.NetConn().(*callerConn), server.ReadHeaderTimeout), conn}, &http2.ServeConnOpts{
			Context: h.(interface{ BaseContext() context.Context }).BaseContext(), Handler: h, BaseConfig: config,
		})
	}
}
