package dataplane

import (
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// payloadCursor walks the chain of buffers behind a packet without allocating.
type payloadCursor struct {
	view *buffer.View
	at   int // may lie beyond view
}

func payloadOf(pkt *stack.PacketBuffer) payloadCursor {
	views, start := pkt.AsViewList()
	return payloadCursor{views.Front(), start + pkt.Size() - pkt.Data().Size()}
}

// copyTo fills out, which must not be longer than what is left.
func (c *payloadCursor) copyTo(out []byte) {
	for len(out) > 0 {
		if c.at >= c.view.Size() {
			c.at -= c.view.Size()
			c.view = c.view.Next()
			continue
		}
		n := copy(out, c.view.AsSlice()[c.at:])
		c.at += n
		out = out[n:]
	}
}

// flatten copies one of the stack's packets to out, and returns its length.
func flatten(out []byte, pkt *stack.PacketBuffer) int {
	headerLen := copy(out, pkt.NetworkHeader().Slice())
	headerLen += copy(out[headerLen:], pkt.TransportHeader().Slice())
	size := headerLen + pkt.Data().Size()
	payload := payloadOf(pkt)
	payload.copyTo(out[headerLen:size])
	return size
}
