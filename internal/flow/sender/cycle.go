package sender

import "time"

const (
	// The rate has stopped growing when it gains less than growthStep in flatRounds.
	growthStep, flatRounds = 1.25, 3
	mostDrainRounds        = 3
	// A probe for more rate comes after leastProbeWait and up to a second more, or after
	// about as many rounds as Reno would need, up to mostProbeRounds.
	leastProbeWait  = 2 * time.Second
	mostProbeRounds = 63
)

// growth notices when sending faster delivers no more.
type growth struct {
	base       rate
	flatRounds int
	// filled is set once startup has found the path's rate.
	filled bool
}

func (g *growth) restart(base rate) { g.base, g.flatRounds = base, 0 }
func (g *growth) stopped() bool     { return g.flatRounds >= flatRounds }

// cycle is the state of ProbeBW.
type cycle struct {
	nextProbe time.Duration
	// rounds counts from the start of drain or down.
	rounds int64
	// stopping is set while the answers to the last probe are still coming in.
	stopping bool
	// watchLoss is set while a loss may be the probe's doing.
	watchLoss bool
	// tooHigh says that the last probe lost too much, and cautious that it stopped short for that.
	tooHigh, cautious bool
	// upRounds and upAcked raise the long-term limit, twice as fast in each round.
	upRounds int
	upAcked  int64
}

func (b *bbr) followGrowth(rs *sample) {
	g := &b.growth
	switch {
	case g.stopped() || !b.roundStart || rs.newest.stamp.appLimited:
	case rs.rate >= g.base*growthStep:
		g.restart(rs.rate)
	default:
		g.flatRounds++
		g.filled = g.filled || g.stopped()
	}
}

func (b *bbr) advancePhase(now time.Duration, rs *sample, d *delivery) {
	if !b.growth.filled {
		return
	}
	if b.phase == startup {
		b.phase, b.cycle.rounds = drain, 0
	}
	drained := rs.inFlight <= b.padded(b.content(1))
	if b.phase == drain && (drained || b.cycle.rounds > mostDrainRounds) {
		b.startDown(now, d)
	}
	if b.finishProbe(rs) {
		b.startRefill(d)
		return
	}
	b.raiseLongTerm(rs)
	switch b.phase {
	case down, cruise:
		if b.probeIsDue(now) {
			b.startRefill(d)
		} else if rs.inFlight <= min(b.limitWithHeadroom(), b.padded(bytesIn(b.minRTT, b.maxRate.max()))) {
			b.phase = cruise
		}
	case refill:
		if b.roundStart {
			b.phase, b.cycle.watchLoss = up, true
			b.growth.restart(rs.rate)
		}
	case up:
		b.probeUp(now, rs, d)
	case startup, drain, probeRTT:
	}
}

// finishProbe ages the rate once a probe's answers are all in. It reports whether that
// probe was a cautious one that did no harm, which earns a full one at once.
func (b *bbr) finishProbe(rs *sample) bool {
	c := &b.cycle
	if !c.stopping || !b.roundStart {
		return false
	}
	c.stopping, c.watchLoss = false, false
	if b.phase.cycling() && !rs.newest.stamp.appLimited && b.maxRate.current > 0 {
		b.maxRate.advance()
	}
	return b.phase.cycling() && c.cautious && !c.tooHigh
}

func (b *bbr) probeIsDue(now time.Duration) bool {
	return now > b.cycle.nextProbe || b.cycle.rounds >= min(b.targetInFlight()/b.mss, mostProbeRounds)
}

func (b *bbr) targetInFlight() int64 { return min(b.content(1), b.window) }

func (b *bbr) startDown(now time.Duration, d *delivery) {
	roll := b.dice.Uint64()
	b.phase, b.roundEnd = down, d.delivered
	b.cycle.stopping, b.cycle.rounds = true, int64(roll>>63)
	b.cycle.nextProbe = now + leastProbeWait + time.Duration(roll%uint64(time.Second))
	b.loss.round = lossRound{end: b.loss.round.end}
}

func (b *bbr) startRefill(d *delivery) {
	b.phase, b.roundEnd = refill, d.delivered
	b.cycle.upRounds, b.cycle.upAcked, b.cycle.cautious, b.cycle.stopping = 0, 0, false, false
	b.loss.forgetShortTerm()
}

func (b *bbr) probeUp(now time.Duration, rs *sample, d *delivery) {
	atLimit := b.windowLimited() && b.window >= b.loss.longTerm
	switch {
	case b.cycle.tooHigh && atLimit:
		b.cycle.cautious = true
	case atLimit: // the limit hides whether the path has more to give
		b.growth.restart(rs.rate)
		return
	case !b.growth.stopped():
		return
	}
	b.cycle.tooHigh = false
	b.startDown(now, d)
}

// raiseLongTerm lifts the limit that loss has set, as far as has proved safe.
func (b *bbr) raiseLongTerm(rs *sample) {
	l, c := &b.loss, &b.cycle
	if l.longTerm == unbounded || b.lostTooMuch(rs.lost, rs.newest.stamp.inFlight) {
		return
	}
	l.longTerm = max(l.longTerm, rs.newest.stamp.inFlight)
	if b.phase != up || !b.windowLimited() || b.window < l.longTerm {
		return
	}
	const mostUpRounds = 30
	ackedForEachSegment := max(b.window>>c.upRounds, b.mss)
	c.upAcked += rs.newly
	l.longTerm += c.upAcked / ackedForEachSegment * b.mss
	c.upAcked %= ackedForEachSegment
	if b.roundStart {
		c.upRounds = min(c.upRounds+1, mostUpRounds)
	}
}
