package dataplane

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
)

// maxErrorsAtOnce bounds one look at a socket's error queue. If more are left, the next read fails too.
const maxErrorsAtOnce = 64

// addressing is what an unconnected socket needs to name its backends.
type addressing struct {
	scope uint32 // the index of the zone of udpSocket.first
}

// sockaddr is a sockaddr_in or a sockaddr_in6. The syscall package would allocate one for each datagram.
type sockaddr [unix.SizeofSockaddrInet6]byte

const portAt, addr4At, addr6At, scopeAt = 2, 4, 8, 24

// openUDPSocket returns an unconnected socket that reaches addr, and all of its family and zone.
func openUDPSocket(addr netip.AddrPort) (*udpSocket, error) {
	scope, err := scopeOf(addr.Addr().Zone())
	if err != nil {
		return nil, err
	}
	conn, err := backend.ListenUDP(addr.Addr())
	if err != nil {
		return nil, err
	}
	s, err := newUDPSocket(conn, addr)
	if err != nil {
		return nil, err
	}
	s.scope = scope
	// Without this option, only a connected socket hears of ICMP errors.
	level, option := unix.SOL_IPV6, unix.IPV6_RECVERR
	if addr.Addr().Is4() {
		level, option = unix.SOL_IP, unix.IP_RECVERR
	}
	controlErr := s.raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) })
	if err != nil || controlErr != nil {
		return nil, errors.Join(os.NewSyscallError("setsockopt", err), controlErr, conn.Close())
	}
	return s, nil
}

func scopeOf(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	device, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, err
	}
	return uint32(device.Index), nil
}

func (s *udpSocket) reaches(addr netip.AddrPort) bool {
	return addr.Addr().Is4() == s.first.Addr().Is4() && addr.Addr().Zone() == s.first.Addr().Zone()
}

// addr6 gives an address the socket's zone, unless it is from another link.
func (s *udpSocket) addr6(addr [16]byte, scope uint32) netip.Addr {
	if scope != 0 && scope != s.scope {
		return netip.AddrFrom16(addr)
	}
	return netip.AddrFrom16(addr).WithZone(s.first.Addr().Zone())
}

// receiveFrom and sendTo make raw calls, which is safe since the socket never blocks.
func (s *udpSocket) receiveFrom(fd uintptr, buf []byte) (int, netip.AddrPort, error) {
	var from sockaddr
	size := uint32(len(from))
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&buf[0])), uintptr(len(buf)), 0,
		uintptr(unsafe.Pointer(&from)), uintptr(unsafe.Pointer(&size)))
	if errno != 0 {
		return 0, netip.AddrPort{}, errno
	}
	addr := netip.AddrFrom4([4]byte(from[addr4At:]))
	if s.first.Addr().Is6() {
		addr = s.addr6([16]byte(from[addr6At:]), binary.NativeEndian.Uint32(from[scopeAt:]))
	}
	return int(n), netip.AddrPortFrom(addr, binary.BigEndian.Uint16(from[portAt:])), nil
}

func (s *udpSocket) sendTo(fd uintptr, datagram []byte, addr netip.AddrPort) error {
	var to sockaddr
	binary.BigEndian.PutUint16(to[portAt:], addr.Port())
	if addr.Addr().Is4() {
		binary.NativeEndian.PutUint16(to[:], unix.AF_INET)
		*(*[4]byte)(to[addr4At:]) = addr.Addr().As4()
	} else {
		binary.NativeEndian.PutUint16(to[:], unix.AF_INET6)
		*(*[16]byte)(to[addr6At:]) = addr.Addr().As16()
		binary.NativeEndian.PutUint32(to[scopeAt:], s.scope)
	}
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, fd,
		uintptr(unsafe.Pointer(unsafe.SliceData(datagram))), uintptr(len(datagram)), 0,
		uintptr(unsafe.Pointer(&to)), uintptr(len(to)))
	if errno != 0 {
		return errno
	}
	return nil
}

// takeErrors explains the failure of a read or a send, from the socket's error queue.
func (s *udpSocket) takeErrors(error) (news []undelivered) {
	_ = s.raw.Control(func(fd uintptr) { // a closed socket has no news
		var control [128]byte
		for range maxErrorsAtOnce {
			_, n, _, to, err := unix.Recvmsg(int(fd), nil, control[:], unix.MSG_ERRQUEUE)
			if err != nil {
				return
			}
			u, ok := parseICMPError(control[:n])
			if !ok {
				continue
			}
			switch to := to.(type) {
			case *unix.SockaddrInet4:
				u.to = netip.AddrPortFrom(netip.AddrFrom4(to.Addr), uint16(to.Port))
			case *unix.SockaddrInet6:
				u.to = netip.AddrPortFrom(s.addr6(to.Addr, to.ZoneId), uint16(to.Port))
			}
			news = append(news, u)
		}
	})
	return news
}

// parseICMPError leaves out the news of a smaller path MTU, which the kernel has noted.
func parseICMPError(control []byte) (undelivered, bool) {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return undelivered{}, false
	}
	var report unix.SockExtendedErr
	_, err = binary.Decode(messages[0].Data, binary.NativeEndian, &report)
	cause := unix.Errno(report.Errno)
	if err != nil || report.Origin == unix.SO_EE_ORIGIN_LOCAL || cause == unix.EMSGSIZE {
		return undelivered{}, false
	}
	// IPv4 gives a firewall's refusal the same errno as a path that is down.
	prohibited := report.Origin == unix.SO_EE_ORIGIN_ICMP && report.Type == uint8(header.ICMPv4DstUnreachable) &&
		slices.Contains([]header.ICMPv4Code{
			header.ICMPv4NetProhibited, header.ICMPv4HostProhibited, header.ICMPv4AdminProhibited,
		}, header.ICMPv4Code(report.Code))
	return undelivered{cause: cause, transient: !prohibited && (cause == unix.EHOSTUNREACH || cause == unix.ENETUNREACH)}, true
}

func (s *udpSocket) setReceiveBuffer(size int) {
	// Linux doubles the number, to allow for its own bookkeeping.
	_ = s.conn.SetReadBuffer(size / 2) // a closed socket shows in the read
}
