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
func (o *outbound) receive(now time.Duration, t header.TCP) way {
	o.mu.Lock()
	defer o.mu.Unlock()
	if t.Flags()&(header.TCPFlagSyn|header.TCPFlagRst|header.TCPFlagAck) != header.TCPFlagAck {
		if o.state == lingering && isSYN(t) {
			o.forgetLocked()
		}
		if o.state == handshaking && o.onDenied != nil {
			o.takeSYNACKLocked(now, t)
		}
		return asItIs
	}
	options := parseOptions(t)
	if o.state == handshaking && o.synAckAt > 0 && t.AckNumber() == o.first {
		o.establishLocked(now, o.handshakeTime(now, options), o.windowOf(t))
	}
	switch o.state {
	case established:
		return o.receiveEstablishedLocked(now, t, options)
	case lingering:
		return o.receiveLingeringLocked(now, t)
	case resetting:
		return consumed
	default:
		return asItIs
	}
}

// takeSYNACKLocked establishes a connection that the node has opened, if t answers its SYN.
func (o *outbound) takeSYNACKLocked(now time.Duration, t header.TCP) {
	const synAck = header.TCPFlagSyn | header.TCPFlagAck
	if t.Flags()&(synAck|header.TCPFlagRst) != synAck || o.synAckAt == 0 || t.AckNumber() != o.first {
		return
	}
	o.syn = header.ParseSynOptions(t.Options(), true)
	if o.syn.WS < 0 {
		o.acks.scale = 0
	}
	next := t.SequenceNumber() + 1
	o.furthest, o.acks.latest.number, o.acks.sent, o.stamps.recent = next, next, next, o.syn.TSVal
	o.establishLocked(now, o.handshakeTime(now, parseOptions(t)), int(t.WindowSize()))
}

// handshakeTime leaves out the wait for a SYN-ACK that was lost, if a timestamp shows it.
func (o *outbound) handshakeTime(now time.Duration, options options) time.Duration {
	took := now - o.synAckAt
	if echo := o.stamps.echoed(now, options); echo > 0 {
		took = min(took, now-echo+2*stampTick)
	}
	return took
}

func (o *outbound) windowOf(t header.TCP) int { return int(t.WindowSize()) << max(o.syn.WS, 0) }

// offsetOf places a sequence number near what has been acknowledged.
func (o *outbound) offsetOf(seq uint32) int64 {
	acked := o.sender.Acked()
	return acked + int64(int32(seq-o.first-uint32(acked)))
}

func (o *outbound) receiveEstablishedLocked(now time.Duration, t header.TCP, options options) way {
	ahead := int32(t.SequenceNumber() - o.acks.latest.number)
	ack := sender.Ack{
		Through: o.offsetOf(t.AckNumber()), Window: o.windowOf(t), Echo: o.stamps.echoed(now, options),
		Bare: len(t.Payload()) == 0 && !t.Flags().Contains(header.TCPFlagFin),
	}
	if ack.Through > o.sender.Sent() || ahead < -maxReceiveBuffer || ahead > maxReceiveBuffer {
		o.acks.sendAt(now) // it belongs to another connection, whose owner will answer with a reset
		o.rescheduleLocked(now)
		return consumed
	}
	for ack.NumBlocks < min(options.blocks(), sender.MaxBlocks) {
		start, end := options.block(ack.NumBlocks)
		ack.Blocks[ack.NumBlocks] = sender.Range{Start: o.offsetOf(start), End: o.offsetOf(end)}
		ack.NumBlocks++
	}
	if int32(t.SequenceNumber()-o.acks.sent) <= 0 {
		o.stamps.remember(options)
	}
	if !ack.Bare {
		o.stamps.measure(now, ack.Echo)
	}
	if !ack.Bare && int32(t.SequenceNumber()-o.furthest) > 0 {
		o.furthest = t.SequenceNumber()
	}
	o.sender.Ack(now, &ack)
	o.noteHeardLocked(now)
	o.data.release(o.sender.Acked())
	o.allowance.Set(o.data.memory())
	o.wakeWriterLocked(now)
	o.rescheduleLocked(now)
	// The stack still needs the end of the handshake, and answers the client's probes.
	if ack.Bare && ahead >= 0 && o.watcher != nil {
		return consumed
	}
	return translated
}

// receiveLingeringLocked acknowledges a FIN, or anything old. New data has no reader, and gets a reset.
func (o *outbound) receiveLingeringLocked(now time.Duration, t header.TCP) way {
	size, isFIN := len(t.Payload()), t.Flags().Contains(header.TCPFlagFin)
	beyond := int32(t.SequenceNumber() + uint32(size) - o.acks.latest.number)
	if beyond > 0 && size > 0 {
		o.forgetLocked()
		return asItIs
	}
	if isFIN && beyond == 0 {
		o.acks.latest.number++
	}
	if isFIN || size > 0 {
		o.acks.sendAt(now)
		o.rescheduleLocked(now)
	}
	return consumed
}

// deliver gives the stack a segment that receive has said to translate.
func (o *outbound) deliver(view *buffer.View, ipLen int) {
	header.TCP(view.AsSlice()[ipLen:]).SetAckNumber(o.first)
	dropped := o.dropped.Load()
	if dropped == nil {
		o.link.deliver(o.network(), packetOf(view))
		return
	}
	before := dropped.Value()
	o.link.deliver(o.network(), packetOf(view))
	if dropped.Value() != before {
		o.closeWindow()
	}
}

// closeWindow tells the client that there is no room after all. The stack drops such a
// segment without a word, and the client would in the end give up on a reader that has only paused.
func (o *outbound) closeWindow() {
	o.mu.Lock()
	defer o.mu.Unlock()
	now := clock()
	o.acks.latest.window, o.acks.asked = 0, false
	o.acks.sendAt(now)
	o.rescheduleLocked(now)
}

// fromStack takes one of the stack's segments, and reports whether that is the end of it. If
// not, it may have changed the segment.
func (o *outbound) fromStack(now time.Duration, t header.TCP) bool {
	defer contain.Connection(func() { o.end(resetting) })
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case t.Flags().Contains(header.TCPFlagSyn) && o.state == handshaking:
		o.noteSYNACKLocked(now, t)
		return false
	case o.state == handshaking || t.SequenceNumber() != o.first || !t.Flags().Contains(header.TCPFlagAck):
		return false // it is not from the open endpoint, whose sequence number never moves
	case o.state == established && !t.Flags().Contains(header.TCPFlagRst):
		o.acks.take(now, t)
		o.rescheduleLocked(now)
	}
	return true
}

func (o *outbound) noteSYNACKLocked(now time.Duration, t header.TCP) {
	ours := header.ParseSynOptions(t.Options(), true)
	if o.synAckAt == 0 {
		o.synAckAt, o.first = now, t.SequenceNumber()+1
		o.furthest = t.AckNumber()
		o.stamps.start(now, ours.TSVal, ours.TSEcr)
	}
	// The stack's timer repeats the first timestamp, while its answer to a repeated SYN has a new one.
	if stamps := parseOptions(t).timestamps; stamps != nil {
		binary.BigEndian.PutUint32(stamps, o.stamps.at(now))
	}
	o.acks.scale = max(ours.WS, 0)
	o.acks.latest = report{number: t.AckNumber(), window: t.WindowSize() >> o.acks.scale}
	o.acks.sent = t.AckNumber()
}
