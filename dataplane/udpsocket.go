package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// udpSocket is the kernel's socket of a mapping. One goroutine may read while others send.
type udpSocket struct {
	conn *net.UDPConn
	raw  syscall.RawConn
	port uint16
	// first is the backend for which the socket was opened.
	first netip.AddrPort
	addressing

	// The callbacks are bound once, and pass their arguments here, so that they do not allocate.
	tryRead, trySend func(fd uintptr) bool
	in               struct {
		buf  *copyBuffer
		n    int
		from netip.AddrPort
		err  error
	}
	outMu sync.Mutex
	out   struct {
		datagram []byte
		to       netip.AddrPort
		err      error
	}
}

// undelivered is the news that a datagram did not reach an address.
type undelivered struct {
	to    netip.AddrPort
	cause error
	// transient is set for what a router says while a path is down.
	transient bool
}

func newUDPSocket(conn *net.UDPConn, first netip.AddrPort) (*udpSocket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	s := &udpSocket{conn: conn, raw: raw, first: first, port: conn.LocalAddr().(*net.UDPAddr).AddrPort().Port()}
	s.tryRead, s.trySend = s.readOnce, s.sendOnce
	return s, nil
}

// read waits for a datagram, and returns a buffer with room for a UDP header and then its
// n bytes. Unless it fails, the buffer must be returned to the pool.
func (s *udpSocket) read() (buf *copyBuffer, n int, from netip.AddrPort, err error) {
	if err := s.raw.Read(s.tryRead); err != nil {
		return nil, 0, from, err
	}
	buf, s.in.buf = s.in.buf, nil
	return buf, s.in.n, s.in.from, s.in.err
}

func (s *udpSocket) readOnce(fd uintptr) (done bool) {
	buf := takeBuffer()
	s.in.n, s.in.from, s.in.err = s.receiveFrom(fd, buf[header.UDPMinimumSize:])
	if s.in.err != nil {
		copyBuffers.Put(buf)
		return !errors.Is(s.in.err, syscall.EAGAIN)
	}
	s.in.buf = buf
	return true
}

// send never waits, because it runs on the goroutine that receives everything
// from a peer. A full socket drops the datagram, as a full wire would.
func (s *udpSocket) send(datagram []byte, to netip.AddrPort) error {
	s.outMu.Lock()
	defer s.outMu.Unlock()
	s.out.datagram, s.out.to = datagram, to
	err := s.raw.Write(s.trySend)
	s.out.datagram = nil
	if err != nil {
		return err
	}
	return s.out.err
}

func (s *udpSocket) sendOnce(fd uintptr) (done bool) {
	s.out.err = s.sendTo(fd, s.out.datagram, s.out.to)
	return true
}
