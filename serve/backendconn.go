package serve

import (
	"errors"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/budget"
)

// backendConn is a connection in the hands of an HTTP transport.
type backendConn struct {
	*backend.Conn
	writeDeadline
	memory  *budget.Budget
	release func()
}

func newBackendConn(conn *backend.Conn, memory *budget.Budget, secure bool) *backendConn {
	cost := backendConnCost
	if secure {
		cost += tlsCost
	}
	charge := memory.Open(cost, cost)
	return &backendConn{Conn: conn, memory: memory, release: sync.OnceFunc(charge.Close)}
}

// streaming says that the transport has let go of the connection, after an upgrade.
func (c *backendConn) streaming() { c.endless.Store(true) }

// Write leaves it to Read to report that the backend has gone. The transport would close
// the connection at once, and lose an answer that came before the end of the upload.
func (c *backendConn) Write(b []byte) (int, error) {
	n, err := c.Conn.Write(b)
	if (errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)) && !c.endless.Load() {
		return len(b), nil
	}
	return n, err
}

// ReadFrom copies a body of known length. io.Copy would allocate a buffer for each.
func (c *backendConn) ReadFrom(r io.Reader) (total int64, err error) {
	buf := newCopyBuffer(c.memory)
	defer buf.close()
	for {
		n, readErr := r.Read(buf.bytes)
		if n > 0 {
			n, err = c.Write(buf.bytes[:n])
			total += int64(n)
		}
		if err != nil || errors.Is(readErr, io.EOF) {
			return total, err
		} else if readErr != nil {
			return total, readErr
		}
		buf.follow(n)
	}
}

func (c *backendConn) SetWriteDeadline(deadline time.Time) error {
	return c.setWriteDeadline(c.Conn, deadline)
}

func (c *backendConn) Close() error {
	c.release()
	return c.Conn.Close()
}
