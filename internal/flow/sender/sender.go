// Package sender decides what one direction of a TCP connection sends, and when. It finds
// losses by time (RACK-TLP, RFC 8985), models the path as BBR does (draft-ietf-ccwg-bbr-07),
// and paces. The connections to one peer share a [Path], from whose rate each starts.
//
// It has no I/O, no clock and no data. Its owner keeps the bytes, and names them by their
// offset in the stream; a FIN takes one offset. Every time is a duration since a moment of
// the owner's choice. The owner reports writes and acknowledgements, and calls
// [Sender.Next] whenever [Sender.Deadline] has come. How long a silent peer is waited for
// is the owner's decision too.
package sender

import (
	"math"
	"time"
)

// Never is the deadline of a Sender that has nothing to do.
const Never time.Duration = math.MaxInt64

// MaxBurst is the most segments that are sent at once: what WireGuard can give the kernel
// as one message.
const MaxBurst = 49

// Config is what the handshake has shown.
type Config struct {
	// MSS is the payload of a full segment.
	MSS int
	// SACK says whether the peer acknowledges selectively.
	SACK bool
	// Window is the peer's receive window.
	Window int
	// RTT should be too long rather than too short.
	RTT time.Duration
	// MaxBackoff bounds the time between tries while the peer does not answer.
	MaxBackoff time.Duration
	// Seed keeps the probing of different connections apart.
	Seed uint64
}

// Range is the offsets from Start up to, but not including, End.
type Range struct{ Start, End int64 }

// Len is the number of offsets.
func (r Range) Len() int64 { return r.End - r.Start }

// Burst is a run of segments to send now. An empty one asks for a window probe.
type Burst struct {
	Range
	// Resent is set if it has been sent before.
	Resent bool
}

// Sender is not safe for concurrent use.
type Sender struct {
	mss  int64
	sack bool

	// The peer has all before acked. All before next has been sent.
	acked, next, written int64
	closed               bool // the last offset is a FIN
	windowEnd            int64

	flight   flight
	rtt      roundTrips
	rack     rack
	recovery recovery
	timers   timers
	delivery delivery
	bbr      bbr
	pacer    pacer

	resumption resumption
}

// New returns the Sender of a connection that has just been established.
func New(now time.Duration, c Config) *Sender {
	s := &Sender{mss: int64(c.MSS), sack: c.SACK, windowEnd: int64(c.Window)}
	s.rtt.add(max(c.RTT, time.Microsecond))
	s.rack.windowSteps = 1
	s.timers = timers{maxBackoff: c.MaxBackoff, since: now, reorder: Never}
	s.bbr.start(now, s.mss, s.rtt.smoothed, c.Seed)
	return s
}

// Write adds n bytes to the stream.
func (s *Sender) Write(now time.Duration, n int) {
	s.noteAppLimited()
	if s.acked == s.written {
		s.timers.since = now
		s.resumeFromIdle()
	}
	s.written += int64(n)
	s.refreshResumption(now)
}

// Close adds the FIN.
func (s *Sender) Close(now time.Duration) {
	s.Write(now, 1)
	s.closed = true
}

// Acked is the offset before which the peer has everything.
func (s *Sender) Acked() int64 { return s.acked }

// Sent is the offset before which everything has been sent.
func (s *Sender) Sent() int64 { return s.next }

// Acceptable is the offset for a segment without data. The peer ignores one beyond its window.
func (s *Sender) Acceptable() int64 { return min(s.next, max(s.windowEnd, s.acked)) }

// Flushed reports whether the peer has all that was written.
func (s *Sender) Flushed() bool { return s.acked == s.written }

// RTT is the smoothed round trip.
func (s *Sender) RTT() time.Duration { return s.rtt.smoothed }

// MSS is the payload of a full segment.
func (s *Sender) MSS() int { return int(s.mss) }

// LowerMSS follows a path that has turned out to be narrower. What was sent too large is
// found to be lost in the usual way.
func (s *Sender) LowerMSS(mss int) {
	s.mss = min(s.mss, int64(mss))
	s.bbr.mss = s.mss
}

// Backlog returns how many bytes wait for their first sending, and how many should, so
// that the writer has time to bring more. A peer that is not reading needs few.
func (s *Sender) Backlog() (has, wants int) {
	const (
		least, usual, most = 4 << 10, 128 << 10, 1 << 20
		writerDelay        = 4 * time.Millisecond
	)
	forRate := min(max(bytesIn(writerDelay, s.bbr.bandwidth()), usual), most)
	forWindow := max(0, s.windowEnd-s.next) + max(least, (s.windowEnd-s.acked)/4)
	return int(s.written - s.next), int(min(forRate, forWindow))
}

// Deadline is when Next will have something to do, unless an acknowledgement or a write
// comes first. It may have passed.
func (s *Sender) Deadline() time.Duration {
	if s.Flushed() {
		return Never
	}
	if s.timers.due != noProbe {
		return 0
	}
	deadline := s.timerDeadline()
	if s.choose(MaxBurst).Len() > 0 {
		deadline = min(deadline, s.pacer.next)
	}
	if s.chooseResumed(MaxBurst).Len() > 0 {
		deadline = min(deadline, s.resumption.at)
	}
	return deadline
}

// Next returns what to send now, if anything, in no more than the given number of segments.
func (s *Sender) Next(now time.Duration, segments int) (Burst, bool) {
	if s.Flushed() {
		return Burst{}, false
	}
	s.runTimers(now)
	due := s.timers.due
	s.timers.due = noProbe
	s.refreshResumption(now)
	var burst Burst
	isResumed := false
	switch due {
	case windowProbe:
		return Burst{}, true
	case tailProbe:
		burst = s.chooseTailProbe()
	case noProbe:
		if now >= s.pacer.next {
			burst = s.choose(int64(segments))
		}
		if burst.Len() <= 0 && now >= s.resumption.at {
			burst, isResumed = s.chooseResumed(int64(segments)), true
		}
	}
	if burst.Len() <= 0 {
		return Burst{}, false
	}
	s.transmit(now, burst, isResumed)
	return burst, true
}

// pending is the next range that should be sent: the first that was lost, or else the new.
func (s *Sender) pending() Burst {
	burst := Burst{Range: Range{s.next, s.written}}
	if s.flight.lost > 0 && !s.prefersNew() {
		burst = Burst{Range: s.flight.firstLost(), Resent: true}
	}
	return burst
}

// sendableEnd is where the peer's window ends. A FIN needs no room.
func (s *Sender) sendableEnd() int64 {
	if s.closed && s.windowEnd == s.written-1 {
		return s.written
	}
	return s.windowEnd
}

// choose returns what the windows allow, whatever the pacer says. It may be empty.
func (s *Sender) choose(segments int64) Burst {
	return s.chooseWithin(s.bbr.window, min(s.bbr.quantum(), segments*s.mss))
}

func (s *Sender) chooseWithin(window, most int64) Burst {
	burst, inFlight := s.pending(), s.inFlight()
	want := min(burst.Len(), most)
	room := min(window-inFlight, s.sendableEnd()-burst.Start)
	size := want
	if room < want {
		size = room - room%s.mss
	}
	// An acknowledgement is on its way in both cases, and will allow a larger burst.
	crowded := size < s.mss && s.flight.full(s.next-s.acked)
	slight := room < want && room < min(window, s.windowEnd-s.acked)/3
	switch {
	case inFlight == 0 && size == 0:
		size = min(room, want)
	case inFlight > 0 && !burst.Resent && (crowded || slight):
		size = 0
	}
	burst.End = burst.Start + max(size, 0)
	return burst
}

func (s *Sender) transmit(now time.Duration, burst Burst, isResumed bool) {
	if s.inFlight() == 0 {
		s.timers.since = now
		if s.delivery.appLimitedUntil > 0 {
			s.bbr.restartFromIdle(now, &s.delivery)
		}
	}
	if s.acked == s.next {
		s.delivery.restart(now)
	}
	// No two bursts have the same time, so that their times give their order.
	s.timers.lastSent = max(now, s.timers.lastSent+1)
	p := packet{Range: burst.Range, sent: s.timers.lastSent, resent: burst.Resent}
	p.stamp = s.delivery.stamp(s.inFlight() + burst.Len())
	p.stamp.resumed = isResumed
	if burst.Resent {
		s.flight.replace(p)
		s.recovery.noteResent(now, burst.Len())
	} else {
		s.flight.add(p)
		s.next = burst.End
	}
	s.bbr.noteSent(s.inFlight())
	if isResumed {
		s.resumption.sent += burst.Len()
		s.resumption.end = burst.End
		s.resumption.sentAt = now
	} else if s.next > initialWindow*s.mss {
		s.pacer.spend(now, burst.Len(), s.bbr.pacingRate)
	}
	if s.resumption.path != nil {
		s.resumption.path.spend(now, burst.Len())
	}
}

// inFlight is how many bytes are thought to be in the network.
func (s *Sender) inFlight() int64 { return max(0, s.flight.out-s.recovery.duplicates*s.mss) }

func (s *Sender) noteAppLimited() {
	if s.next == s.written && s.flight.lost == 0 && s.inFlight() < max(s.bbr.window, s.resumedWindow()) {
		s.delivery.markAppLimited(s.inFlight())
	}
}
