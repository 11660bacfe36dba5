package dataplane

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"sync/atomic"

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

// gapSlots has the acknowledgement number of each connection's last report of a gap.
// Connections that share a slot cause each other a needless copy.
type gapSlots [1024]atomic.Uint32

var gapSeed = maphash.MakeSeed()

func (s *gapSlots) isNew(key tuple, ack uint32) bool {
	return s[maphash.Comparable(gapSeed, key)%uint64(len(s))].Swap(ack) != ack
}

// noteAck shows the resender a segment, and may give the stack a copy ahead of it.
//
// gVisor ignores a gap that is reported by an acknowledgement which also advances, against
// RFC 6675. A client that takes its packets in batches often sends no other. The copy lacks
// the gap and does the advancing, so that the segment itself counts. Later reports of the
// same gap get none: it would restart the stack's count of them.
func (e *Engine) noteAck(p ipPacket) {
	t := header.TCP(p.transport())
	gap := reportsGap(t) && e.stack.FindTransportEndpoint(p.network(), header.TCPProtocolNumber, p.tuple().id(), nicID) != nil
	e.device.resender.received(p, gap)
	if gap && t.Flags() == header.TCPFlagAck && len(t.Payload()) == 0 && e.gaps.isNew(p.tuple(), t.AckNumber()) {
		plain := bytes.Clone(p.data)
		option := sackOption(plain[p.headerLen:])
		for i := range option {
			option[i] = header.TCPOptionNOP
		}
		e.link.deliver(p.network(), newPacket(plain, 0))
	}
}
