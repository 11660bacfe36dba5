package backend

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// Sizes are as the kernel counts them, with its own overhead.
const (
	// With less than two segments on their way, each would wait for a delayed acknowledgement.
	leastReceiveBuffer, leastSendBuffer = 8 << 10, 6 << 10

	usualBuffer = 128 << 10
	mostBuffer  = 16 << 20

	// A buffer holds roundTrips of its flow's rate: half may be overhead, and a sender
	// in slow start doubles. wakeTime is added for the goroutine that serves it.
	roundTrips = 4
	wakeTime   = time.Millisecond
	// Up to usualBuffer it holds batchTime of that rate, since small reads and writes are dear.
	batchTime = 50 * time.Millisecond
	// shortestSample keeps a single burst from passing for a rate.
	shortestSample = 10 * time.Millisecond
	// reviewInterval is how often a buffer that has grown is looked at, to shrink it.
	reviewInterval = time.Second
	// crowdedShare divides the budget. With more in use, idle connections give up their windows.
	crowdedShare = 32
)

type direction int

const (
	receiving direction = iota
	sending
)

// buffer sizes one of a socket's two kernel buffers from the rate of its flow, within
// an Allowance. The kernel's own tuning grows a buffer to megabytes and never shrinks it.
type buffer struct {
	socket    socket
	direction direction
	memory    *limit.Budget

	// mu guards the rest. A socket's buffers share it, as they share a socket option.
	mu        *sync.Mutex
	allowance limit.Allowance
	closed    bool
	rtt       time.Duration
	// floor is what the window of a handshake that we did not prepare needs. The buffer is
	// never smaller, but is charged for that much only while its flow is busy.
	floor int
	// settable is the largest size that the kernel lets us set. It is net.core.rmem_max or
	// wmem_max, once met. Past it only the kernel's tuning can grow the buffer.
	settable int
	tuning   bool

	sampleBegan time.Time
	sampled     int
	// moved and mostWanted are since the last review.
	moved, mostWanted int
	reviewer          *time.Timer
	reviewDue         bool

	// A window that was offered cannot be taken back. So a receive buffer shrinks to
	// shrinkTo only after the offered bytes have been read.
	shrinkTo, offered int
	// lent is the size that an idle connection gave up, though its window was still open.
	lent int
}

// kernelMemory is the sum of every buffer's charge.
var kernelMemory atomic.Int64

// KernelMemory is how much of what the process's Conns are charged for is in the kernel.
func KernelMemory() int64 { return kernelMemory.Load() }

func newBuffer(d direction, memory *limit.Budget, least int, mu *sync.Mutex) buffer {
	allowance := memory.Open(least, usualBuffer)
	kernelMemory.Add(int64(allowance.Size()))
	return buffer{direction: d, memory: memory, mu: mu, allowance: allowance, settable: math.MaxInt}
}

func (b *buffer) charge(size int) {
	before := b.allowance.Size()
	b.allowance.Set(size)
	kernelMemory.Add(int64(b.allowance.Size() - before))
}

// attach takes control of the buffer of a connected socket.
func (b *buffer) attach(s socket, rtt time.Duration) {
	b.socket, b.rtt, b.sampleBegan = s, rtt, time.Now()
	// Without a way to hand a buffer back to the kernel, a distant peer would be held to rmem_max.
	if !canResumeTuning() && rtt > wakeTime {
		b.settable, b.tuning = 0, true
		return
	}
	b.socket.setBuffer(b.direction, max(b.allowance.Size(), b.floor))
}

// note records that n bytes have passed through. mu must be held.
func (b *buffer) note(n int) {
	if b.closed || n <= 0 {
		return
	}
	b.moved += n
	b.sampled += n
	b.offered -= n
	if b.shrinkTo > 0 && b.offered <= 0 {
		b.resize(b.shrinkTo)
	}
	if b.moved >= b.allowance.Start() {
		b.reviewLater()
	}
	if b.moved >= leastReceiveBuffer && b.allowance.Size() < b.floor {
		b.charge(b.floor)
		b.reviewLater()
	}
	now := time.Now()
	elapsed := now.Sub(b.sampleBegan)
	if elapsed < max(b.rtt, shortestSample) {
		return
	}
	want := wantedSize(float64(b.sampled)/elapsed.Seconds(), b.rtt)
	b.sampleBegan, b.sampled = now, 0
	b.mostWanted = max(b.mostWanted, want)
	b.grow(want, now)
}

func wantedSize(bytesPerSecond float64, rtt time.Duration) int {
	inFlight := bytesPerSecond * (roundTrips*rtt + wakeTime).Seconds()
	batch := min(bytesPerSecond*batchTime.Seconds(), usualBuffer)
	return int(min(max(inFlight, batch), mostBuffer))
}

func (b *buffer) grow(want int, now time.Time) {
	size := b.allowance.Size()
	if b.shrinkTo > 0 {
		size = b.shrinkTo
	}
	permitted := b.allowance.Permit(want, now)
	if permitted > size+size/4 || b.tuning {
		b.resize(max(permitted, b.allowance.Size()))
	}
}

// resize gives the buffer a size, or lets the kernel grow it until it has that size.
func (b *buffer) resize(size int) {
	b.shrinkTo, b.lent = 0, 0
	if size <= b.settable {
		b.tuning = false
		b.socket.setBuffer(b.direction, max(size, b.floor))
		if actual := b.socket.bufferSize(b.direction); actual > 0 && actual < size-1 {
			b.settable = actual
		}
	}
	if size > b.settable {
		actual := b.socket.bufferSize(b.direction)
		b.tuning = actual < size || !canResumeTuning()
		b.socket.setTuning(b.direction, b.tuning)
		size = max(size, actual)
	}
	b.charge(size)
	b.reviewLater()
}

// reclaim takes back what an idle connection gave up, before the peer sends into the
// window that it still has. mu must be held.
func (b *buffer) reclaim() {
	if b.lent > 0 && !b.closed {
		b.resize(max(b.allowance.Permit(b.lent, time.Now()), b.allowance.Size()))
	}
}

func (b *buffer) reviewLater() {
	switch {
	case b.reviewDue:
	case b.reviewer == nil:
		b.reviewer = time.AfterFunc(reviewInterval, contain.Func(b.review, nil))
	default:
		b.reviewer.Reset(reviewInterval)
	}
	b.reviewDue = true
}

// review shrinks a buffer that its flow no longer needs, or that the budget cannot afford.
func (b *buffer) review() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return
	}
	b.rtt = b.socket.state().rtt
	start := b.allowance.Start()
	target := b.allowance.Permit(max(b.mostWanted, start), time.Now())
	if b.direction == sending {
		b.shrinkSending(target)
	} else {
		b.shrinkReceiving(target)
	}
	b.moved, b.mostWanted, b.reviewDue = 0, 0, false
	if b.allowance.Size() > start {
		b.reviewLater()
	}
}

func (b *buffer) shouldShrink(target int) bool {
	size := b.allowance.Size()
	return target <= b.settable && target < size && (target <= size/2 || target == b.allowance.Start())
}

func (b *buffer) shrinkSending(target int) {
	if b.shouldShrink(target) {
		b.resize(target)
	}
	b.charge(max(b.allowance.Size(), b.socket.queued(sending)))
}

func (b *buffer) shrinkReceiving(target int) {
	if !b.shouldShrink(target) {
		return
	}
	size, start := b.allowance.Size(), b.allowance.Start()
	crowded := b.memory.Used() > b.memory.Size()/crowdedShare
	if crowded && b.moved < start && b.socket.queued(receiving) == 0 {
		// If the peer now fills its window before we wake, it has to send some of that again.
		b.resize(start)
		if b.moved == 0 {
			b.lent = size
		}
		return
	}
	if b.shrinkTo == 0 || target < b.shrinkTo {
		if b.tuning {
			b.tuning = false
			b.socket.setTuning(receiving, false)
		}
		b.socket.clampWindow(max(target, b.floor) / 2) // the rest is for the kernel's overhead
		b.shrinkTo, b.offered = target, size
	}
}

// close gives the Allowance back. mu must be held.
func (b *buffer) close() {
	b.closed = true
	kernelMemory.Add(-int64(b.allowance.Size()))
	b.allowance.Close()
	if b.reviewer != nil {
		b.reviewer.Stop()
	}
}
