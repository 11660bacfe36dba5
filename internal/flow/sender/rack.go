package sender

import "time"

const (
	// reorderingLimit is how many segments may overtake one on a path that has kept order so far.
	reorderingLimit = 3
	// widenedFor is how many recoveries a wider reordering window lasts.
	widenedFor = 16
)

// rack remembers the last packet to be sent that has been delivered. Any packet that was
// sent before it, and has had its round trip and a little more, is lost.
type rack struct {
	sent time.Duration
	end  int64
	rtt  time.Duration
	// highest is the furthest offset that has been delivered.
	highest   int64
	reordered bool
	// windowSteps is the reordering window, in quarters of the least round trip.
	windowSteps, recoveriesLeft int
	// widenAfter keeps the window from growing more than once in a round trip.
	widenAfter int64
}

// noteDelivered takes highest as it was before the acknowledgement.
func (r *rack) noteDelivered(now time.Duration, p *packet, highest int64, minRTT time.Duration) {
	r.highest = max(r.highest, p.End)
	took := now - p.sent
	if p.resent && took < minRTT { // too soon: the first sending has arrived after all
		r.reordered = r.reordered || p.End < highest && took < minRTT/2
		return
	}
	r.reordered = r.reordered || !p.resent && p.End < highest
	if !r.isAfter(p) {
		r.sent, r.end, r.rtt = p.sent, p.End, took
	}
}

func (r *rack) isAfter(p *packet) bool { return r.sent > p.sent || r.sent == p.sent && r.end > p.End }

func (r *rack) widen(acked, next int64) {
	const mostSteps = 255
	r.reordered = true
	if acked >= r.widenAfter {
		r.windowSteps, r.recoveriesLeft, r.widenAfter = min(r.windowSteps+1, mostSteps), widenedFor, next
	}
}

func (r *rack) noteRecovered() {
	r.recoveriesLeft--
	if r.recoveriesLeft <= 0 {
		r.windowSteps = 1
	}
}

func (s *Sender) reorderingWindow() time.Duration {
	overtaken := s.next - s.acked - s.flight.out - s.flight.lost
	if !s.rack.reordered && (s.recovery.active || overtaken >= reorderingLimit*s.mss) {
		return 0
	}
	return min(time.Duration(s.rack.windowSteps)*s.bbr.minRTT/4, s.rtt.smoothed)
}

// detectLosses marks what is overdue, and sets the timer for what soon will be.
func (s *Sender) detectLosses(now time.Duration) {
	allowed := s.rack.rtt + s.reorderingWindow()
	s.timers.reorder = Never
	for i := range s.flight.packets {
		p := &s.flight.packets[i]
		switch overtaken := s.rack.isAfter(p); {
		case !overtaken && !p.resent: // all that follow were sent later still
			return
		case !overtaken || p.lost:
		case now >= p.sent+allowed:
			s.lose(now, p)
		default:
			s.timers.reorder = min(s.timers.reorder, p.sent+allowed)
		}
	}
}
