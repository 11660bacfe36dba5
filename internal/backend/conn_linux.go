package backend

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// sendState reports an empty queue for a connection that is over.
func sendState(conn *net.TCPConn) (s sending) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return s
	}
	_ = raw.Control(func(fd uintptr) {
		queued, err := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
		if err != nil || queued == 0 {
			return
		}
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil || info.State == unix.BPF_TCP_CLOSE {
			return
		}
		s.queued = queued
		// A paused reader answers each window probe, which zeroes Probes.
		if info.Retransmits > 0 || info.Probes > 1 {
			s.silentFor = time.Duration(info.Last_ack_recv) * time.Millisecond
		}
	})
	return s
}
