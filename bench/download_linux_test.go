package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// pattern is what the source repeats. Its length is prime, so that a missing segment shows.
var pattern = lab.Random(262_139)

// nameSize is the size of the kernel's names for congestion controls.
const nameSize = 16

// source waits for a byte, names its socket's congestion control, and then sends without end.
func source(conn net.Conn) {
	name := make([]byte, nameSize)
	_, err := conn.Read(make([]byte, 1))
	if err != nil {
		return
	}
	copy(name, congestionControl(conn.(*net.TCPConn)))
	_, err = conn.Write(name)
	for err == nil {
		_, err = conn.Write(pattern)
	}
}

// congestionControl returns "" on an error, which the client then reports.
func congestionControl(conn *net.TCPConn) (name string) {
	raw, err := conn.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { name, _ = unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION) })
	}
	return name
}

// slot is the resolution of a download's progress.
const slot = 10 * ms

// progress holds the bytes that a download read in each slot, from its request on.
type progress []int

// rate is in Mb/s.
func (p progress) rate() float64 {
	total := 0
	for _, n := range p {
		total += n
	}
	return 8 * float64(total) / (time.Duration(len(p)) * slot).Seconds() / 1e6
}

func (p progress) longestPause() time.Duration {
	var pause, longest time.Duration
	for _, n := range p {
		pause += slot
		if n > 0 {
			pause = 0
		}
		longest = max(longest, pause)
	}
	return longest
}

func (p *proxy) dialSource(b *testing.B) *net.TCPConn {
	b.Helper()
	return p.client.Dial(b, "tcp", netip.AddrPortFrom(p.addr, sourcePort)).(*net.TCPConn)
}

// download reads from a connection to the source for length, checks every byte, and closes it.
func (p *proxy) download(conn *net.TCPConn, length time.Duration) (progress, error) {
	defer conn.Close()
	began := time.Now()
	_, err := conn.Write([]byte{0})
	// A reset stops the sender at once, so that it does not run into the next row.
	err = errors.Join(err, conn.SetLinger(0), conn.SetDeadline(began.Add(length)))
	if err != nil {
		return nil, err
	}
	buf := make([]byte, len(pattern))
	_, err = io.ReadFull(conn, buf[:nameSize])
	if name := string(bytes.Trim(buf[:nameSize], "\x00")); err == nil && name != p.congestion() {
		return nil, fmt.Errorf("the backend sends with %q, want %q", name, p.congestion())
	}
	read := make(progress, length/slot)
	for total := 0; err == nil; {
		var n int
		want := pattern[total%len(pattern):]
		n, err = conn.Read(buf[:len(want)])
		if !bytes.Equal(buf[:n], want[:n]) {
			return nil, fmt.Errorf("the stream is wrong after byte %d", total)
		}
		total += n
		read[min(int(time.Since(began)/slot), len(read)-1)] += n
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, err
	}
	return read, nil
}
