//go:build !linux

package dataplane

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// addressing is empty, because each socket is connected to one backend. Other systems
// report no ICMP error to a socket that is not, and failover depends on those.
type addressing struct{}

func openUDPSocket(addr netip.AddrPort) (*udpSocket, error) {
	conn, err := backend.DialUDP(addr)
	if err != nil {
		return nil, err
	}
	return newUDPSocket(conn, addr)
}

func (s *udpSocket) reaches(addr netip.AddrPort) bool { return addr == s.first }

func (s *udpSocket) receiveFrom(fd uintptr, buf []byte) (int, netip.AddrPort, error) {
	n, err := syscall.Read(int(fd), buf)
	return n, s.first, err
}

func (*udpSocket) sendTo(fd uintptr, datagram []byte, _ netip.AddrPort) error {
	_, err := syscall.Write(int(fd), datagram)
	return err
}

// takeErrors explains the failure of a read or a send.
func (s *udpSocket) takeErrors(failure error) []undelivered {
	if errors.Is(failure, syscall.ECONNREFUSED) || hasNoRoute(failure) {
		return []undelivered{{to: s.first, cause: failure}}
	}
	return nil
}

func (s *udpSocket) setReceiveBuffer(size int) {
	// BSD drops a datagram that is larger than the buffer, even an empty one.
	_ = s.conn.SetReadBuffer(max(size, 2*maxPacket)) // a closed socket shows in the read
}
