package serve

import (
	"cmp"
	"errors"
	"io"
	"net"
	"strings"
	"sync"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// funnelConn charges for the queues that tsnet's own stack keeps for a connection.
type funnelConn struct {
	net.Conn
	in  *limit.BacklogReader
	out *limit.Backlog

	// The stack reports a reset once. If a write gets it, the read sees what looks like a FIN.
	writing  sync.Mutex
	resetErr error
}

func newFunnelConn(conn net.Conn, memory *limit.Budget) *funnelConn {
	return &funnelConn{Conn: conn, in: memory.Backlog(funnelBuffer).Reader(conn), out: memory.Backlog(funnelBuffer)}
}

// Read returns io.EOF only for a FIN.
func (c *funnelConn) Read(b []byte) (int, error) {
	n, err := c.in.Read(b)
	// A connection that is over has no remote address, and no write stays blocked on it.
	if errors.Is(err, io.EOF) && c.RemoteAddr() == nil {
		c.writing.Lock()
		defer c.writing.Unlock()
		return n, cmp.Or(c.resetErr, err)
	}
	return n, err
}

// Write takes long only while the queue is full.
func (c *funnelConn) Write(b []byte) (int, error) {
	c.out.Add(1)
	defer c.out.Add(-1)
	c.writing.Lock()
	defer c.writing.Unlock()
	n, err := c.Conn.Write(b)
	// The stack's errors are only text. A reset that follows a FIN has another.
	if err != nil && strings.HasSuffix(err.Error(), "connection reset by peer") {
		c.resetErr = err
	}
	return n, err
}

func (c *funnelConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *funnelConn) Close() error { return c.in.Close() }
