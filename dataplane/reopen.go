package dataplane

import (
	"bytes"
	"context"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// reopenWait is how long a SYN waits for an earlier connection to end. Its client then sends it again anyway.
const reopenWait = time.Second

// makeWayFor lets a SYN reopen the tuple of a connection that is over, and reports whether it may go on now.
//
// The stack takes in a reset on another goroutine. A SYN that came close behind would be
// queued for the old endpoint, and refused as that closed. So it is kept until the tuple is free.
func (e *Engine) makeWayFor(syn packets.IP) bool {
	t := tupleIn(&syn)
	h := e.link.sendHalves.find(t)
	if h == nil {
		return true
	}
	h.makeWay()
	if !e.isTaken(t) || !h.isEnding() {
		return true
	}
	kept := bytes.Clone(syn.Data[:min(len(syn.Data), mtu)])
	if earlier := h.nextSYN.Swap(&kept); earlier == nil {
		go contain.Run(func() { e.deliverOnceFree(h) }, nil)
	}
	return false
}

// deliverOnceFree lets the latest SYN that has waited for h go on, unless another has got there first.
func (e *Engine) deliverOnceFree(h *sendHalf) {
	ctx, cancel := context.WithTimeout(e.ctx, reopenWait)
	defer cancel()
	isOvertaken := func() bool {
		holder := e.link.sendHalves.find(h.tuple)
		return holder != nil && holder != h
	}
	backoff := retry.Backoff{Min: 100 * time.Microsecond, Max: 20 * time.Millisecond}
	for e.isTaken(h.tuple) && !isOvertaken() {
		if !backoff.Wait(ctx) {
			h.forgetReset()
			h.nextSYN.Store(nil)
			return
		}
	}
	if syn := h.nextSYN.Swap(nil); !isOvertaken() {
		e.device.writeRun(*syn, nil, 0)
	}
}

func (e *Engine) isTaken(t tuple) bool {
	e.mu.Lock()
	isPending := e.pending[t] != nil
	e.mu.Unlock()
	return isPending || e.stack.FindTransportEndpoint(t.network(), tcp.ProtocolNumber, t.id(), nicID) != nil
}

// makeWay ends a connection that is over but for its bookkeeping.
func (h *sendHalf) makeWay() {
	h.mu.Lock()
	w := h.watcher
	h.mu.Unlock()
	if w != nil {
		w.makeWay()
	}
}

func (h *sendHalf) isEnding() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.sawReset || h.state != handshaking && h.state != established
}

// forgetReset follows one that the stack has turned down.
func (h *sendHalf) forgetReset() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sawReset = false
}
