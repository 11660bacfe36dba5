package dataplane

import (
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

const (
	// The stack offers half of a receive buffer as its window, and keeps the rest for its overhead.
	leastReceiveBuffer, usualReceiveBuffer, maxReceiveBuffer = 8 << 10, 256 << 10, 16 << 20

	// A window holds windowTrips round trips, so that the client goes on sending while it
	// repairs a loss, and readerDelay for the pauses of our own scheduler.
	windowTrips, readerDelay = 4, 8 * time.Millisecond
	// windowReview is how often a buffer that has grown must show that it is still needed.
	windowReview = 2 * time.Second
)

// window sizes a connection's receive buffer from the rate at which it is read, within the budget.
type window struct {
	ep  tcpip.Endpoint
	out *sendHalf

	mu        sync.Mutex
	allowance limit.Allowance
	// count is what has been read from since on. It is looked at after period.
	count         int
	since, period time.Duration
	// needed is the most that was wanted since the last review, which is nil unless the buffer has grown.
	needed int
	review *time.Timer
	closed bool
}

func (w *window) start(ep tcpip.Endpoint, out *sendHalf, allowance limit.Allowance) {
	w.ep, w.out, w.allowance, w.since = ep, out, allowance, clock()
	w.resizeLocked(allowance.Size())
}

func (w *window) resizeLocked(size int) {
	w.allowance.Set(size)
	w.ep.SocketOptions().SetReceiveBufferSize(int64(size), false)
	w.out.limitWindow(size / 2)
}

// took follows each read.
func (w *window) took(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	w.count += n
	if now := clock(); now-w.since > w.period {
		w.tuneLocked(now)
	}
	// The stack tells of more room only when there was next to none.
	widest := w.allowance.Size() / 2
	if offered := w.out.offeredWindow(); offered < widest/2 {
		unread, _ := w.ep.GetSockOptInt(tcpip.ReceiveQueueSizeOption) // 0 once the connection is over
		if widest-unread >= max(2*offered, widest/4) {
			w.out.askForWindow()
		}
	}
}

func (w *window) tuneLocked(now time.Duration) {
	rtt, hasGap := w.out.uploadPath()
	rate := float64(w.count) / (now - w.since).Seconds()
	w.count, w.since, w.period = 0, now, rtt+readerDelay/2
	size := w.allowance.Size()
	want := min(int(2*rate*(windowTrips*rtt+readerDelay).Seconds()), 4*size, maxReceiveBuffer)
	w.needed = max(w.needed, want)
	// Under pressure it shrinks by steps, so that what the client was offered still fits.
	permitted := max(w.allowance.Permit(max(want, size), epoch.Add(now)), size-size/4)
	if permitted > size || permitted < size && !hasGap {
		w.resizeLocked(permitted)
	}
	if w.review == nil && permitted > w.allowance.Start() {
		w.review = time.AfterFunc(windowReview, contain.Func(w.giveBack, func() { w.out.end(resetting) }))
	}
}

// giveBack returns what a connection has grown and no longer uses. Data that waits beyond a
// gap must keep its room, or there would be none for the segment that fills the gap.
func (w *window) giveBack() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	unread, _ := w.ep.GetSockOptInt(tcpip.ReceiveQueueSizeOption) // 0 once the connection is over
	_, hasGap := w.out.uploadPath()
	enough := max(2*w.needed, 2*unread, w.allowance.Start())
	if enough < w.allowance.Size() && !hasGap {
		w.resizeLocked(enough)
	}
	w.needed = 0
	if w.allowance.Size() > w.allowance.Start() {
		w.review.Reset(windowReview)
	} else {
		w.review = nil
	}
}

func (w *window) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.allowance.Close()
	if w.review != nil {
		w.review.Stop()
	}
}

func (h *sendHalf) limitWindow(bytes int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.acks.widest = bytes
}

func (h *sendHalf) offeredWindow() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return int(h.acks.latest.window) << h.acks.scale
}

// uploadPath returns the round trip that the client's data sees, and whether some of it is missing.
func (h *sendHalf) uploadPath() (rtt time.Duration, hasGap bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	rtt = h.stamps.rtt
	if rtt == 0 && h.sender != nil {
		rtt = h.sender.RTT()
	}
	return rtt, int32(h.furthest-h.acks.latest.number) > 0
}

// askForWindow gives the stack a byte that it already has, which it answers with its window.
func (h *sendHalf) askForWindow() {
	h.mu.Lock()
	ask := h.state == established && !h.acks.asked
	seq := h.acks.latest.number - 1
	h.acks.asked = true
	h.mu.Unlock()
	if !ask {
		return
	}
	packet := make([]byte, h.ipHeaderLen()+header.TCPMinimumSize+1)
	ipLen := packets.WriteHeader(packet, header.TCPProtocolNumber, h.src.Addr(), h.dst.Addr())
	header.TCP(packet[ipLen:]).Encode(&header.TCPFields{
		SrcPort: h.src.Port(), DstPort: h.dst.Port(), AckNum: h.first, DataOffset: header.TCPMinimumSize,
	})
	h.seal(packet, seq, 0)
	h.link.deliver(h.network(), newPacket(packet, 0))
}
