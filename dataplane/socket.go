package dataplane

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// socketReader reads a kernel socket into a pooled buffer, which it holds only
// while there is data.
type socketReader struct {
	raw syscall.RawConn
	try func(fd uintptr) bool // tryRead, bound once so that reads do not allocate
	// from and to bound the part of each buffer that is filled.
	from, to int

	buf *copyBuffer
	n   int
	err error
}

func newSocketReader(raw syscall.RawConn, from, to int) *socketReader {
	r := &socketReader{raw: raw, from: from, to: to}
	r.try = r.tryRead
	return r
}

// read waits for data. Unless it fails, the caller returns the buffer to the pool.
func (r *socketReader) read() (*copyBuffer, int, error) {
	if err := r.raw.Read(r.try); err != nil {
		return nil, 0, err
	}
	buf := r.buf
	r.buf = nil
	return buf, r.n, r.err
}

func (r *socketReader) tryRead(fd uintptr) (done bool) {
	buf := takeBuffer()
	for r.err = syscall.EINTR; errors.Is(r.err, syscall.EINTR); {
		r.n, r.err = syscall.Read(int(fd), buf[r.from:r.to])
	}
	if r.err != nil {
		copyBuffers.Put(buf)
		return !errors.Is(r.err, syscall.EAGAIN)
	}
	r.buf = buf
	return true
}

// backendEnd is the kernel's end of a connection to a backend. One goroutine
// may read while another writes.
type backendEnd struct {
	conn   *net.TCPConn
	raw    syscall.RawConn
	reader *socketReader
	try    func(fd uintptr) bool // tryWrite, bound once
	unsent []byte

	// The kernel reports a reset once. If a write gets it, the next read sees
	// what looks like a FIN. mu makes a write and its record of that one step.
	mu       sync.Mutex
	writeErr error

	sentFIN, sawFIN atomic.Bool
}

// newBackendEnd reads at most readSize bytes at a time.
func newBackendEnd(conn *net.TCPConn, readSize int) (*backendEnd, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	b := &backendEnd{conn: conn, raw: raw, reader: newSocketReader(raw, 0, readSize)}
	b.try = b.tryWrite
	return b, nil
}

// read returns io.EOF only for a FIN.
func (b *backendEnd) read() (*copyBuffer, int, error) {
	buf, n, err := b.reader.read()
	if err != nil || n > 0 {
		return buf, n, err
	}
	copyBuffers.Put(buf)
	b.mu.Lock()
	defer b.mu.Unlock()
	// EPIPE means that the reset came after a FIN.
	if b.writeErr != nil && !errors.Is(b.writeErr, syscall.EPIPE) {
		return nil, 0, b.writeErr
	}
	return nil, 0, io.EOF
}

func (b *backendEnd) write(p []byte) error {
	b.unsent = p
	err := b.raw.Write(b.try)
	b.unsent = nil
	if err != nil {
		return err
	}
	return b.writeErr
}

func (b *backendEnd) tryWrite(fd uintptr) (done bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.unsent) > 0 {
		switch n, err := syscall.Write(int(fd), b.unsent); {
		case err == nil:
			b.unsent = b.unsent[n:]
		case errors.Is(err, syscall.EAGAIN):
			return false
		case !errors.Is(err, syscall.EINTR):
			b.writeErr = err
			return true
		}
	}
	return true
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
