package dataplane

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// A buffer is taken only once there is something to read, and never held through a wait.
type copyBuffer [64 << 10]byte

var copyBuffers = sync.Pool{New: func() any { return new(copyBuffer) }}

func takeBuffer() *copyBuffer { return copyBuffers.Get().(*copyBuffer) }

// relay carries bytes both ways until the connection is over, and closes both ends. A FIN
// passes as a FIN and a reset as a reset. Cancelling f resets both.
//
// What a side sent before its FIN is delivered for as long as the other side lives, whatever
// becomes of the sender. What came before a bare reset gets backend.ResetGrace.
func relay(f *flow, client *clientEnd, conn *backend.Conn, m *protocolMetrics) {
	resetBoth := func() {
		conn.Reset()
		client.reset()
	}
	stop := context.AfterFunc(f.ctx, contain.Func(resetBoth, nil))
	defer stop()
	defer client.finish()
	var download sync.WaitGroup
	defer download.Wait()
	defer contain.Connection(resetBoth) // before finish, whose FIN would make a part pass for the whole
	server, err := newBackendEnd(conn, client)
	if err != nil {
		client.reset()
		return
	}
	client.onBreak(func() {
		if !client.receivedFIN() {
			_ = conn.SetWriteDeadline(time.Now().Add(backend.ResetGrace)) // fails only once conn is closed
		}
	})

	var downloadWhole bool
	download.Go(func() {
		defer contain.Connection(resetBoth)
		downloadWhole = relayDown(client, server, m)
	})
	uploadWhole := relayUp(f.ctx, client, server, m)
	client.onBreak(func() { _ = conn.SetReadDeadline(time.Now()) })
	download.Wait()
	// A reset that only answers our probe is that of a client which closed long ago.
	if downloadWhole && uploadWhole && (!client.isBroken.Load() || client.out.wasProbed()) {
		_ = conn.Close()
	} else {
		conn.Reset()
	}
}

// relayUp copies from the client to the backend, and reports whether that ended with a FIN.
func relayUp(ctx context.Context, client *clientEnd, server *backendEnd, m *protocolMetrics) bool {
	clientErr, backendErr := copyUp(client, server, m)
	switch {
	case errors.Is(clientErr, io.EOF):
		server.closeWrite()
		server.conn.Flush(ctx)
		client.passedOn.Store(true)
		return true
	case backendErr == nil:
		grace, cancel := context.WithTimeout(ctx, backend.ResetGrace)
		defer cancel()
		server.conn.Flush(grace)
		return false
	case !errors.Is(backendErr, syscall.EPIPE) && !server.conn.SawFIN(): // EPIPE is a reset after a FIN
		time.AfterFunc(backend.ResetGrace, contain.Func(client.reset, nil))
	}
	// A client that cannot finish its writing may never come to read.
	client.passedOn.Store(true)
	for client.discard() {
		client.awaitReadable()
	}
	return false
}

// relayDown copies from the backend to the client, and passes on how that ends. It reports
// whether all that the backend sent was taken.
func relayDown(client *clientEnd, server *backendEnd, m *protocolMetrics) bool {
	err := copyDown(client, server, m)
	switch {
	case errors.Is(err, io.EOF):
		client.out.closeWrite()
		if server.awaitClosed() != nil {
			endAfterFIN(client, server)
		}
		return true
	case errors.Is(err, errClientGone):
		discardDownload(server)
		return false
	case errors.Is(err, os.ErrDeadlineExceeded) && client.isBroken.Load():
		return true
	default:
		client.flushAndReset()
		return false
	}
}

// endAfterFIN follows a backend that has sent its FIN and then gone. A reset that only answers
// our keep-alive is not passed on, since some systems drop what their reader has yet to take.
func endAfterFIN(client *clientEnd, server *backendEnd) {
	forgotten := server.conn.Forgotten()
	_ = client.out.await(needFlush) // if it has gone, there is nothing to wait for
	if forgotten && !server.missedUpload() {
		client.out.end(ended)
	}
	client.reset()
}

// discardDownload lets a backend finish its writing, so that it comes to read the rest of the upload.
func discardDownload(server *backendEnd) {
	for discarded := 0; discarded < backend.MostDiscarded; {
		buf, n, err := server.read()
		if err != nil {
			return
		}
		copyBuffers.Put(buf)
		discarded += n
	}
	server.conn.Reset()
}

// copyUp returns the error of the side that ended it: io.EOF for the client's FIN.
func copyUp(client *clientEnd, server *backendEnd, m *protocolMetrics) (clientErr, backendErr error) {
	for backendErr == nil && (clientErr == nil || errors.Is(clientErr, errNothingRead)) {
		client.awaitReadable()
		var n int
		n, clientErr, backendErr = server.upload()
		m.toBackend.Add(float64(n))
		client.flow.tally.Carried(n, 0)
	}
	return clientErr, backendErr
}

// copyDown returns io.EOF at the backend's FIN.
func copyDown(client *clientEnd, server *backendEnd, m *protocolMetrics) error {
	for {
		if err := client.out.await(needRoom); err != nil {
			return err
		}
		buf, n, err := server.read()
		if err != nil {
			return err
		}
		err = client.out.add(buf[:n])
		copyBuffers.Put(buf)
		if err != nil {
			return err
		}
		m.toClient.Add(float64(n))
		client.flow.tally.Carried(0, n)
	}
}
