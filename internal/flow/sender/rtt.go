package sender

import "time"

// leastTimeoutMargin is Linux's: no receiver delays an acknowledgement for longer.
const leastTimeoutMargin = 200 * time.Millisecond

// roundTrips smooths the round trip as in RFC 6298.
type roundTrips struct{ smoothed, variation time.Duration }

func (r *roundTrips) add(sample time.Duration) {
	if r.smoothed == 0 {
		r.smoothed, r.variation = sample, sample/2
		return
	}
	r.variation += ((r.smoothed - sample).Abs() - r.variation) / 4
	r.smoothed += (sample - r.smoothed) / 8
}

func (r *roundTrips) timeout() time.Duration {
	return r.smoothed + max(4*r.variation, leastTimeoutMargin)
}
