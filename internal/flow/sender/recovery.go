package sender

import "time"

// recovery is one episode of repairing losses.
type recovery struct {
	active, timedOut bool
	// end is the offset whose acknowledgement ends it.
	end int64
	// undoable is set until the episode has been undone, or the next has begun.
	undoable, spurious bool
	// firstResent is 0 until something is, and after its acknowledgement has been looked at.
	firstResent time.Duration
	// resent counts the bytes that were sent again and not reported as duplicates.
	resent int64
	// duplicates counts the repeated acknowledgements of a peer without SACK. Each stands
	// for a segment that has left the network.
	duplicates int64
}

func (r *recovery) noteResent(now time.Duration, bytes int64) {
	if r.active && r.resent == 0 {
		r.firstResent = now
	}
	r.resent += bytes
}

func (s *Sender) beginRecovery() {
	if !s.recovery.active {
		s.bbr.saveForUndo()
		s.recovery = recovery{active: true, end: s.next, undoable: true, duplicates: s.recovery.duplicates}
	}
}

// lose marks a packet that later ones have shown to be lost.
func (s *Sender) lose(now time.Duration, p *packet) {
	s.beginRecovery()
	s.flight.markLost(p)
	s.delivery.lost += p.Len()
	s.bbr.noteLoss(now, p, &s.delivery, s.sack)
	s.noteResumedLoss(now, p)
}

// checkEcho finds a needless recovery by the timestamp that answers its first resending (RFC 3522).
func (s *Sender) checkEcho(a *Ack) {
	r := &s.recovery
	if r.active && r.firstResent > 0 && a.Echo > 0 && a.Echo < r.firstResent {
		r.spurious = true
	}
	r.firstResent = 0
}

func (s *Sender) noteDuplicate(bytes int64) {
	r := &s.recovery
	if !r.undoable || r.resent <= 0 {
		return // it was a tail probe
	}
	s.rack.widen(s.acked, s.next)
	r.resent -= bytes
	if r.resent <= 0 && s.flight.lost == 0 {
		s.undo()
	}
}

func (s *Sender) checkRecovered() {
	r := &s.recovery
	if r.active && s.acked >= r.end {
		r.active, r.timedOut, r.duplicates = false, false, 0
		s.rack.noteRecovered()
		s.bbr.restoreWindow()
	}
}

// undo takes back the answer to losses that were none.
func (s *Sender) undo() {
	if s.recovery.timedOut { // they are only late, and RACK will find those that are not
		for i := range s.flight.packets {
			s.flight.packets[i].lost = false
		}
		s.flight.out, s.flight.lost = s.flight.out+s.flight.lost, 0
		s.recovery.active, s.recovery.timedOut, s.timers.backoff = false, false, 0
	}
	s.recovery.undoable = false
	s.bbr.undo(&s.delivery)
}

// noteRepeatedAck and notePartialAck are NewReno (RFC 6582), for a peer without SACK.
func (s *Sender) noteRepeatedAck(now time.Duration) {
	r := &s.recovery
	r.duplicates = min(r.duplicates+1, max(0, s.flight.out-1)/s.mss)
	if r.duplicates >= reorderingLimit && !r.active {
		s.loseFirstSegment(now)
	}
}

func (s *Sender) notePartialAck(now time.Duration, newly int64) {
	r := &s.recovery
	if !r.active || r.timedOut || s.acked >= r.end {
		r.duplicates = 0
		return
	}
	r.duplicates = max(0, r.duplicates-(newly-1)/s.mss)
	s.loseFirstSegment(now)
}

func (s *Sender) loseFirstSegment(now time.Duration) {
	s.flight.split(s.acked + s.mss)
	if first := &s.flight.packets[0]; !first.lost && !first.resent {
		s.lose(now, first)
	}
}
