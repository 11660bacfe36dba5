package backend

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// largestPacket is how much the kernel adds to the last packet of a send queue, full or not.
const largestPacket = 64 << 10

// NoteRead tells c of n bytes that were read from its descriptor, so that its receive
// buffer can follow the rate. Read does so itself.
func (c *Conn) NoteRead(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.reclaim()
	c.in.note(n)
}

// NoteWritten is NoteRead for bytes that were written. A plain write can overfill the send
// buffer by 64 KiB, which is charged a second later. Send cannot, and needs no NoteWritten.
func (c *Conn) NoteWritten(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.reclaim()
	c.out.note(n)
}

// prepareSend returns the most that one packet may hold.
func (c *Conn) prepareSend() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.reclaim()
	return c.out.allowance.Size() / 2
}

// Send stands for syscall.Write on c's descriptor, for a writer that waits by itself
// through SyscallConn. It may take only part of p though there is room for more.
func (c *Conn) Send(fd uintptr, p []byte) (int, error) {
	packet := c.prepareSend()
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	room := max(packet-c.inLastPacket, 1)
	last := packet < largestPacket && len(p) >= room
	if last {
		p = p[:room]
	}
	n, err := send(fd, p, last)
	if err != nil {
		// EPIPE means that the reset came after a FIN.
		if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT) {
			c.broken = err
		}
		return 0, err
	}
	c.inLastPacket += n
	if packet >= largestPacket || last && n == len(p) {
		c.inLastPacket = 0
	}
	c.NoteWritten(n)
	return n, nil
}

// Read returns io.EOF only for a FIN.
func (c *Conn) Read(p []byte) (n int, err error) {
	defer contain.AsError(&err) // HTTP/2 reads and writes on goroutines of its own
	n, err = c.stream.Read(p)
	c.NoteRead(n)
	if err == nil || os.IsTimeout(err) && !errors.Is(err, syscall.ETIMEDOUT) {
		return n, err
	}
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	if !errors.Is(err, io.EOF) {
		c.broken = err
	} else if c.broken != nil && !c.SawFIN() {
		err = c.broken
	}
	return n, err
}

// Write keeps the send buffer within its Allowance.
func (c *Conn) Write(p []byte) (n int, err error) {
	defer contain.AsError(&err)
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.writing.Store(true)
	defer c.writing.Store(false)
	c.unsent, c.writeErr = p, nil
	err = c.socket.raw.Write(c.tryWrite)
	n = len(p) - len(c.unsent)
	c.unsent = nil
	if err == nil && c.writeErr != nil {
		cause := os.NewSyscallError("write", c.writeErr)
		err = &net.OpError{Op: "write", Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: cause}
	}
	return n, err
}

func (c *Conn) writeUnsent(fd uintptr) (done bool) {
	for len(c.unsent) > 0 {
		n, err := c.Send(fd, c.unsent)
		switch {
		case err == nil:
			c.unsent = c.unsent[n:]
		case errors.Is(err, syscall.EAGAIN):
			return false
		case !errors.Is(err, syscall.EINTR):
			c.writeErr = err
			return true
		}
	}
	return true
}

// Quiet reports whether nothing has come from the peer, not even a FIN. Nobody else may be reading.
func (c *Conn) Quiet() bool { return c.socket.raw.Control(c.tryPeek) == nil && c.quiet }

func (c *Conn) peek(fd uintptr) {
	var one [1]byte
	_, err := syscall.Read(int(fd), one[:]) // a connection that has anything to say is closed
	c.quiet = errors.Is(err, syscall.EAGAIN)
}
