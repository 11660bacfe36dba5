package backend

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Conn is a connection to a backend. Only Close ends it with a FIN. If the
// process is killed the backend gets a reset, so it cannot take half an upload
// for a whole one.
type Conn struct {
	*net.TCPConn

	mu       sync.Mutex
	watchdog *time.Timer // nil once closed
}

// newConn resets the connection if what it sends goes unacknowledged for
// timeout. Keep-alive is silent then, and the kernel would retry for a quarter of
// an hour. TCP_USER_TIMEOUT would also end a live backend that has paused reading.
func newConn(tcp *net.TCPConn, timeout time.Duration) *Conn {
	_ = tcp.SetLinger(0) // a broken connection shows in the first read
	c := &Conn{TCPConn: tcp}
	if timeout <= 0 {
		return c
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watchdog = time.AfterFunc(timeout/4, func() {
		if sendState(tcp).silentFor >= timeout {
			c.Reset()
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.watchdog != nil {
			c.watchdog.Reset(timeout / 4)
		}
	})
	return c
}

// Introduce sends a PROXY header, unless version is empty.
func (c *Conn) Introduce(version exposure.ProxyProtocol, flow exposure.Flow) error {
	if version == "" {
		return nil
	}
	number := byte(1)
	if version == exposure.ProxyV2 {
		number = 2
	}
	_, err := proxyproto.HeaderProxyFromAddrs(number, net.TCPAddrFromAddrPort(flow.Src), net.TCPAddrFromAddrPort(flow.Dst)).WriteTo(c)
	return err
}

// sending describes the kernel's send queue.
type sending struct {
	// queued counts the bytes that are not yet acknowledged, and a FIN as one.
	queued int
	// silentFor is how long the backend has said nothing while it owed an answer.
	silentFor time.Duration
}

// Flush waits until the backend has acknowledged everything, or has gone, or
// ctx ends. What is still queued is lost to a reset, or to the end of the pod.
func (c *Conn) Flush(ctx context.Context) {
	backoff := retry.Backoff{Min: time.Millisecond, Max: 100 * time.Millisecond}
	for sendState(c.TCPConn).queued > 0 && backoff.Wait(ctx) {
	}
}

// Close ends the connection in good order.
func (c *Conn) Close() error {
	_ = c.SetLinger(-1) // fails only if it is closed already
	return c.close()
}

// Reset ends the connection with a reset.
func (c *Conn) Reset() { _ = c.close() }

func (c *Conn) close() error {
	c.mu.Lock()
	if c.watchdog != nil {
		c.watchdog.Stop()
		c.watchdog = nil
	}
	c.mu.Unlock()
	return c.TCPConn.Close()
}
