package sender

import (
	"math"
	"math/rand/v2"
	"time"
)

// The constants of the draft. Windows are in segments.
const (
	initialWindow, leastWindow = 10, 4
	// beta is the most that loss takes off in one step.
	beta = 0.7
	// lossThreshold is the share of a flight that probing may lose.
	lossThreshold = 0.02
	// headroom is the share of a limit, found by loss, that is left to other flows.
	headroom     = 0.15
	pacingMargin = 0.01
	// extraAckedRounds is half the time for which a bunching of acknowledgements is remembered.
	extraAckedRounds = 5

	unbounded     = math.MaxInt64 / 4
	unboundedRate = rate(math.MaxFloat64)
)

// phase is a state of BBR. The four from down to up are those of ProbeBW.
type phase uint8

const (
	startup phase = iota
	drain
	down
	cruise
	refill
	up
	probeRTT
)

var gains = [...]struct{ pacing, window float64 }{
	startup: {2.77, 2}, drain: {0.5, 2},
	down: {0.9, 2}, cruise: {1, 2}, refill: {1, 2}, up: {1.25, 2.25},
	probeRTT: {1, 0.5},
}

func (p phase) cycling() bool      { return down <= p && p <= up }
func (p phase) accelerating() bool { return p == startup || p == refill || p == up }

// recent is the greatest value of the current period and the one before.
type recent[T rate | int64 | time.Duration] struct{ current, before T }

func (r *recent[T]) add(value T) { r.current = max(r.current, value) }
func (r *recent[T]) advance()    { r.before, r.current = r.current, 0 }
func (r *recent[T]) max() T      { return max(r.current, r.before) }

// bbr models the path, and sets window and pacingRate from the model.
type bbr struct {
	mss   int64
	phase phase
	dice  rand.PCG

	window     int64
	pacingRate rate
	// priorWindow is the window before a recovery or probeRTT cut it.
	priorWindow int64

	rounds     int64
	roundStart bool
	// roundEnd is the count of delivered bytes that a packet must be sent at to end the round.
	roundEnd int64
	// limitedRound is the last round in which the window held the sender back, plus 1.
	limitedRound int64

	maxRate recent[rate]
	minRTT  time.Duration
	bunch   bunch
	growth  growth
	cycle   cycle
	loss    lossModel
	noise   noise
	delay   delayProbe
}

// bunch measures how far acknowledgements run ahead of the rate.
type bunch struct {
	since time.Duration
	acked int64
	extra recent[int64]
}

func (b *bbr) start(now time.Duration, mss int64, rtt time.Duration, seed uint64) {
	b.mss, b.window, b.minRTT = mss, initialWindow*mss, rtt
	b.dice.Seed(seed, seed)
	b.delay.measured, b.bunch.since = now, now
	b.startUp()
}

// startUp forgets what was learnt about the rate, and searches for it anew.
func (b *bbr) startUp() {
	b.phase, b.growth, b.cycle = startup, growth{}, cycle{}
	b.loss = lossModel{longTerm: unbounded, shortTerm: unbounded, shortRate: unboundedRate}
	b.pacingRate = rate(gains[startup].pacing * float64(initialWindow*b.mss) / b.minRTT.Seconds())
}

func (b *bbr) bandwidth() rate { return min(b.maxRate.max(), b.loss.shortRate) }

// content is how much the path holds with no queue, times gain.
func (b *bbr) content(gain float64) int64 { return bytesIn(b.minRTT, rate(gain)*b.bandwidth()) }

// quantum is the size of a burst: about a millisecond's worth. On a short path the limit is
// more likely a CPU than a queue, and larger bursts cost less of it, so there it is more.
func (b *bbr) quantum() int64 {
	const longestBurst = 16 * time.Millisecond
	forShortPath := min(MaxBurst*b.mss>>(b.minRTT/time.Millisecond), bytesIn(longestBurst, b.bandwidth()))
	// A limit that loss has set shows how much the queue holds.
	forQueue := max((b.loss.longTerm-bytesIn(b.minRTT, b.maxRate.max()))/3, bytesIn(time.Millisecond/2, b.pacingRate))
	if b.isTight() {
		forQueue /= 2
	}
	size := min(bytesIn(time.Millisecond, b.pacingRate)+forShortPath, forQueue)
	return min(max(size/b.mss, 2), MaxBurst) * b.mss
}

// padded leaves room for the bursts in the sender, the network and the receiver.
func (b *bbr) padded(bytes int64) int64 {
	bytes = max(bytes, 3*b.quantum())
	if b.phase == up {
		bytes += 2 * b.mss
	}
	return bytes
}

func (b *bbr) noteSent(inFlight int64) {
	if inFlight+b.quantum() > b.window {
		b.limitedRound = b.rounds + 1
	}
}

func (b *bbr) windowLimited() bool { return b.limitedRound >= b.rounds }

// update follows each acknowledgement that has delivered something.
func (b *bbr) update(now time.Duration, rs *sample, d *delivery) {
	b.countRound(rs, d)
	if rs.rate >= b.maxRate.max() || !rs.newest.stamp.appLimited {
		b.maxRate.add(rs.rate)
	}
	b.noise.noteDelivered(rs.newly, b.mss)
	b.followLoss(rs, d)
	b.followBunching(now, rs)
	b.followGrowth(rs)
	b.advancePhase(now, rs, d)
	b.followDelay(now, rs, d)
	b.loss.finishAck(rs)
	b.setPacingRate(gains[b.phase].pacing)
	b.setWindow(rs, d)
}

func (b *bbr) countRound(rs *sample, d *delivery) {
	b.roundStart = rs.newest.stamp.delivered >= b.roundEnd
	if b.roundStart {
		b.roundEnd = d.delivered
		b.rounds++
		b.cycle.rounds++
	}
}

func (b *bbr) followBunching(now time.Duration, rs *sample) {
	u := &b.bunch
	if b.roundStart && (!b.growth.filled || b.rounds%extraAckedRounds == 0) {
		u.extra.advance()
	}
	expected := bytesIn(now-u.since, b.bandwidth())
	if u.acked <= expected {
		u.since, u.acked, expected = now, 0, 0
	}
	u.acked += rs.newly
	u.extra.add(min(u.acked-expected, b.window))
}

func (b *bbr) setPacingRate(gain float64) {
	wanted := rate(gain*(1-pacingMargin)) * b.bandwidth()
	if b.growth.filled || wanted > b.pacingRate {
		// However bad the samples were, a few segments leave in each round trip.
		b.pacingRate = max(wanted, rate(float64(b.mss)/min(b.minRTT, time.Second).Seconds()))
	}
}

func (b *bbr) setWindow(rs *sample, d *delivery) {
	target := b.padded(b.content(gains[b.phase].window) + b.bunch.extra.max())
	switch {
	case b.growth.filled:
		b.window = min(b.window+rs.newly, target)
	case b.window < target || d.delivered < initialWindow*b.mss:
		b.window += rs.newly
	}
	limit := b.loss.shortTerm
	switch b.phase {
	case cruise, probeRTT:
		limit = min(limit, b.limitWithHeadroom())
	case drain, down, refill, up:
		limit = min(limit, b.loss.longTerm)
	case startup:
	}
	if b.isTight() {
		limit = max(limit, bytesIn(b.minRTT+timingSlack/2, b.bandwidth()))
	}
	if b.phase == probeRTT {
		limit = min(limit, b.delay.window)
	}
	b.window = max(min(b.window, limit), leastWindow*b.mss)
}

func (b *bbr) restoreWindow() {
	if b.phase != probeRTT {
		b.window = max(b.window, b.priorWindow)
	}
}

func (b *bbr) restartFromIdle(now time.Duration, d *delivery) {
	b.delay.wasIdle, b.bunch.since, b.bunch.acked = true, now, 0
	if b.phase.cycling() {
		b.setPacingRate(1)
	} else if b.phase == probeRTT {
		b.finishProbeRTT(now, d)
	}
}
