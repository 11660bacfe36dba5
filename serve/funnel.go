package serve

import (
	"net"

	"github.com/tsappliance/tsappliance/internal/budget"
)

// funnelConn charges for the queues that tsnet's own stack keeps for a connection.
type funnelConn struct {
	net.Conn
	in  *backlogReader
	out *backlog
}

func newFunnelConn(conn net.Conn, memory *budget.Budget) *funnelConn {
	in := &backlogReader{ReadCloser: conn, backlog: newBacklog(memory, funnelBuffer)}
	return &funnelConn{Conn: conn, in: in, out: newBacklog(memory, funnelBuffer)}
}

func (c *funnelConn) Read(b []byte) (int, error) { return c.in.Read(b) }

// Write takes long only while the queue is full.
func (c *funnelConn) Write(b []byte) (int, error) {
	c.out.add(1)
	defer c.out.add(-1)
	return c.Conn.Write(b)
}

func (c *funnelConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c *funnelConn) Close() error { return c.in.Close() }
