package backend

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// segmentSize is Ethernet's. A sender that has seen a large window waits for its persist
	// timer whenever the window is under one segment, and loopback's would be 64 KiB.
	// The kernel still passes segments in batches of that size.
	segmentSize = 1460
	// mostUnsent bounds what a send buffer holds apart from the data in flight.
	mostUnsent = 256 << 10
)

var (
	sizeOption = [...]int{receiving: unix.SO_RCVBUF, sending: unix.SO_SNDBUF}
	lockBit    = [...]int{receiving: unix.SOCK_RCVBUF_LOCK, sending: unix.SOCK_SNDBUF_LOCK}
	queueIoctl = [...]uint{receiving: unix.SIOCINQ, sending: unix.SIOCOUTQ}
)

// canResumeTuning reports whether the kernel has SO_BUF_LOCK, which came in Linux 5.14.
var canResumeTuning = sync.OnceValue(func() bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
	return err == nil
})

func (s socket) set(level, option, value int) {
	_ = s.raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, value) })
}

func (s socket) get(level, option int) (value int) {
	_ = s.raw.Control(func(fd uintptr) { value, _ = unix.GetsockoptInt(int(fd), level, option) })
	return value
}

// prepare makes the first window of a socket that is yet to connect fit a receive buffer of size.
func (s socket) prepare(size int) {
	s.set(unix.IPPROTO_TCP, unix.TCP_MAXSEG, segmentSize)
	s.set(unix.SOL_SOCKET, unix.SO_OOBINLINE, 1) // or an urgent byte would drop out of the stream
	if canResumeTuning() {
		s.set(unix.SOL_SOCKET, unix.SO_RCVBUF, size/2)
		// A locked buffer would get a window scale that fits only its present size.
		s.set(unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0)
	}
}

// setBuffer also ends the kernel's tuning of that buffer.
func (s socket) setBuffer(d direction, size int) {
	s.set(unix.SOL_SOCKET, sizeOption[d], size/2) // the kernel doubles it
	if d == receiving {
		s.clampWindow(size)
	} else {
		s.set(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, min(size/2, mostUnsent))
	}
}

func (s socket) bufferSize(d direction) int { return s.get(unix.SOL_SOCKET, sizeOption[d]) }

func (s socket) clampWindow(size int) { s.set(unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, size) }

func (s socket) setTuning(d direction, on bool) {
	locks := s.get(unix.SOL_SOCKET, unix.SO_BUF_LOCK) | lockBit[d]
	if on {
		locks &^= lockBit[d]
	}
	s.set(unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks)
}

// queued counts the bytes that are unread, or unacknowledged with a FIN as one.
func (s socket) queued(d direction) (n int) {
	_ = s.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), queueIoctl[d]) })
	return n
}

// discard drops what has been received.
func (s socket) discard() {
	_ = s.raw.Control(func(fd uintptr) {
		// With MSG_TRUNC, TCP copies nothing and needs no buffer.
		_, _, _ = unix.Syscall6(unix.SYS_RECVFROM, fd, 0, mostBuffer, unix.MSG_TRUNC|unix.MSG_DONTWAIT, 0, 0)
	})
}

func (s socket) state() tcpState {
	var info *unix.TCPInfo
	var infoErr error
	err := s.raw.Control(func(fd uintptr) {
		info, infoErr = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	})
	if err != nil || infoErr != nil {
		return tcpState{over: true}
	}
	// A paused reader answers each window probe, which zeroes Probes. If it has dropped data
	// for want of room, it answers each retransmission too, but Retransmits goes on counting.
	resentInVain := info.Retransmits > 0 && info.Last_data_sent < info.Last_ack_recv
	return tcpState{
		over:       info.State == unix.BPF_TCP_CLOSE,
		sawFIN:     slices.Contains([]uint8{unix.BPF_TCP_CLOSE_WAIT, unix.BPF_TCP_LAST_ACK, unix.BPF_TCP_CLOSING}, info.State),
		rtt:        time.Duration(cmp.Or(min(info.Min_rtt, info.Rtt), info.Rcv_rtt)) * time.Microsecond,
		segment:    int(info.Advmss),
		unanswered: resentInVain || info.Probes > 1,
		sinceAck:   time.Duration(info.Last_ack_recv) * time.Millisecond,
		sinceData:  time.Duration(info.Last_data_recv) * time.Millisecond,
	}
}

// send does not block. With last set, the kernel adds nothing more to the packet that p ends.
func send(fd uintptr, p []byte, last bool) (int, error) {
	if last {
		return unix.SendmsgN(int(fd), p, nil, nil, unix.MSG_EOR|unix.MSG_NOSIGNAL)
	}
	return unix.Write(int(fd), p)
}
