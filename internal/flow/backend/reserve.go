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
// The socket must then be closed. The kernel gives out the lowest number that is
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

// ListenUDP returns an unconnected socket of addr's family, on a port that the kernel picks.
func ListenUDP(addr netip.Addr) (*net.UDPConn, error) {
	network := "udp6"
	if addr.Is4() {
		network = "udp4"
	}
	conn, err := (&net.ListenConfig{Control: spareReserve}).ListenPacket(context.Background(), network, ":0")
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errors.Join(err, syscall.EADDRNOTAVAIL) // what a dial says when no port is free
	}
	if err != nil {
		return nil, err
	}
	return conn.(*net.UDPConn), nil
}
