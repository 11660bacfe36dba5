package dataplane

import (
	"bytes"
	"encoding/binary"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
)

// sackOption returns the selective acknowledgement among t's options, or nil.
func sackOption(t header.TCP) []byte {
	for rest := t.Options(); len(rest) > 1 && rest[0] != header.TCPOptionEOL; {
		size := int(rest[1])
		if rest[0] == header.TCPOptionNOP {
			size = 1
		} else if size < 2 || size > len(rest) {
			break
		} else if rest[0] == header.TCPOptionSACK {
			return rest[:size]
		}
		rest = rest[size:]
	}
	return nil
}

// reportsGap reports whether t acknowledges data beyond some that is missing.
func reportsGap(t header.TCP) bool {
	const blockSize = 8
	option := sackOption(t)
	for at := 2; at+blockSize <= len(option); at += blockSize {
		if seqnum.Value(t.AckNumber()).LessThan(seqnum.Value(binary.BigEndian.Uint32(option[at:]))) {
			return true
		}
	}
	return false
}

// noteAck shows the resender a segment, and may give the stack a copy ahead of it.
//
// gVisor ignores a gap that is reported by an acknowledgement which also advances, against
// RFC 6675. A client that takes its packets in batches often sends no other. The copy lacks
// the gap and does the advancing, so that the segment itself counts.
func (e *Engine) noteAck(p ipPacket) {
	t := header.TCP(p.transport())
	gap := reportsGap(t)
	if e.device.resender.received(p, gap) && gap && t.Flags() == header.TCPFlagAck && len(t.Payload()) == 0 {
		plain := bytes.Clone(p.data)
		option := sackOption(plain[p.headerLen:])
		for i := range option {
			option[i] = header.TCPOptionNOP
		}
		e.link.deliver(p.network(), newPacket(plain, 0))
	}
}
