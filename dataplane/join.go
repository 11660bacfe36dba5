package dataplane

import (
	"bytes"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// join copies first into a view, followed by the payloads of as many leading
// packets of rest as continue it, and returns how many those were. The stack
// then does its work for each packet once instead of fifty times.
//
// Packets are never reordered. The TCP checksum of a joined packet is stale,
// but that of each part has been verified.
func join(first packets.IP, rest [][]byte, offset int) (*buffer.View, int) {
	if !carriesPlainData(first) {
		return buffer.NewViewWithData(first.Data), 0
	}
	t := first.TCP()
	headerLen := first.HeaderLen + int(t.DataOffset())
	size, flags, n := len(first.Data), t.Flags(), 0
	for _, buf := range rest {
		next := buf[offset:]
		seq := t.SequenceNumber() + uint32(size-headerLen)
		if size+len(next)-headerLen > maxPacket || !continues(first, headerLen, seq, next) {
			break
		}
		size += len(next) - headerLen
		flags |= header.TCP(next[first.HeaderLen:]).Flags()
		n++
	}
	if n == 0 {
		return buffer.NewViewWithData(first.Data), 0
	}
	view := buffer.NewViewSize(size)
	joined := view.AsSlice()
	at := copy(joined, first.Data)
	for _, buf := range rest[:n] {
		at += copy(joined[at:], buf[offset+headerLen:])
	}
	header.TCP(joined[first.HeaderLen:]).SetFlags(uint8(flags))
	packets.SetLength(joined)
	return view, n
}

// carriesPlainData reports whether p is a data segment that means nothing else.
func carriesPlainData(p packets.IP) bool {
	if !p.IsSegment() || p.Is4() && p.HeaderLen != header.IPv4MinimumSize {
		return false
	}
	t := p.TCP()
	return t.Flags()&^header.TCPFlagPsh == header.TCPFlagAck && len(t) > int(t.DataOffset())
}

// continues reports whether next is an intact segment that starts at seq, and
// whose headers say what first's do. Checksums come last: they cost the most.
func continues(first packets.IP, headerLen int, seq uint32, next []byte) bool {
	if len(next) <= headerLen {
		return false
	}
	a, ipLen := first.Data, first.HeaderLen
	same := func(from, to int) bool { return bytes.Equal(a[from:to], next[from:to]) }
	if first.Is4() {
		// All but the length, ID and checksum.
		if !same(0, 2) || !same(6, 10) || !same(12, ipLen) {
			return false
		}
	} else if !same(0, 4) || !same(6, ipLen) {
		return false
	}
	// Ports; acknowledgement and data offset; window; urgent pointer and options.
	if !same(ipLen, ipLen+4) || !same(ipLen+8, ipLen+13) || !same(ipLen+14, ipLen+16) || !same(ipLen+18, headerLen) ||
		header.TCP(next[ipLen:]).SequenceNumber() != seq {
		return false
	}
	p := packets.Parse(next)
	return len(p.Data) == len(next) && carriesPlainData(p) && p.Intact()
}
