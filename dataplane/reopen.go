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
	if !e.isTaken(t) || !h.keepsSYN() {
		return true
	}
	kept := bytes.Clone(syn.Data[:min(len(syn.Data), mtu)])
	go contain.Run(func() { e.deliverOnceFree(t, kept) }, nil)
	return false
}

func (e *Engine) deliverOnceFree(t tuple, syn []byte) {
	ctx, cancel := context.WithTimeout(e.ctx, reopenWait)
	defer cancel()
	backoff := retry.Backoff{Min: 100 * time.Microsecond, Max: 20 * time.Millisecond}
	for e.isTaken(t) {
		if !backoff.Wait(ctx) {
			return
		}
	}
	e.device.writeRun(syn, nil, 0)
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

// keepsSYN reports whether the connection is about to end, for the first SYN that finds it so.
func (h *sendHalf) keepsSYN() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	isEnding := h.sawReset || h.state != handshaking && h.state != established
	if !isEnding || h.keptSYN {
		return false
	}
	h.keptSYN = true
	return true
}
