package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/backend"
)

const (
	// maxResent is the largest datagram that is kept for another backend address.
	maxResent = 2048
	// spentAfter is how long an answered question keeps its session when room is short.
	spentAfter       = 5 * time.Second
	evictionInterval = 100 * time.Millisecond
)

// session is one client's UDP traffic to one frontend, and its socket to a backend.
type session struct {
	tuple
	peer    netip.Addr
	started time.Time
	active  atomic.Int64 // when it last carried a datagram, as time since started
	try     func(fd uintptr) bool
	armed   bool // the socket has a read deadline; used by the reading goroutine

	mu      sync.Mutex
	conn    *net.UDPConn
	reader  *socketReader
	addr    netip.AddrPort   // the backend in use
	untried []netip.AddrPort // the ones to fall back on
	closed  bool
	replied bool
	sent    int
	last    []byte // the latest datagram, while it may need sending elsewhere
	out     []byte
	sendErr error
	// icmpErr is an ICMP error that a write was given in the reader's place.
	icmpErr error
}

func newSession(t tuple, peer netip.Addr, backends []netip.AddrPort) *session {
	s := &session{tuple: t, peer: peer, started: time.Now(), untried: backends}
	s.try = s.trySend
	return s
}

func (s *session) touch() { s.active.Store(int64(time.Since(s.started))) }

func (s *session) idleFor() time.Duration {
	return time.Since(s.started) - time.Duration(s.active.Load())
}

// isSpent allows two questions, since resolvers ask for A and AAAA on one port.
func (s *session) isSpent() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.replied && s.sent <= 2 && s.idleFor() >= spentAfter
}

func (s *session) backend() netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.addr
}

func (s *session) leadsTo(addrs []netip.AddrPort) bool { return slices.Contains(addrs, s.backend()) }

// connectNext opens a socket to the first untried backend that has a route.
// The caller holds s.mu, or is the only one who knows s.
func (s *session) connectNext() error {
	err := backend.ErrNoAddress
	for len(s.untried) > 0 {
		s.addr, s.untried = s.untried[0], s.untried[1:]
		var conn *net.UDPConn
		if conn, err = backend.DialUDP(s.addr); err != nil {
			continue
		}
		raw, err := conn.SyscallConn()
		if err != nil {
			return errors.Join(err, conn.Close())
		}
		s.conn, s.reader, s.armed = conn, newSocketReader(raw, header.UDPMinimumSize, len(copyBuffer{})), false
		return nil
	}
	return err
}

// moveWithin changes to an untried backend that is still allowed, and repeats
// the datagram that the last one refused.
func (s *session) moveWithin(allowed []netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.conn.Close()
	s.untried = slices.DeleteFunc(s.untried, func(a netip.AddrPort) bool { return !slices.Contains(allowed, a) })
	if s.closed || s.connectNext() != nil {
		return false
	}
	s.icmpErr = nil
	if s.last != nil {
		_ = s.sendLocked(s.last) // if it is lost, the client sends it again
	}
	return true
}

// write never waits, because it runs on the goroutine that receives everything
// from this peer. A full socket drops the datagram, as a full wire would.
func (s *session) write(datagram []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sent++
	if !s.replied && len(s.untried) > 0 && len(datagram) <= maxResent {
		s.last = append(s.last[:0], datagram...)
	} else {
		s.last = nil
	}
	return s.sendLocked(datagram)
}

func (s *session) sendLocked(datagram []byte) error {
	s.out = datagram
	err := s.reader.raw.Write(s.try)
	s.out = nil
	if err != nil {
		return err
	}
	if isUnreachable(s.sendErr) {
		s.icmpErr = s.sendErr
		_ = s.conn.SetReadDeadline(time.Now()) // wakes the reader
	}
	return s.sendErr
}

func (s *session) trySend(fd uintptr) bool {
	_, s.sendErr = syscall.Write(int(fd), s.out)
	return true
}

func isUnreachable(err error) bool {
	return err != nil &&
		(errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH))
}

// read returns a buffer with room for a UDP header and then n bytes from the
// backend. It fails with os.ErrDeadlineExceeded when the session may be idle.
func (s *session) read(idleTimeout time.Duration) (*copyBuffer, int, error) {
	for {
		s.mu.Lock()
		reader, icmpErr := s.reader, s.icmpErr
		if !s.armed && icmpErr == nil {
			s.armed = true
			_ = s.conn.SetReadDeadline(time.Now().Add(idleTimeout - s.idleFor())) // a closed socket shows in the read
		}
		s.mu.Unlock()
		if icmpErr != nil {
			return nil, 0, icmpErr
		}
		buf, n, err := reader.read()
		if errors.Is(err, syscall.EMSGSIZE) {
			continue // news of a smaller path MTU, which the kernel has noted
		}
		if err != nil {
			s.armed = false
			return nil, 0, err
		}
		s.touch()
		s.mu.Lock()
		s.replied, s.last = true, nil
		s.mu.Unlock()
		return buf, n, nil
	}
}

func (s *session) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	_ = s.conn.Close() // may be closed already
}
