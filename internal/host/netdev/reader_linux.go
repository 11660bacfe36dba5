package netdev

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/tailscale/wireguard-go/tun"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// virtioLen is the size of the header that says how a packet from the TUN is to be cut.
const virtioLen = 10

// A packet above burstSize goes alone. Mixed with others, it would be sent in pieces
// that the client's kernel gets as separate packets.
const burstSize = 32 << 10

var gsoTypes = map[byte]tun.GSOType{
	unix.VIRTIO_NET_HDR_GSO_TCPV4: tun.GSOTCPv4, unix.VIRTIO_NET_HDR_GSO_TCPV6: tun.GSOTCPv6, unix.VIRTIO_NET_HDR_GSO_UDP_L4: tun.GSOUDPL4,
}

// reader takes as many packets from the TUN as one batch holds. The TUN's own Read takes
// one, so each small packet would cross WireGuard's goroutines and socket alone.
type reader struct {
	raw syscall.RawConn
	try func(fd uintptr) bool // fill, bound once
	buf [virtioLen + 1<<16]byte
	// left is a packet that did not fit the last batch.
	left []byte

	bufs      [][]byte
	sizes     []int
	offset, n int
	wait      bool
	err       error
}

func newReader(raw syscall.RawConn) *reader {
	r := &reader{raw: raw}
	r.try = r.fill
	return r
}

// read may wait for the first packet.
func (r *reader) read(bufs [][]byte, sizes []int, offset int, wait bool) (int, error) {
	r.bufs, r.sizes, r.offset, r.n, r.wait, r.err = bufs, sizes, offset, 0, wait, nil
	if err := r.raw.Read(r.try); err != nil {
		return 0, err
	}
	return r.n, r.err
}

func (r *reader) fill(fd uintptr) (done bool) {
	for r.n < len(r.bufs) {
		if r.left == nil {
			size, err := unix.Read(int(fd), r.buf[:])
			if errors.Is(err, unix.EAGAIN) {
				return r.n > 0 || !r.wait
			} else if errors.Is(err, unix.EINTR) || err == nil && size <= virtioLen {
				continue
			}
			r.err = err
			if err != nil {
				return true
			}
			r.left = r.buf[:size]
		}
		packet, options := r.left[virtioLen:], cutting(r.left)
		burst := len(packet) > burstSize
		if r.n > 0 && (burst || options.GSOSize > 0 && r.n+len(packet)/int(options.GSOSize) >= len(r.bufs)) {
			return true
		}
		// What is malformed, or has more segments than any batch, is lost.
		n, _ := tun.GSOSplit(packet, options, r.bufs[r.n:], r.sizes[r.n:], r.offset)
		r.n, r.left = r.n+n, nil
		if burst {
			return true
		}
	}
	return true
}

func cutting(b []byte) tun.GSOOptions {
	field := func(at int) uint16 { return binary.NativeEndian.Uint16(b[at:]) }
	o := tun.GSOOptions{NeedsCsum: b[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0, GSOSize: field(4), CsumStart: field(6), CsumOffset: field(8)}
	if b[1] == unix.VIRTIO_NET_HDR_GSO_NONE {
		return o
	}
	// The header's own length field is wrong for forwarded packets.
	o.GSOType, o.HdrLen = gsoTypes[b[1]], o.CsumStart+header.UDPMinimumSize
	if at := virtioLen + int(o.CsumStart); o.GSOType != tun.GSOUDPL4 && len(b) >= at+header.TCPMinimumSize {
		o.HdrLen = o.CsumStart + uint16(header.TCP(b[at:]).DataOffset())
	}
	return o
}
