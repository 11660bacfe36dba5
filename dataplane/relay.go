package dataplane

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/backend"
)

// resetGrace is how long data that came before a reset may take to be delivered.
const resetGrace = 2 * time.Second

// A buffer is taken only once there is something to read, so idle flows hold none.
type copyBuffer [64 << 10]byte

var copyBuffers = sync.Pool{New: func() any { return new(copyBuffer) }}

func takeBuffer() *copyBuffer { return copyBuffers.Get().(*copyBuffer) }

// burstSize is how much of a busy stream to send at once: as many whole segments
// as WireGuard can pass to the kernel as one message. A short segment ends such
// a message, so any other size costs about twice as many.
func burstSize(frontend netip.Addr) int {
	const segments = 51
	if frontend.Is4() {
		return segments * (mtu - header.IPv4MinimumSize - header.TCPHeaderMaximumSize)
	}
	return segments * (mtu - header.IPv6MinimumSize - header.TCPHeaderMaximumSize)
}

// relay carries bytes both ways until the connection is over, and closes both
// ends. A FIN passes as a FIN and a reset as a reset. Cancelling f resets both.
func relay(f *flow, client *clientEnd, conn *backend.Conn, m *protocolMetrics) {
	server, err := newBackendEnd(conn.TCPConn, burstSize(f.dst.Addr()))
	if err != nil {
		conn.Reset()
		client.reset()
		client.finish()
		return
	}
	stop := context.AfterFunc(f.ctx, func() {
		conn.Reset()
		client.reset()
	})
	defer stop()
	client.onBreak(func() {
		now := time.Now()
		_ = conn.SetReadDeadline(now) // these fail only once conn is closed
		_ = conn.SetWriteDeadline(now.Add(resetGrace))
	})

	downDone := make(chan struct{})
	go func() {
		defer close(downDone)
		relayDown(client, server, m)
	}()
	upErr := copyUp(client, server, m)
	if upErr == nil {
		server.closeWrite()
	} else {
		// The client may be stuck in a write, and never take what is left for it.
		defer time.AfterFunc(resetGrace, client.reset).Stop()
	}
	<-downDone
	if upErr != nil || client.isBroken() {
		grace, cancel := context.WithTimeout(f.ctx, resetGrace)
		defer cancel()
		conn.Flush(grace)
		conn.Reset()
		client.flushAndReset(resetGrace)
	} else {
		conn.Flush(f.ctx)
		_ = conn.Close() // both ends have said all that they had to
	}
	client.finish()
}

// relayDown copies from the backend to the client, and passes on how that ends.
func relayDown(client *clientEnd, server *backendEnd, m *protocolMetrics) {
	err := copyDown(client, server, m)
	if err == nil {
		client.closeWrite()
		err = server.awaitClosed()
	}
	if err != nil && !client.isBroken() {
		client.flushAndReset(resetGrace)
	}
}

// copyUp returns nil at the client's FIN.
func copyUp(client *clientEnd, server *backendEnd, m *protocolMetrics) error {
	for {
		client.awaitReadable()
		buf := takeBuffer()
		n, err := client.read(buf[:])
		if n > 0 {
			err = server.write(buf[:n])
			m.toBackend.Add(float64(n))
		}
		copyBuffers.Put(buf)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// copyDown returns nil at the backend's FIN.
func copyDown(client *clientEnd, server *backendEnd, m *protocolMetrics) error {
	for {
		buf, n, err := server.read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		n, err = client.write(buf[:n])
		copyBuffers.Put(buf)
		m.toClient.Add(float64(n))
		if err != nil {
			return err
		}
	}
}
