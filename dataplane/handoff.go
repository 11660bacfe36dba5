package dataplane

import (
	"context"
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
)

// servedConn is a client's connection in the hands of an HTTP server.
type servedConn struct {
	*gonet.TCPConn
	ep     tcpip.Endpoint
	m      *protocolMetrics
	closed func()

	writing sync.Mutex
	window  *window
}

func (c *servedConn) Read(b []byte) (int, error) {
	n, err := c.TCPConn.Read(b)
	if n > 0 {
		c.ep.ModerateRecvBuf(n)
		c.m.toBackend.Add(float64(n))
	}
	return n, err
}

func (c *servedConn) Write(b []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.window.begin()
	n, err := c.TCPConn.Write(b)
	c.window.end(n)
	c.m.toClient.Add(float64(n))
	return n, err
}

func (c *servedConn) Close() error {
	defer c.closed()
	return c.TCPConn.Close()
}

// handOver gives the connection to the HTTP server, and keeps its place in the
// tables until that has closed it and the client has acknowledged everything.
func (e *Engine) handOver(f *flow, client *clientEnd) {
	defer context.AfterFunc(f.ctx, client.reset)()
	closed := make(chan struct{})
	e.serveConn(&servedConn{
		TCPConn: gonet.NewTCPConn(client.queue, client.ep), ep: client.ep, m: &e.metrics.tcp, window: &client.window,
		closed: sync.OnceFunc(func() { close(closed) }),
	})
	select {
	case <-closed:
	case <-f.ctx.Done():
		client.reset()
	}
	client.finish()
}
