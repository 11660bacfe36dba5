package sender

import "time"

const (
	// startupLosses is how many gaps in one round it takes to end startup.
	startupLosses = 6
	// A path is tight if its round trip is under tightRTT, and its queue has held no more than tightQueue.
	tightRTT, tightQueue = 10 * time.Millisecond, 3 * timingSlack
	// mostBurstLoss is the share of a round that our own bursts can lose there.
	mostBurstLoss = 0.1
	// mostTightLoss is the same over a whole connection. More is a policer's doing, or that of other flows.
	mostTightLoss = 0.03
)

// lossModel is the limits that loss has put on the model of the path.
type lossModel struct {
	// longTerm is what was in flight when a probe lost too much.
	longTerm int64
	// shortTerm and shortRate follow what is delivered while there is loss, until the next probe.
	shortTerm int64
	shortRate rate
	round     lossRound
	saved     savedModel
	// share is what has been lost for each byte that was delivered.
	share float64
}

// lossRound is a round trip that begins with its first loss.
type lossRound struct {
	// end is the count of delivered bytes that a packet must be sent at to end it.
	end   int64
	ended bool
	lost  int64
	gaps  int
	// rate and delivered are the greatest of its samples.
	rate      rate
	delivered int64
}

// savedModel is what a needless recovery goes back to.
type savedModel struct {
	longTerm, shortTerm int64
	shortRate           rate
	// leftStartup and leftUp say that the recovery has ended that phase.
	leftStartup, leftUp bool
}

func (l *lossModel) forgetShortTerm() { l.shortTerm, l.shortRate = unbounded, unboundedRate }

// lostTooMuch reports whether a flight has lost more than probing may, on top of what the path loses anyway.
func (b *bbr) lostTooMuch(lost, inFlight int64) bool {
	return float64(lost) > lossThreshold*float64(inFlight)+b.noise.explains(inFlight, b.mss)
}

// isTight reports whether one late timer can overflow the path's queue. A little loss then says nothing of its rate.
func (b *bbr) isTight() bool {
	return b.minRTT < tightRTT && b.loss.share < mostTightLoss && b.noise.peak.max() < b.minRTT+tightQueue
}

func (b *bbr) limitWithHeadroom() int64 {
	if b.loss.longTerm == unbounded {
		return unbounded
	}
	return max(b.loss.longTerm-max(b.mss, int64(headroom*float64(b.loss.longTerm))), leastWindow*b.mss)
}

// noteLoss ends a probe that has lost too much. Without SACK, any loss may stand for many.
func (b *bbr) noteLoss(now time.Duration, p *packet, d *delivery, sack bool) {
	b.noise.noteLost(p.Len(), b.mss)
	r := &b.loss.round
	if r.lost == 0 {
		r.end = d.delivered
	}
	r.lost += p.Len()
	r.gaps++
	lost := d.lost - p.stamp.lost
	if !sack && b.phase == startup {
		b.leaveStartup()
	}
	if !b.cycle.watchLoss || sack && !b.lostTooMuch(lost, p.stamp.inFlight) {
		return
	}
	b.cycle.tooHigh, b.cycle.watchLoss = true, false
	if !p.stamp.appLimited {
		// The threshold was crossed somewhere inside the packet.
		inFlightBefore, lostBefore := float64(p.stamp.inFlight-p.Len()), float64(lost-p.Len())
		prefix := max(0, (lossThreshold*inFlightBefore-lostBefore)/(1-lossThreshold))
		b.loss.longTerm = int64(max(inFlightBefore+prefix, beta*float64(b.targetInFlight())))
	}
	if b.phase == up {
		b.loss.saved.leftUp = true
		b.startDown(now, d)
	}
}

// followLoss answers the losses of a round once it has ended.
func (b *bbr) followLoss(rs *sample, d *delivery) {
	l, r := &b.loss, &b.loss.round
	r.rate, r.delivered = max(r.rate, rs.rate), max(r.delivered, rs.delivered)
	r.ended = rs.newest.stamp.delivered >= r.end
	if !r.ended {
		return
	}
	r.end, l.share = d.delivered, float64(d.lost)/float64(d.delivered)
	switch {
	case b.phase == startup:
		if rs.inRecovery && r.gaps >= startupLosses && b.lostTooMuch(rs.lost, rs.newest.stamp.inFlight) {
			b.leaveStartup()
		}
	case !b.phase.accelerating() && float64(r.lost) > b.noise.explains(r.delivered+r.lost, b.mss):
		if l.shortTerm == unbounded {
			l.shortTerm, l.shortRate = b.window, b.maxRate.max()
		}
		l.shortTerm = max(r.delivered, int64(beta*float64(l.shortTerm)))
		if !b.isTight() || float64(r.lost) > mostBurstLoss*float64(r.delivered+r.lost) {
			l.shortRate = max(r.rate, beta*l.shortRate)
		}
	}
}

func (l *lossModel) finishAck(rs *sample) {
	if l.round.ended {
		l.round = lossRound{end: l.round.end, rate: rs.rate, delivered: rs.delivered}
	}
}

func (b *bbr) leaveStartup() {
	b.growth.filled, b.loss.saved.leftStartup = true, true
	b.loss.longTerm = max(b.content(1), b.loss.round.delivered)
}

func (b *bbr) noteTimeout() {
	b.priorWindow = max(b.priorWindow, b.window)
	b.window = b.mss
}

func (b *bbr) saveForUndo() {
	if b.phase != probeRTT {
		b.priorWindow = b.window
	}
	l := &b.loss
	l.saved = savedModel{longTerm: l.longTerm, shortTerm: l.shortTerm, shortRate: l.shortRate}
}

func (b *bbr) undo(d *delivery) {
	l := &b.loss
	b.restoreWindow()
	l.round.lost, l.round.gaps = 0, 0
	l.longTerm, l.shortTerm = max(l.longTerm, l.saved.longTerm), max(l.shortTerm, l.saved.shortTerm)
	l.shortRate = max(l.shortRate, l.saved.shortRate)
	switch {
	case b.phase == probeRTT:
	case l.saved.leftStartup:
		b.phase, b.growth = startup, growth{}
	case l.saved.leftUp && b.phase != up:
		b.cycle.tooHigh = false
		b.startRefill(d)
	}
}
