package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// When the client closes first, so do we, and the kernel keeps our source port
// in TIME-WAIT for a minute. The ephemeral range then allows under 500
// connections a second to one backend, and an unprivileged process cannot set
// tcp_tw_reuse. Linux does reuse a TIME-WAIT tuple, given TCP timestamps, for a
// socket that was bound to its port. So past a modest rate we choose the port,
// from above the default ephemeral range, which stays free for everyone else.
const (
	timeWait       = time.Minute
	autoPortBudget = 4096 // dials in each timeWait that leave the port to the kernel
	firstSparePort = 61000
	sparePortCount = 65536 - firstSparePort
	sparePortTries = 3
)

type sparePorts struct {
	mu     sync.Mutex
	window time.Time
	dials  int
	next   int
}

// take returns a source port to bind, or 0 to let the kernel choose.
func (s *sparePorts) take() uint16 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now := time.Now(); now.Sub(s.window) > timeWait {
		s.window, s.dials = now, 0
	}
	s.dials++
	if s.dials <= autoPortBudget || runtime.GOOS != "linux" {
		return 0
	}
	s.next = (s.next + 1) % sparePortCount
	return uint16(firstSparePort + s.next)
}

func (s *sparePorts) dial(ctx context.Context, dialer net.Dialer, addr netip.AddrPort) (*net.TCPConn, error) {
	local := netip.IPv4Unspecified()
	if addr.Addr().Is6() {
		local = netip.IPv6Unspecified()
	}
	for range sparePortTries {
		port := s.take()
		if port == 0 {
			break
		}
		bound := dialer
		bound.Control = func(network, address string, raw syscall.RawConn) error {
			return errors.Join(reuseAddr(raw), dialer.Control(network, address, raw))
		}
		conn, err := bound.DialTCP(ctx, "tcp", netip.AddrPortFrom(local, port), addr)
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return conn, err
		}
	}
	return dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, addr)
}

func reuseAddr(raw syscall.RawConn) error {
	var optErr error
	err := raw.Control(func(fd uintptr) {
		optErr = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	})
	return errors.Join(err, optErr)
}
