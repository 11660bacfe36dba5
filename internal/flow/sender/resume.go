package sender

import "time"

const (
	// leastResumedRTT is the round trip below which slow start is over too soon to be worth skipping.
	leastResumedRTT = 2 * time.Millisecond
	// resumedShare is the part of what the path once held that all connections may send in a round trip on the strength of that.
	resumedShare = 0.5
	// resumedRounds is for how long after a pause a connection that has found its own rate still takes the path's.
	resumedRounds = 2
	// A connection retreats once it has lost more than mostResumedLoss of what it sent so, and more than a few segments.
	mostResumedLoss, fewSegments = 0.05, 3
)

// resumption lets a connection that is new, or has been idle, send at the rate which its Path remembers, after
// Careful Resume (RFC 9959). That comes on top of the connection's own window and pacing, which it leaves as they
// are: they grow by what is acknowledged, and a retreat only has to stop the extra.
type resumption struct {
	// path is nil if the connection has none.
	path *Path
	// rate is the path's, or 0, and at is when it may next be used. They are as of the last event.
	rate rate
	at   time.Duration
	// lastRound ends the use of the path's rate by a connection that has found its own.
	lastRound int64
	// sent and lost count the resumed bytes since the connection was last idle, and end is the offset after the last.
	sent, lost, end int64
	// withdrawn is set once they have been taken out of the flight.
	withdrawn bool
	// sentAt is when the last of them left.
	sentAt time.Duration
}

// NeedsPath reports whether the round trip is long enough for a Path to be of use.
func (s *Sender) NeedsPath() bool { return s.bbr.minRTT >= leastResumedRTT }

// Follow makes the connection one of those on a Path, in place of any other.
func (s *Sender) Follow(p *Path) { s.resumption.path = p }

// refreshResumption looks at the path again.
func (s *Sender) refreshResumption(now time.Duration) {
	r := &s.resumption
	r.rate = 0
	if r.path != nil && !s.recovery.timedOut && (!s.bbr.growth.filled || s.bbr.rounds < r.lastRound) {
		r.rate, r.at = r.path.offer(now, s.bbr.minRTT)
	}
}

func (s *Sender) resumeFromIdle() {
	r := &s.resumption
	r.lastRound, r.sent, r.lost, r.withdrawn = s.bbr.rounds+resumedRounds, 0, 0, false
}

func (s *Sender) resumedWindow() int64 { return bytesIn(s.bbr.minRTT, resumedShare*s.resumption.rate) }

// chooseResumed returns new data that the path's rate allows, whatever its pacer says. It may be empty.
func (s *Sender) chooseResumed(segments int64) Burst {
	if s.resumption.rate == 0 || s.flight.lost > 0 {
		return Burst{}
	}
	quantum := min(max(bytesIn(time.Millisecond, s.resumption.rate)/s.mss, 2), segments) * s.mss
	return s.chooseWithin(s.resumedWindow(), quantum)
}

// learnOfPath follows each acknowledgement that has delivered something.
func (s *Sender) learnOfPath(now time.Duration, rs *sample) {
	r := &s.resumption
	if r.path == nil {
		return
	}
	seen := report{
		delivered: rs.newly, least: s.bbr.minRTT, rtt: rs.rtt,
		isFull: s.bbr.growth.filled && !rs.newest.stamp.appLimited, isOnTrial: rs.newest.Start < r.end,
	}
	mayHaveBeenHeld := rs.newly <= s.mss && rs.inFlight == 0 // a receiver sits on the acknowledgement of a lone segment
	if mayHaveBeenHeld {
		seen.rtt = 0
	}
	collapsedAt := r.path.learn(now, seen)
	if seen.isOnTrial && (collapsedAt == now || collapsedAt > r.sentAt && !r.withdrawn) {
		s.withdrawResumed()
	}
}

// withdrawResumed goes on as if the resumed packets had not been sent. A queue has probably dropped the last of them,
// and nothing would show that for two more round trips. It is no sign of congestion to the connection's own model.
func (s *Sender) withdrawResumed() {
	s.resumption.withdrawn = true
	for i := range s.flight.packets {
		if p := &s.flight.packets[i]; p.stamp.resumed {
			s.flight.markLost(p)
		}
	}
}

// prefersNew reports whether new data goes before the withdrawn packets, which a long queue may yet deliver.
// Its acknowledgement will show if they are missing.
func (s *Sender) prefersNew() bool {
	hasGap := s.rack.highest > s.acked || s.recovery.active
	return s.resumption.withdrawn && !hasGap && min(s.next+s.mss, s.written) <= s.sendableEnd() && s.next < s.written
}

func (s *Sender) noteResumedLoss(now time.Duration, p *packet) {
	r := &s.resumption
	if !p.stamp.resumed {
		return
	}
	r.lost += p.Len()
	if r.lost > fewSegments*s.mss && float64(r.lost) > mostResumedLoss*float64(r.sent) {
		r.path.forget(now)
	}
}
