package sender

import "time"

// catchUp is how much of a late timer's delay is made up for. Go's timers are only good to
// a millisecond or two.
const catchUp = 2 * time.Millisecond

// pacer spaces bursts out.
type pacer struct {
	next time.Duration // when another may leave
}

func (p *pacer) spend(now time.Duration, bytes int64, at rate) {
	p.next = max(p.next, now-catchUp) + time.Duration(float64(bytes)/float64(at)*float64(time.Second))
}
