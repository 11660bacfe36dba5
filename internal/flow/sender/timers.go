package sender

import "time"

const (
	// probeSlack is added to two round trips before the tail of a flight is probed.
	probeSlack = 2 * time.Millisecond
	// delayedAck is how much longer a lone segment gets. Linux may sit on it for 40 ms.
	delayedAck = 50 * time.Millisecond
	// mostBackoff only keeps the doubling from overflowing.
	mostBackoff = 16
)

type probe uint8

const (
	noProbe probe = iota
	tailProbe
	windowProbe
)

type timers struct {
	maxBackoff time.Duration
	// since is when the wait began: the last delivery, timeout, or sending into an empty network.
	since    time.Duration
	lastSent time.Duration
	// reorder is when an overtaken packet will count as lost.
	reorder time.Duration
	backoff int
	// probed is set from a tail probe or a timeout to the next delivery.
	probed bool
	due    probe
}

// blocked reports whether only a window update can get the stream going again.
func (s *Sender) blocked() bool {
	pending := s.pending()
	return s.flight.out == 0 && pending.Len() > 0 && pending.Start >= s.sendableEnd() && !s.reneged()
}

// reneged reports whether the peer has thrown away what it had acknowledged selectively.
func (s *Sender) reneged() bool {
	return s.acked < s.next && (len(s.flight.packets) == 0 || s.flight.packets[0].Start > s.acked)
}

func (s *Sender) timeoutAt() time.Duration {
	if s.acked == s.next && !s.blocked() {
		return Never
	}
	timeout := s.rtt.timeout()
	return s.timers.since + max(timeout, min(timeout<<s.timers.backoff, s.timers.maxBackoff))
}

// tailProbeAt also applies during a recovery, unlike in RFC 8985. A resending that is lost
// at the end of a stream would otherwise wait for the timeout.
func (s *Sender) tailProbeAt() time.Duration {
	if !s.sack || s.timers.probed || s.timers.backoff > 0 || s.flight.out == 0 {
		return Never
	}
	wait := 2*s.rtt.smoothed + probeSlack
	if s.next-s.acked <= s.mss && !s.recovery.active {
		wait += delayedAck
	}
	return max(s.timers.since, s.timers.lastSent) + wait
}

func (s *Sender) timerDeadline() time.Duration {
	return min(s.timers.reorder, s.tailProbeAt(), s.timeoutAt())
}

func (s *Sender) runTimers(now time.Duration) {
	if now >= s.timers.reorder {
		s.detectLosses(now)
	}
	switch t := &s.timers; {
	case now >= s.tailProbeAt():
		t.due, t.probed, t.since = tailProbe, true, now
	case now >= s.timeoutAt():
		if !s.blocked() {
			s.timeOut(now)
		}
		if s.blocked() {
			t.due = windowProbe
		}
		t.since, t.backoff, t.probed = now, min(t.backoff+1, mostBackoff), true
	}
}

// chooseTailProbe returns one segment whose acknowledgement will show what is missing.
func (s *Sender) chooseTailProbe() Burst {
	burst := s.pending()
	burst.End = min(burst.End, burst.Start+s.mss)
	if burst.Len() > 0 && burst.End <= s.sendableEnd() {
		return burst
	}
	last := s.flight.packets[len(s.flight.packets)-1]
	return Burst{Range: Range{max(last.Start, last.End-s.mss), last.End}, Resent: true}
}

// timeOut counts the whole flight as lost.
func (s *Sender) timeOut(now time.Duration) {
	s.beginRecovery()
	r := &s.recovery
	r.timedOut, r.end, r.duplicates = true, s.next, 0
	s.timers.reorder = Never
	s.delivery.lost += s.flight.out
	if s.reneged() {
		s.flight = flight{}
		s.flight.add(packet{Range: Range{s.acked, s.next}, stamp: s.delivery.stamp(0), sent: s.timers.lastSent, resent: true})
	}
	for i := range s.flight.packets {
		s.noteResumedLoss(now, &s.flight.packets[i])
		s.flight.markLost(&s.flight.packets[i])
	}
	s.bbr.noteTimeout()
}

// Wake sends again at once what has timed out, for a peer that has just been heard from
// after a long silence.
func (s *Sender) Wake(now time.Duration) {
	if s.timers.backoff > 0 && !s.blocked() {
		s.timers.since, s.timers.backoff = now-s.rtt.timeout(), 0
	}
}
