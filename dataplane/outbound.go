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

// outbound is all that a TCP connection sends. The stack does the handshake and receives,
// and believes that it never sends a byte: the client's acknowledgements stop here, and the
// stack's own leave from here, with this side's sequence numbers.
//
// Its lock is taken inside the endpoint's, so nothing here may call the endpoint.
type outbound struct {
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

	mu    sync.Mutex
	state connState
	// due is the turn that the schedule was given.
	due       time.Duration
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

func newOutbound(t tuple, l *link, syn header.TCPSynOptions, limits *Limits, memory *limit.Budget) *outbound {
	return &outbound{
		tuple: t, link: l, writable: make(chan struct{}, 1), gone: make(chan struct{}), due: sender.Never,
		syn:       syn,
		allowance: memory.Open(leastSendBuffer, usualSendBuffer),
		acks:      acks{at: sender.Never},
		liveness:  liveness{limits: limits},
	}
}

// establishLocked starts the sender.
func (o *outbound) establishLocked(now, rtt time.Duration, window int) {
	mss := min(int(o.syn.MSS), mtu-o.ipHeaderLen()-header.TCPMinimumSize)
	if o.syn.TS {
		mss -= timestampsLen
	}
	o.state, o.liveness.heard = established, now
	o.sender = sender.New(now, sender.Config{
		MSS: mss, SACK: o.syn.SACKPermitted, Window: window, RTT: rtt, MaxBackoff: o.liveness.interval(), Seed: uint64(o.first),
	})
	o.rescheduleLocked(now)
}

// open follows the stack's end of the handshake.
func (o *outbound) open(w watcher, dropped *tcpip.StatCounter) {
	o.dropped.Store(dropped)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.watcher, o.attached = w, true
	if o.state == handshaking { // its last segment came in fragments; a probe will show the window
		now := clock()
		o.establishLocked(now, now-o.synAckAt, 0)
	}
}

// rescheduleLocked only ever brings the turn forward. One that comes early costs little.
func (o *outbound) rescheduleLocked(now time.Duration) {
	at := max(o.deadlineLocked(), now)
	if at < o.due {
		o.due = at
		o.link.outbounds.schedule.place(o, at)
	}
}

func (o *outbound) deadlineLocked() time.Duration {
	switch o.state {
	case established:
		return min(o.acks.deadline(), o.sender.Deadline(), o.liveness.deadline())
	case lingering:
		return min(o.acks.deadline(), o.liveness.heard+timeWait)
	case resetting:
		return 0
	default:
		return sender.Never
	}
}

// roomLocked returns how much more the buffer should take, or 0 if that is too little to be worth a turn.
func (o *outbound) roomLocked(now time.Duration) int {
	has, wants := o.sender.Backlog()
	if has > wants/2 {
		return 0
	}
	held := int(o.data.end - o.sender.Acked())
	limit := o.allowance.Permit(min(held+wants-has, maxSendBuffer), epoch.Add(now))
	room := limit - held
	if room < min(wants, limit)/4 {
		return 0
	}
	return room
}

// room never returns less than a page, for a writer that has been told to go ahead.
func (o *outbound) room() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established {
		return pageSize
	}
	return max(o.roomLocked(clock()), pageSize)
}

// ask reports whether what the writer needs is there. If not, writable will tell of a change.
func (o *outbound) ask(what need) (bool, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established {
		return false, errClientGone
	}
	o.awaited = what
	return o.satisfyLocked(clock()), nil
}

func (o *outbound) satisfyLocked(now time.Duration) bool {
	ready := o.awaited == needRoom && o.roomLocked(now) > 0 || o.awaited == needFlush && o.sender.Flushed()
	if ready {
		o.awaited = needNothing
	}
	return ready
}

func (o *outbound) wakeWriterLocked(now time.Duration) {
	if o.satisfyLocked(now) {
		retry.Wake(o.writable)
	}
}

// await waits for as long as the client lives.
func (o *outbound) await(what need) error {
	for {
		ready, err := o.ask(what)
		if ready || err != nil {
			return err
		}
		select {
		case <-o.writable:
		case <-o.gone:
		}
	}
}

// add queues all of b. The writer keeps to room.
func (o *outbound) add(b []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established || o.closed {
		return errClientGone
	}
	o.addLocked(clock(), b)
	return nil
}

// offer queues as much of b as there is room for. If that is none, writable will tell of a change.
func (o *outbound) offer(b []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established || o.closed {
		return 0, errClientGone
	}
	now := clock()
	n := min(o.roomLocked(now), len(b))
	if n == 0 {
		o.awaited = needRoom
		return 0, nil
	}
	o.addLocked(now, b[:n])
	return n, nil
}

func (o *outbound) addLocked(now time.Duration, b []byte) {
	o.noteOwedLocked(now)
	o.data.add(b)
	o.allowance.Set(o.data.memory())
	o.sender.Write(now, len(b))
	o.rescheduleLocked(now)
}

func (o *outbound) closeWrite() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established || o.closed {
		return
	}
	now := clock()
	o.noteOwedLocked(now)
	o.closed = true
	o.sender.Close(now)
	o.rescheduleLocked(now)
}

// finished reports whether the client has acknowledged everything, and the FIN.
func (o *outbound) finished() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.finishedLocked()
}

func (o *outbound) finishedLocked() bool {
	return o.state == established && o.closed && o.sender.Flushed()
}

func (o *outbound) makeWay() {
	o.mu.Lock()
	w := o.watcher
	o.mu.Unlock()
	if w != nil {
		w.makeWay()
	}
}

// end stops the sending for good, unless it has been. then is lingering, resetting or ended.
func (o *outbound) end(then connState) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.endLocked(clock(), then)
}

func (o *outbound) endLocked(now time.Duration, then connState) {
	switch o.state {
	case handshaking:
		then = ended
	case established:
		o.lastSeq = o.nextSeq()
	default:
		return
	}
	if then != lingering && o.watcher != nil {
		o.watcher.broken()
	}
	o.data.release(o.data.end)
	o.allowance.Close()
	o.state, o.sender, o.watcher, o.liveness.heard = then, nil, nil, now
	o.dropped.Store(nil)
	close(o.gone)
	retry.Wake(o.writable)
	if then == lingering {
		o.link.outbounds.lingering.Add(1)
	}
	o.leaveTableLocked()
	// A turn now sends what is owed, and takes the connection out of the schedule.
	o.due = now
	o.link.outbounds.schedule.place(o, now)
}

// forgetLocked follows lingering or resetting. The stack answers any later segment with a reset.
func (o *outbound) forgetLocked() {
	if o.state == lingering {
		o.link.outbounds.lingering.Add(-1)
	}
	o.state = ended
	o.leaveTableLocked()
}

// detach follows the end of the stack's endpoint.
func (o *outbound) detach() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.attached = false
	o.leaveTableLocked()
}

func (o *outbound) leaveTableLocked() {
	if o.state == ended && !o.attached {
		o.link.outbounds.remove(o)
	}
}

// narrow follows an ICMP message about a segment of ours that was too large for the path.
func (o *outbound) narrow(seq uint32, pathMTU int) {
	const leastMTU = 576
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.state != established || pathMTU < leastMTU {
		return
	}
	if offset := o.offsetOf(seq); o.sender.Acked() <= offset && offset < o.sender.Sent() {
		o.sender.LowerMSS(pathMTU - o.ipHeaderLen() - header.TCPMinimumSize - timestampsLen)
	}
}
