package sender

import "time"

// MaxBlocks is how many selective acknowledgements fit in a TCP header.
const MaxBlocks = 4

// Ack is what a segment from the peer says. None of it is trusted.
type Ack struct {
	// Through is the offset before which the peer has everything.
	Through int64
	// Window counts from Through.
	Window int
	// Blocks has NumBlocks selective acknowledgements, in the order of the header.
	Blocks    [MaxBlocks]Range
	NumBlocks int
	// Echo is the end of the clock tick whose timestamp the peer has echoed, or 0.
	Echo time.Duration
	// Bare is set if the segment has no data and no FIN.
	Bare bool
}

// duplicate returns the data that the peer says it has received twice (RFC 2883).
func (a *Ack) duplicate() (Range, bool) {
	first, second := a.Blocks[0], a.Blocks[1]
	below := a.NumBlocks > 0 && first.End <= a.Through
	inside := a.NumBlocks > 1 && second.Start <= first.Start && first.End <= second.End
	return first, first.Len() > 0 && (below || inside)
}

// Ack takes in a segment from the peer.
func (s *Sender) Ack(now time.Duration, a *Ack) {
	if a.Through > s.next {
		return
	}
	windowChanged := s.takeWindow(now, a)
	if twice, ok := a.duplicate(); ok {
		s.noteDuplicate(twice.Len())
	}
	if s.acked == s.next {
		return
	}
	s.noteAppLimited()
	var rs sample
	advanced := a.Through > s.acked
	if advanced {
		s.checkEcho(a)
		s.deliver(now, Range{s.acked, a.Through}, &rs)
		s.acked = a.Through
	}
	for _, block := range a.Blocks[:a.NumBlocks] {
		valid := s.sack && s.acked < block.Start && block.Start < block.End && block.End <= s.next
		if valid && (!s.flight.full(s.next-s.acked) || !s.flight.cuts(block)) {
			s.deliver(now, block, &rs)
		}
	}
	if rs.newly > 0 {
		s.measure(now, a, &rs)
	}
	if s.recovery.active && s.recovery.spurious && s.recovery.undoable {
		s.undo()
	}
	switch {
	case s.sack:
		s.detectLosses(now)
	case advanced:
		s.notePartialAck(now, rs.newly)
	case a.Bare && !windowChanged && a.Through == s.acked:
		s.noteRepeatedAck(now)
	}
	s.checkRecovered()
	if rs.newly > 0 {
		s.learn(now, &rs)
	}
}

// takeWindow reports whether the window has changed. An acknowledgement that says nothing
// else may have been overtaken, so it can open the window or close it, but not narrow it.
func (s *Sender) takeWindow(now time.Duration, a *Ack) bool {
	end := a.Through + int64(a.Window)
	stale := a.Through < s.acked || a.Through == s.acked && end < s.windowEnd && a.Window > 0
	if stale || end == s.windowEnd {
		return false
	}
	if s.blocked() {
		s.timers.since, s.timers.backoff = now, 0
	}
	s.windowEnd = end
	return true
}

// deliver takes a range that has arrived out of the flight.
func (s *Sender) deliver(now time.Duration, r Range, rs *sample) {
	from, to := s.flight.within(r)
	highest := s.rack.highest
	for i := from; i < to; i++ {
		p := &s.flight.packets[i]
		if rs.newly == 0 || p.sent >= rs.newest.sent {
			rs.newest = *p
		}
		rs.newly += p.Len()
		if p.lost && !p.resent && s.recovery.timedOut && s.sack {
			s.recovery.spurious = true
		}
		s.rack.noteDelivered(now, p, highest, s.bbr.minRTT)
	}
	s.flight.remove(from, to)
}

// measure takes the round trip from an acknowledgement that has delivered something.
func (s *Sender) measure(now time.Duration, a *Ack, rs *sample) {
	s.timers.since, s.timers.probed = now, false
	switch {
	case !rs.newest.resent:
		rs.rtt = max(now-rs.newest.sent, time.Microsecond)
		s.rtt.add(rs.rtt)
		s.timers.backoff = 0
		s.bbr.noise.noteRTT(rs.rtt, s.bbr.minRTT, s.bbr.rounds)
	case a.Echo >= rs.newest.sent: // the echo tells which sending has arrived
		s.timers.backoff = 0
	}
}

func (s *Sender) learn(now time.Duration, rs *sample) {
	s.delivery.finish(now, s.bbr.minRTT, rs)
	rs.inFlight, rs.inRecovery = s.inFlight(), s.recovery.active
	if !s.sack && rs.newest.resent {
		rs.rate = 0 // it counts all that had arrived beyond the gap
	}
	s.bbr.update(now, rs, &s.delivery)
	s.learnOfPath(now, rs)
	s.refreshResumption(now)
}
