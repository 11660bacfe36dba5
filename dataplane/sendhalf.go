package dataplane

import (
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/sender"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// A send buffer holds what the sender asks for, within these.
	leastSendBuffer, usualSendBuffer, maxSendBuffer = pageSize, 256 << 10, 32 << 20

	// timeWait only has to outlast a retransmitted FIN. The usual minute guards
	// against duplicated packets, which WireGuard discards.
	timeWait = 5 * time.Second
)

type connState uint8

const (
	handshaking connState = iota
	established
	// lingering follows a good end, and answers the client's last segments.
	lingering
	// resetting owes the client a reset.
	resetting
	ended
)

// sendHalf is all that a TCP connection sends. The stack does the handshake and receives,
// and believes that it never sends a byte: the client's acknowledgements stop here, and the
// stack's own leave from here, with this side's sequence numbers.
//
// Its lock is taken inside the endpoint's, so nothing here may call the endpoint.
type sendHalf struct {
	tuple
	link     *link
	turn     turn
	writable chan struct{}
	// onDenied is nil unless the node has opened the connection. The stack then sends a SYN in place of a SYN-ACK.
	onDenied func()
	// gone is closed when nothing more can be sent.
	gone chan struct{}
	// dropped counts the segments for which the stack has had no memory.
	dropped atomic.Pointer[tcpip.StatCounter]
	// nextSYN is that of a new connection, which waits for this one to end.
	nextSYN atomic.Pointer[[]byte]

	mu    sync.Mutex
	state connState
	// due is the turn that the schedule was given.
	due time.Duration
	// pathDue is when the path is next looked up.
	pathDue   time.Duration
	syn       header.TCPSynOptions // the client's
	first     uint32               // the sequence number of offset 0
	synAckAt  time.Duration        // when it was first sent, or 0
	sender    *sender.Sender       // nil unless established
	lastSeq   uint32               // the next sequence number, once there is no sender
	furthest  uint32               // the highest sequence number at which the client has begun a segment of data
	data      pages
	allowance limit.Allowance
	closed    bool // for writing
	// attached is set while the stack has an endpoint, whose segments must not reach the client.
	attached bool
	// sawReset is set once the client has sent one.
	sawReset bool
	// awaited is what the writer waits for.
	awaited  need
	acks     acks
	stamps   timestamps
	liveness liveness
	watcher  watcher
}

type need uint8

const (
	needNothing need = iota
	needRoom
	needFlush
)

// watcher hears of a connection's fate, under its lock.
type watcher interface {
	// silent is repeated for as long as the client answers nothing.
	silent(lastHeard time.Duration)
	heard()
	broken()
	// makeWay alone is called without the lock.
	makeWay()
}

func newSendHalf(t tuple, l *link, syn header.TCPSynOptions, limits *Limits, memory *limit.Budget) *sendHalf {
	return &sendHalf{
		tuple: t, link: l, writable: make(chan struct{}, 1), gone: make(chan struct{}), due: sender.Never,
		syn:       syn,
		allowance: memory.Open(leastSendBuffer, usualSendBuffer),
		acks:      acks{at: sender.Never},
		liveness:  liveness{limits: limits},
	}
}

// establishLocked starts the sender.
func (h *sendHalf) establishLocked(now, rtt time.Duration, window int) {
	mss := min(int(h.syn.MSS), mtu-h.ipHeaderLen()-header.TCPMinimumSize)
	if h.syn.TS {
		mss -= timestampsLen
	}
	h.state, h.liveness.heard = established, now
	h.sender = sender.New(now, sender.Config{
		MSS: mss, SACK: h.syn.SACKPermitted, Window: window, RTT: rtt, MaxBackoff: h.liveness.interval(), Seed: uint64(h.first),
	})
	h.rescheduleLocked(now)
}

// open follows the stack's end of the handshake.
func (h *sendHalf) open(w watcher, dropped *tcpip.StatCounter) {
	h.dropped.Store(dropped)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.watcher, h.attached = w, true
	if h.state == handshaking { // its last segment came in fragments; a probe will show the window
		now := clock()
		h.establishLocked(now, now-h.synAckAt, 0)
	}
}

// rescheduleLocked only ever brings the turn forward. One that comes early costs little.
func (h *sendHalf) rescheduleLocked(now time.Duration) {
	at := max(h.deadlineLocked(), now)
	if at < h.due {
		h.due = at
		h.link.sendHalves.schedule.place(h, at)
	}
}

func (h *sendHalf) deadlineLocked() time.Duration {
	switch h.state {
	case established:
		return min(h.acks.deadline(), h.sender.Deadline(), h.liveness.deadline())
	case lingering:
		return min(h.acks.deadline(), h.liveness.heard+timeWait)
	case resetting:
		return 0
	default:
		return sender.Never
	}
}

// roomLocked returns how much more the buffer should take, or 0 if that is too little to be worth a turn.
func (h *sendHalf) roomLocked(now time.Duration) int {
	has, wants := h.sender.Backlog()
	if has > wants/2 {
		return 0
	}
	held := int(h.data.end - h.sender.Acked())
	limit := h.allowance.Permit(min(held+wants-has, maxSendBuffer), epoch.Add(now))
	room := limit - held
	if room < min(wants, limit)/4 {
		return 0
	}
	return room
}

// room never returns less than a page, for a writer that has been told to go ahead.
func (h *sendHalf) room() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.state != established {
		return pageSize
	}
	return max(h.roomLocked(clock()), pageSize)
}

// ask reports whether what the writer needs is there. If not, writable will tell of a change.
func (h *sendHalf) ask(what need) (bool, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.state != established {
		return false, errClientGone
	}
	h.awaited = what
	return h.satisfyLocked(clock()), nil
}

func (h *sendHalf) satisfyLocked(now time.Duration) bool {
	ready := h.awaited == needRoom && h.roomLocked(now) > 0 || h.awaited == needFlush && h.sender.Flushed()
	if ready {
		h.awaited = needNothing
	}
	return ready
}

func (h *sendHalf) wakeWriterLocked(now time.Duration) {
	if h.satisfyLocked(now) {
		retry.Wake(h.writable)
	}
}

// await waits for as long as the client lives.
func (h *sendHalf) await(what need) error {
	for {
		ready, err := h.ask(what)
		if ready || err != nil {
			return err
		}
		select {
		case <-h.writable:
		case <-h.gone:
		}
	}
}

// add queues all of b. The writer keeps to room.
func (h *sendHalf) add(b []byte) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := clock()
	h.followPathLocked(now)
	if h.state != established || h.closed {
		return errClientGone
	}
	h.addLocked(now, b)
	return nil
}

// offer queues as much of b as there is room for. If that is none, writable will tell of a change.
func (h *sendHalf) offer(b []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := clock()
	h.followPathLocked(now)
	if h.state != established || h.closed {
		return 0, errClientGone
	}
	n := min(h.roomLocked(now), len(b))
	if n == 0 {
		h.awaited = needRoom
		return 0, nil
	}
	h.addLocked(now, b[:n])
	return n, nil
}

func (h *sendHalf) addLocked(now time.Duration, b []byte) {
	h.noteOwedLocked(now)
	h.data.add(b)
	h.allowance.Set(h.data.memory())
	h.sender.Write(now, len(b))
	h.rescheduleLocked(now)
}

func (h *sendHalf) closeWrite() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.state != established || h.closed {
		return
	}
	now := clock()
	h.noteOwedLocked(now)
	h.closed = true
	h.sender.Close(now)
	h.rescheduleLocked(now)
}

// finished reports whether the client has acknowledged everything, and the FIN.
func (h *sendHalf) finished() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.finishedLocked()
}

func (h *sendHalf) finishedLocked() bool {
	return h.state == established && h.closed && h.sender.Flushed()
}

// end stops the sending for good, unless it has been. then is lingering, resetting or ended.
func (h *sendHalf) end(then connState) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.endLocked(clock(), then)
}

func (h *sendHalf) endLocked(now time.Duration, then connState) {
	switch h.state {
	case handshaking:
		then = ended
	case established:
		h.lastSeq = h.nextSeq()
	default:
		return
	}
	if then != lingering && h.watcher != nil {
		h.watcher.broken()
	}
	h.data.release(h.data.end)
	h.allowance.Close()
	h.state, h.sender, h.watcher, h.liveness.heard = then, nil, nil, now
	h.dropped.Store(nil)
	close(h.gone)
	retry.Wake(h.writable)
	if then == lingering {
		h.link.sendHalves.lingering.Add(1)
	}
	h.leaveTableLocked()
	// A turn now sends what is owed, and takes the connection out of the schedule.
	h.due = now
	h.link.sendHalves.schedule.place(h, now)
}

// forgetLocked follows lingering or resetting. The stack answers any later segment with a reset.
func (h *sendHalf) forgetLocked() {
	if h.state == lingering {
		h.link.sendHalves.lingering.Add(-1)
	}
	h.state = ended
	h.leaveTableLocked()
}

// detach follows the end of the stack's endpoint.
func (h *sendHalf) detach() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.attached = false
	h.leaveTableLocked()
}

func (h *sendHalf) leaveTableLocked() {
	if h.state == ended && !h.attached {
		h.link.sendHalves.remove(h)
	}
}

// narrow follows an ICMP message about a segment of ours that was too large for the path.
func (h *sendHalf) narrow(seq uint32, pathMTU int) {
	const leastMTU = 576
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.state != established || pathMTU < leastMTU {
		return
	}
	if offset := h.offsetOf(seq); h.sender.Acked() <= offset && offset < h.sender.Sent() {
		h.sender.LowerMSS(pathMTU - h.ipHeaderLen() - header.TCPMinimumSize - timestampsLen)
	}
}
