package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// reservedDescriptors are kept from traffic, for probes, control, DNS and the state
// file. Without them a flood would fail the liveness probe, and so end every flow.
const reservedDescriptors = 32

// CheckReserve returns EMFILE if a new socket has taken one of the reserved descriptors.
// The caller must then close it. The kernel gives out the lowest number that is
// free, so the reserve is the highest, and nothing needs counting.
func CheckReserve(raw syscall.RawConn) (err error) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		if uint64(fd)+reservedDescriptors >= limit.Cur {
			err = syscall.EMFILE
		}
	})
	return errors.Join(controlErr, err)
}

func spareReserve(_, _ string, raw syscall.RawConn) error { return CheckReserve(raw) }

// DialUDP returns a socket that is connected to addr.
func DialUDP(addr netip.AddrPort) (*net.UDPConn, error) {
	return (&net.Dialer{Control: spareReserve}).DialUDP(context.Background(), "udp", netip.AddrPort{}, addr)
}
