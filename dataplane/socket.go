package dataplane

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// socketReader reads a kernel socket into a pooled buffer, which it holds only
// while there is data.
type socketReader struct {
	raw syscall.RawConn
	try func(fd uintptr) bool // tryRead, bound once so that reads do not allocate
	// from and to bound the part of each buffer that is filled.
	from, to int
	// limit, if set, says how much may be read at the moment.
	limit func() int

	buf *copyBuffer
	n   int
	err error
}

func newSocketReader(raw syscall.RawConn, from, to int) *socketReader {
	r := &socketReader{raw: raw, from: from, to: to}
	r.try = r.tryRead
	return r
}

// read waits for data. Unless it fails, the buffer must be returned to the pool.
func (r *socketReader) read() (*copyBuffer, int, error) {
	if err := r.raw.Read(r.try); err != nil {
		return nil, 0, err
	}
	buf := r.buf
	r.buf = nil
	return buf, r.n, r.err
}

func (r *socketReader) tryRead(fd uintptr) (done bool) {
	buf, to := takeBuffer(), r.to
	if r.limit != nil {
		to = min(to, r.from+r.limit())
	}
	for r.err = syscall.EINTR; errors.Is(r.err, syscall.EINTR); {
		r.n, r.err = syscall.Read(int(fd), buf[r.from:to])
	}
	if r.err != nil {
		copyBuffers.Put(buf)
		return !errors.Is(r.err, syscall.EAGAIN)
	}
	r.buf = buf
	return true
}

// uploadTurn is how much is written to a backend before the stack gets its endpoint back.
const uploadTurn = 128 << 10

var errTurnOver = errors.New("the backend takes no more for now")

// backendEnd is the kernel's end of a connection to a backend. One goroutine
// may read while another writes.
type backendEnd struct {
	conn   *backend.Conn
	raw    syscall.RawConn
	reader *socketReader
	client *clientEnd
	try    func(fd uintptr) bool // tryUpload, bound once

	// These describe the upload's current turn.
	fd        uintptr
	moved     int
	full      bool
	clientErr error

	// The kernel reports a reset once. If a write gets it, the next read sees
	// what looks like a FIN. mu makes a write and its record of that one step.
	mu       sync.Mutex
	writeErr error

	sentFIN, sawFIN atomic.Bool
}

func newBackendEnd(conn *backend.Conn, client *clientEnd) (*backendEnd, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	b := &backendEnd{conn: conn, raw: raw, client: client, reader: newSocketReader(raw, 0, len(copyBuffer{}))}
	b.try, b.reader.limit = b.tryUpload, client.out.room
	return b, nil
}

// read returns io.EOF only for a FIN.
func (b *backendEnd) read() (*copyBuffer, int, error) {
	buf, n, err := b.reader.read()
	if err != nil || n > 0 {
		b.conn.NoteRead(max(n, 0))
		return buf, n, err
	}
	copyBuffers.Put(buf)
	b.mu.Lock()
	defer b.mu.Unlock()
	// EPIPE means that the reset came after a FIN.
	if b.writeErr != nil && !errors.Is(b.writeErr, syscall.EPIPE) && !b.conn.SawFIN() {
		return nil, 0, b.writeErr
	}
	return nil, 0, io.EOF
}

// upload moves some of what the client has sent, and waits only if the backend has no room.
// The bytes go from the stack straight to the socket, so a stalled upload holds no buffer.
func (b *backendEnd) upload() (n int, clientErr, backendErr error) {
	b.moved, b.clientErr = 0, nil
	if err := b.raw.Write(b.try); err != nil {
		return 0, nil, err
	}
	return b.moved, b.clientErr, b.writeErr
}

func (b *backendEnd) tryUpload(fd uintptr) (done bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fd, b.full = fd, false
	_, b.clientErr = b.client.readTo(b)
	return b.moved > 0 || !b.full
}

// Write is for the stack to call, during tryUpload.
func (b *backendEnd) Write(p []byte) (int, error) {
	if b.moved >= uploadTurn {
		return 0, errTurnOver
	}
	n, err := b.conn.Send(b.fd, p)
	switch {
	case err == nil:
		b.moved += n
		if n == len(p) {
			return n, nil
		}
		return n, errTurnOver
	case errors.Is(err, syscall.EAGAIN):
		b.full = true
	case !errors.Is(err, syscall.EINTR):
		b.writeErr = err
	}
	return 0, errTurnOver
}

// missedUpload reports whether some of what the client sent could not be written.
func (b *backendEnd) missedUpload() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.writeErr != nil
}

func (b *backendEnd) closeWrite() {
	b.sentFIN.Store(true)
	_ = b.conn.CloseWrite() // a broken connection shows in read
	if b.sawFIN.Load() {
		_ = b.conn.SetReadDeadline(time.Now()) // ends awaitClosed
	}
}

// awaitClosed follows the backend's FIN. It returns nil once we have sent ours,
// or an error if the backend resets the connection or dies first.
func (b *backendEnd) awaitClosed() error {
	b.sawFIN.Store(true)
	err := b.raw.Read(func(fd uintptr) bool {
		if b.sentFIN.Load() {
			return true
		}
		_, err := syscall.Getpeername(int(fd))
		return err != nil
	})
	switch {
	case b.sentFIN.Load():
		return nil
	case err != nil:
		return err
	}
	return os.NewSyscallError("read", syscall.ECONNRESET)
}
