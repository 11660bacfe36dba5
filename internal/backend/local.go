package backend

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// IsLocal reports whether addr is one of this host's. Binding is the one test that is never
// out of date, and any doubt counts as yes.
func IsLocal(addr netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err == nil {
		_ = conn.Close()
	}
	return !errors.Is(err, syscall.EADDRNOTAVAIL)
}
