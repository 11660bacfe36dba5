package sender

import "time"

const (
	// minRTTLife is how long the least round trip holds before it is measured anew.
	minRTTLife = 10 * time.Second
	// probeRTTTime is how long the queue is then kept empty.
	probeRTTTime = 200 * time.Millisecond

	// A round trip that changes by pathFactor and by pathStep is another path's, as between
	// a relay and the direct way. The draft would need 10 s and more to follow.
	pathFactor, pathStep = 3, 10 * time.Millisecond
	// A longer one must last for suspectRounds and suspectTime, for it could be a queue.
	suspectRounds, suspectTime = 3, 250 * time.Millisecond
)

// delayProbe keeps the least round trip up to date.
type delayProbe struct {
	measured time.Duration
	// wasIdle says that the queue has just been empty anyway.
	wasIdle bool

	// longSince and longRounds count while every round trip has been far above the least.
	longSince  time.Duration
	longRounds int
	// suspected is set once that has been looked into, until minRTT is next measured by age.
	suspected bool

	// These describe a probeRTT. until is 0 before the flight has shrunk to window.
	window    int64
	until     time.Duration
	roundDone bool
	oldRTT    time.Duration
}

func otherPath(short, long time.Duration) bool { return long > max(pathFactor*short, short+pathStep) }

func (b *bbr) followDelay(now time.Duration, rs *sample, d *delivery) {
	p := &b.delay
	if rs.rtt > 0 && b.phase != probeRTT {
		b.reviewMinRTT(now, rs, d)
	}
	if rs.rtt > 0 && rs.rtt < b.minRTT {
		shorter := b.phase != probeRTT && otherPath(rs.rtt, b.minRTT)
		b.minRTT, p.measured = rs.rtt, now
		if shorter {
			b.startUp()
		}
	}
	p.wasIdle = false
	if b.phase != probeRTT {
		return
	}
	d.markAppLimited(rs.inFlight)
	switch {
	case p.until == 0 && rs.inFlight <= p.window:
		p.until, p.roundDone, b.roundEnd = now+probeRTTTime, false, d.delivered
	case p.until != 0 && (p.roundDone || b.roundStart):
		p.roundDone = true
		b.finishProbeRTT(now, d)
	}
}

// reviewMinRTT starts a probeRTT if the least round trip is old, or looks like another path's.
func (b *bbr) reviewMinRTT(now time.Duration, rs *sample, d *delivery) {
	p := &b.delay
	if !otherPath(b.minRTT, rs.rtt) || p.wasIdle {
		p.longSince, p.longRounds = now, 0
	} else if b.roundStart {
		p.longRounds++
	}
	expired := now > p.measured+minRTTLife
	suspect := !p.suspected && p.longRounds >= suspectRounds && now > p.longSince+suspectTime
	if !expired && !suspect {
		return
	}
	p.window = max(b.content(gains[probeRTT].window), leastWindow*b.mss)
	if suspect { // the rate may be out of date too
		p.window = leastWindow * b.mss
	}
	p.oldRTT, p.suspected, p.longRounds = b.minRTT, suspect, 0
	b.minRTT, p.measured = rs.rtt, now
	if !p.wasIdle {
		b.priorWindow = b.window
		b.phase, b.roundEnd, b.cycle.stopping, p.until = probeRTT, d.delivered, true, 0
	}
}

func (b *bbr) finishProbeRTT(now time.Duration, d *delivery) {
	p := &b.delay
	if p.until == 0 || now <= p.until {
		return
	}
	p.measured, p.longSince = now, now
	b.loss.forgetShortTerm()
	switch {
	case otherPath(p.oldRTT, b.minRTT):
		b.maxRate, b.bunch.extra, p.suspected = recent[rate]{}, recent[int64]{}, false
		b.window = initialWindow * b.mss
		b.startUp()
		return
	case b.growth.filled:
		b.startDown(now, d)
		b.phase = cruise
	default:
		b.phase = startup
	}
	b.restoreWindow()
}
