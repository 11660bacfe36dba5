package dataplane

import (
	"slices"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/flow/sender"
)

// emit is a connection's turn. It adds what is due to b, which has room for one packet at least.
func (h *sendHalf) emit(now time.Duration, b *batch) {
	defer contain.Connection(h.breakOff)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.due = sender.Never
	switch h.state {
	case established:
		h.emitRepeats(now, b)
		h.emitBurst(now, b)
		h.emitAck(now, b)
		h.checkLivenessLocked(now, b)
	case lingering:
		h.emitRepeats(now, b)
		h.emitAck(now, b)
		if now >= h.liveness.heard+timeWait || h.link.sendHalves.lingering.Load() > h.link.sendHalves.mostLingering {
			h.forgetLocked()
		}
	case resetting:
		h.emitEmpty(now, b, h.lastSeq, header.TCPFlagRst, &report{number: h.acks.latest.number})
		h.forgetLocked()
	case handshaking, ended:
	}
	// The next turn comes after those of the others that are due.
	h.rescheduleLocked(now + 1)
}

// breakOff follows a panic in emit. A connection that was ending already gets no further turn.
func (h *sendHalf) breakOff() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.state == lingering || h.state == resetting {
		h.forgetLocked()
	}
	h.endLocked(clock(), resetting)
}

func (h *sendHalf) nextSeq() uint32 {
	if h.sender == nil {
		return h.lastSeq
	}
	return h.first + uint32(h.sender.Acceptable())
}

func (h *sendHalf) emitRepeats(now time.Duration, b *batch) {
	count := min(len(h.acks.repeats), b.room())
	for i := range count {
		h.emitEmpty(now, b, h.nextSeq(), 0, &h.acks.repeats[i])
	}
	h.acks.repeats = slices.Delete(h.acks.repeats, 0, count)
	if len(h.acks.repeats) == 0 && h.acks.latest.sackLen == 0 {
		h.acks.repeats = nil
	}
}

func (h *sendHalf) emitAck(now time.Duration, b *batch) {
	if h.acks.at <= now && b.room() > 0 {
		h.emitEmpty(now, b, h.nextSeq(), 0, &h.acks.latest)
		h.acks.at = sender.Never
	}
}

// emitProbe sends a number that the client has seen, which it must answer with its window.
func (h *sendHalf) emitProbe(now time.Duration, b *batch) {
	h.emitEmpty(now, b, h.first+uint32(h.sender.Acked())-1, 0, &h.acks.latest)
}

func (h *sendHalf) emitEmpty(now time.Duration, b *batch, seq uint32, flags header.TCPFlags, r *report) {
	out := b.next()
	out = out[:h.writeHeaders(now, out, r, r.sack[:r.sackLen])]
	h.seal(out, seq, flags)
	b.keep(len(out))
	h.acks.sent, h.acks.answered = r.number, false
}

// emitBurst copies each byte once, from the send buffer to WireGuard's.
func (h *sendHalf) emitBurst(now time.Duration, b *batch) {
	if b.room() == 0 {
		return
	}
	burst, ok := h.sender.Next(now, b.room())
	if !ok {
		return
	}
	if burst.Len() == 0 {
		h.emitProbe(now, b)
		return
	}
	headers := b.next()
	headers = headers[:h.writeHeaders(now, headers, &h.acks.latest, nil)]
	for start := burst.Start; start < burst.End; {
		end := min(start+int64(h.sender.MSS()), burst.End)
		var flags header.TCPFlags
		if end == burst.End {
			flags |= header.TCPFlagPsh
		}
		if end > h.data.end {
			flags |= header.TCPFlagFin
		}
		out := b.next()[:len(headers)+int(min(end, h.data.end)-start)]
		copy(out, headers)
		h.data.copyTo(out[len(headers):], start)
		h.seal(out, h.first+uint32(start), flags)
		b.keep(len(out))
		start = end
	}
	h.acks.sent, h.acks.answered, h.acks.at = h.acks.latest.number, true, sender.Never
	h.wakeWriterLocked(now)
}

func (t tuple) ipHeaderLen() int { return packets.HeaderLen(t.dst.Addr().Is4()) }

// writeHeaders writes all that the segments of a burst have in common, and returns its length.
func (h *sendHalf) writeHeaders(now time.Duration, out []byte, r *report, sack []byte) int {
	ipLen := packets.WriteHeader(out, header.TCPProtocolNumber, h.dst.Addr(), h.src.Addr())
	t := header.TCP(out[ipLen:])
	size := header.TCPMinimumSize
	if h.syn.TS {
		size += copy(t[size:], []byte{header.TCPOptionNOP, header.TCPOptionNOP})
		size += header.EncodeTSOption(h.stamps.at(now), h.stamps.recent, t[size:])
	}
	if len(sack) > 0 {
		size += copy(t[size:], []byte{header.TCPOptionNOP, header.TCPOptionNOP, header.TCPOptionSACK, byte(2 + len(sack))})
		size += copy(t[size:], sack)
	}
	t.Encode(&header.TCPFields{
		SrcPort: h.dst.Port(), DstPort: h.src.Port(), AckNum: r.number, DataOffset: uint8(size), WindowSize: h.acks.window(r),
	})
	return ipLen + size
}

// seal completes a packet whose headers and payload are in place.
func (h *sendHalf) seal(packet []byte, seq uint32, flags header.TCPFlags) {
	packets.SetLength(packet)
	t := header.TCP(packet[h.ipHeaderLen():])
	t.SetSequenceNumber(seq)
	t.SetFlags(uint8(flags | header.TCPFlagAck))
	packets.SetTCPChecksum(packet, t)
}
