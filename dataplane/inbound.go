package dataplane

import (
	"encoding/binary"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/sender"
)

// way is what becomes of a segment from a client.
type way uint8

const (
	// consumed means that the stack has no use for it.
	consumed way = iota
	// translated means that the stack gets it, with an acknowledgement of nothing.
	translated
	asItIs
)

// receive takes from a segment what concerns the sending side.
func (h *sendHalf) receive(now time.Duration, t header.TCP) way {
	h.mu.Lock()
	defer h.mu.Unlock()
	if t.Flags()&(header.TCPFlagSyn|header.TCPFlagRst|header.TCPFlagAck) != header.TCPFlagAck {
		h.sawReset = h.sawReset || t.Flags().Contains(header.TCPFlagRst)
		if h.state == lingering && isSYN(t) {
			h.forgetLocked()
		}
		if h.state == handshaking && h.onDenied != nil {
			h.takeSYNACKLocked(now, t)
		}
		return asItIs
	}
	options := parseOptions(t)
	if h.state == handshaking && h.synAckAt > 0 && t.AckNumber() == h.first {
		h.establishLocked(now, h.handshakeTime(now, options), h.windowOf(t))
	}
	switch h.state {
	case established:
		return h.receiveEstablishedLocked(now, t, options)
	case lingering:
		return h.receiveLingeringLocked(now, t)
	case resetting:
		return consumed
	default:
		return asItIs
	}
}

// takeSYNACKLocked establishes a connection that the node has opened, if t answers its SYN.
func (h *sendHalf) takeSYNACKLocked(now time.Duration, t header.TCP) {
	const synAck = header.TCPFlagSyn | header.TCPFlagAck
	if t.Flags()&(synAck|header.TCPFlagRst) != synAck || h.synAckAt == 0 || t.AckNumber() != h.first {
		return
	}
	h.syn = header.ParseSynOptions(t.Options(), true)
	if h.syn.WS < 0 {
		h.acks.scale = 0
	}
	next := t.SequenceNumber() + 1
	h.furthest, h.acks.latest.number, h.acks.sent, h.stamps.recent = next, next, next, h.syn.TSVal
	h.establishLocked(now, h.handshakeTime(now, parseOptions(t)), int(t.WindowSize()))
}

// handshakeTime leaves out the wait for a SYN-ACK that was lost, if a timestamp shows it.
func (h *sendHalf) handshakeTime(now time.Duration, options options) time.Duration {
	took := now - h.synAckAt
	if echo := h.stamps.echoed(now, options); echo > 0 {
		took = min(took, now-echo+2*stampTick)
	}
	return took
}

func (h *sendHalf) windowOf(t header.TCP) int { return int(t.WindowSize()) << max(h.syn.WS, 0) }

// offsetOf places a sequence number near what has been acknowledged.
func (h *sendHalf) offsetOf(seq uint32) int64 {
	acked := h.sender.Acked()
	return acked + int64(int32(seq-h.first-uint32(acked)))
}

func (h *sendHalf) receiveEstablishedLocked(now time.Duration, t header.TCP, options options) way {
	ahead := int32(t.SequenceNumber() - h.acks.latest.number)
	ack := sender.Ack{
		Through: h.offsetOf(t.AckNumber()), Window: h.windowOf(t), Echo: h.stamps.echoed(now, options),
		Bare: len(t.Payload()) == 0 && !t.Flags().Contains(header.TCPFlagFin),
	}
	if ack.Through > h.sender.Sent() || ahead < -maxReceiveBuffer || ahead > maxReceiveBuffer {
		h.acks.sendAt(now) // it belongs to another connection, whose owner will answer with a reset
		h.rescheduleLocked(now)
		return consumed
	}
	for ack.NumBlocks < min(options.blocks(), sender.MaxBlocks) {
		start, end := options.block(ack.NumBlocks)
		ack.Blocks[ack.NumBlocks] = sender.Range{Start: h.offsetOf(start), End: h.offsetOf(end)}
		ack.NumBlocks++
	}
	if int32(t.SequenceNumber()-h.acks.sent) <= 0 {
		h.stamps.remember(options)
	}
	if !ack.Bare {
		h.stamps.measure(now, ack.Echo)
	}
	if !ack.Bare && int32(t.SequenceNumber()-h.furthest) > 0 {
		h.furthest = t.SequenceNumber()
	}
	h.sender.Ack(now, &ack)
	h.noteHeardLocked(now)
	h.data.release(h.sender.Acked())
	h.allowance.Set(h.data.memory())
	h.wakeWriterLocked(now)
	h.rescheduleLocked(now)
	// The stack still needs the end of the handshake, and answers the client's probes.
	if ack.Bare && ahead >= 0 && h.watcher != nil {
		return consumed
	}
	return translated
}

// receiveLingeringLocked acknowledges a FIN, or anything old. New data has no reader, and gets a reset.
func (h *sendHalf) receiveLingeringLocked(now time.Duration, t header.TCP) way {
	size, isFIN := len(t.Payload()), t.Flags().Contains(header.TCPFlagFin)
	beyond := int32(t.SequenceNumber() + uint32(size) - h.acks.latest.number)
	if beyond > 0 && size > 0 {
		h.forgetLocked()
		return asItIs
	}
	if isFIN && beyond == 0 {
		h.acks.latest.number++
	}
	if isFIN || size > 0 {
		h.acks.sendAt(now)
		h.rescheduleLocked(now)
	}
	return consumed
}

// deliver gives the stack a segment that receive has said to translate.
func (h *sendHalf) deliver(view *buffer.View, ipLen int) {
	header.TCP(view.AsSlice()[ipLen:]).SetAckNumber(h.first)
	dropped := h.dropped.Load()
	if dropped == nil {
		h.link.deliver(h.network(), packetOf(view))
		return
	}
	before := dropped.Value()
	h.link.deliver(h.network(), packetOf(view))
	if dropped.Value() != before {
		h.closeWindow()
	}
}

// closeWindow tells the client that there is no room after all. The stack drops such a
// segment without a word, and the client would in the end give up on a reader that has only paused.
func (h *sendHalf) closeWindow() {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := clock()
	h.acks.latest.window, h.acks.asked = 0, false
	h.acks.sendAt(now)
	h.rescheduleLocked(now)
}

// fromStack takes one of the stack's segments, and reports whether that is the end of it. If
// not, it may have changed the segment.
func (h *sendHalf) fromStack(now time.Duration, t header.TCP) bool {
	defer contain.Connection(func() { h.end(resetting) })
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case t.Flags().Contains(header.TCPFlagSyn) && h.state == handshaking:
		h.noteSYNACKLocked(now, t)
		return false
	case h.state == handshaking || t.SequenceNumber() != h.first || !t.Flags().Contains(header.TCPFlagAck):
		return false // it is not from the open endpoint, whose sequence number never moves
	case h.state == established && !t.Flags().Contains(header.TCPFlagRst):
		h.acks.take(now, t)
		h.rescheduleLocked(now)
	}
	return true
}

func (h *sendHalf) noteSYNACKLocked(now time.Duration, t header.TCP) {
	ours := header.ParseSynOptions(t.Options(), true)
	if h.synAckAt == 0 {
		h.synAckAt, h.first = now, t.SequenceNumber()+1
		h.furthest = t.AckNumber()
		h.stamps.start(now, ours.TSVal, ours.TSEcr)
	}
	// The stack's timer repeats the first timestamp, while its answer to a repeated SYN has a new one.
	if stamps := parseOptions(t).timestamps; stamps != nil {
		binary.BigEndian.PutUint32(stamps, h.stamps.at(now))
	}
	h.acks.scale = max(ours.WS, 0)
	h.acks.latest = report{number: t.AckNumber(), window: t.WindowSize() >> h.acks.scale}
	h.acks.sent = t.AckNumber()
}
