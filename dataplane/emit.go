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
func (o *outbound) emit(now time.Duration, b *batch) {
	defer contain.Connection(o.breakOff)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.due = sender.Never
	switch o.state {
	case established:
		o.emitRepeats(now, b)
		o.emitBurst(now, b)
		o.emitAck(now, b)
		o.checkLivenessLocked(now, b)
	case lingering:
		o.emitRepeats(now, b)
		o.emitAck(now, b)
		if now >= o.liveness.heard+timeWait || o.link.outbounds.lingering.Load() > o.link.outbounds.mostLingering {
			o.forgetLocked()
		}
	case resetting:
		o.emitEmpty(now, b, o.lastSeq, header.TCPFlagRst, &report{number: o.acks.latest.number})
		o.forgetLocked()
	case handshaking, ended:
	}
	// The next turn comes after those of the others that are due.
	o.rescheduleLocked(now + 1)
}

// breakOff follows a panic in emit. A connection that was ending already gets no further turn.
func (o *outbound) breakOff() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state == lingering || o.state == resetting {
		o.forgetLocked()
	}
	o.endLocked(clock(), resetting)
}

func (o *outbound) nextSeq() uint32 {
	if o.sender == nil {
		return o.lastSeq
	}
	return o.first + uint32(o.sender.Acceptable())
}

func (o *outbound) emitRepeats(now time.Duration, b *batch) {
	count := min(len(o.acks.repeats), b.room())
	for i := range count {
		o.emitEmpty(now, b, o.nextSeq(), 0, &o.acks.repeats[i])
	}
	o.acks.repeats = slices.Delete(o.acks.repeats, 0, count)
	if len(o.acks.repeats) == 0 && o.acks.latest.sackLen == 0 {
		o.acks.repeats = nil
	}
}

func (o *outbound) emitAck(now time.Duration, b *batch) {
	if o.acks.at <= now && b.room() > 0 {
		o.emitEmpty(now, b, o.nextSeq(), 0, &o.acks.latest)
		o.acks.at = sender.Never
	}
}

// emitProbe sends a number that the client has seen, which it must answer with its window.
func (o *outbound) emitProbe(now time.Duration, b *batch) {
	o.emitEmpty(now, b, o.first+uint32(o.sender.Acked())-1, 0, &o.acks.latest)
}

func (o *outbound) emitEmpty(now time.Duration, b *batch, seq uint32, flags header.TCPFlags, r *report) {
	out := b.next()
	out = out[:o.writeHeaders(now, out, r, r.sack[:r.sackLen])]
	o.seal(out, seq, flags)
	b.keep(len(out))
	o.acks.sent, o.acks.answered = r.number, false
}

// emitBurst copies each byte once, from the send buffer to WireGuard's.
func (o *outbound) emitBurst(now time.Duration, b *batch) {
	if b.room() == 0 {
		return
	}
	burst, ok := o.sender.Next(now, b.room())
	if !ok {
		return
	}
	if burst.Len() == 0 {
		o.emitProbe(now, b)
		return
	}
	headers := b.next()
	headers = headers[:o.writeHeaders(now, headers, &o.acks.latest, nil)]
	for start := burst.Start; start < burst.End; {
		end := min(start+int64(o.sender.MSS()), burst.End)
		var flags header.TCPFlags
		if end == burst.End {
			flags |= header.TCPFlagPsh
		}
		if end > o.data.end {
			flags |= header.TCPFlagFin
		}
		out := b.next()[:len(headers)+int(min(end, o.data.end)-start)]
		copy(out, headers)
		o.data.copyTo(out[len(headers):], start)
		o.seal(out, o.first+uint32(start), flags)
		b.keep(len(out))
		start = end
	}
	o.acks.sent, o.acks.answered, o.acks.at = o.acks.latest.number, true, sender.Never
	o.wakeWriterLocked(now)
}

func (t tuple) ipHeaderLen() int { return packets.HeaderLen(t.dst.Addr().Is4()) }

// writeHeaders writes all that the segments of a burst have in common, and returns its length.
func (o *outbound) writeHeaders(now time.Duration, out []byte, r *report, sack []byte) int {
	ipLen := packets.WriteHeader(out, header.TCPProtocolNumber, o.dst.Addr(), o.src.Addr())
	t := header.TCP(out[ipLen:])
	size := header.TCPMinimumSize
	if o.syn.TS {
		size += copy(t[size:], []byte{header.TCPOptionNOP, header.TCPOptionNOP})
		size += header.EncodeTSOption(o.stamps.at(now), o.stamps.recent, t[size:])
	}
	if len(sack) > 0 {
		size += copy(t[size:], []byte{header.TCPOptionNOP, header.TCPOptionNOP, header.TCPOptionSACK, byte(2 + len(sack))})
		size += copy(t[size:], sack)
	}
	t.Encode(&header.TCPFields{
		SrcPort: o.dst.Port(), DstPort: o.src.Port(), AckNum: r.number, DataOffset: uint8(size), WindowSize: o.acks.window(r),
	})
	return ipLen + size
}

// seal completes a packet whose headers and payload are in place.
func (o *outbound) seal(packet []byte, seq uint32, flags header.TCPFlags) {
	packets.SetLength(packet)
	t := header.TCP(packet[o.ipHeaderLen():])
	t.SetSequenceNumber(seq)
	t.SetFlags(uint8(flags | header.TCPFlagAck))
	packets.SetTCPChecksum(packet, t)
}
