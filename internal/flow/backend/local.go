package backend

import (
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// ErrAdminPort is returned in place of dialling the admin port for an object.
var ErrAdminPort = errors.New("it is the appliance's admin port, to which no object may lead")

// CheckAdminPort is for just before a dial, since the host may have gained an address since the
// Plan was made, and since a client may choose the port. pool is nil for a routed flow.
func CheckAdminPort(pool *exposure.PlannedPool, addrs ...netip.AddrPort) error {
	for _, addr := range addrs {
		if pool.LeadsToAdmin(addr, IsLocal) {
			return ErrAdminPort
		}
	}
	return nil
}

// IsLocal reports whether addr is one of this host's. Binding is the one test that is never
// out of date, and any doubt counts as yes.
func IsLocal(addr netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err == nil {
		_ = conn.Close()
	}
	return !errors.Is(err, syscall.EADDRNOTAVAIL)
}
