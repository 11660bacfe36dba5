package sender

import "time"

// rate is in bytes a second.
type rate float64

func bytesIn(d time.Duration, at rate) int64 { return int64(d.Seconds() * float64(at)) }

// delivery counts what has arrived and what was lost, for samples of the delivery rate.
type delivery struct {
	delivered, lost int64
	deliveredAt     time.Duration
	// firstSent is when the packet that was delivered last had been sent.
	firstSent time.Duration
	// appLimitedUntil, unless 0, is the count of delivered after which samples show the path again.
	appLimitedUntil int64
}

// stamp is the state of the connection as a packet left.
type stamp struct {
	delivered, lost, inFlight int64
	deliveredAt, firstSent    time.Duration
	appLimited                bool
	// resumed is set if only the Path's rate allowed it.
	resumed bool
}

// sample is what one acknowledgement has shown.
type sample struct {
	// newest is the packet that was sent last, of those that it delivered.
	newest packet
	// newly counts the bytes that it delivered.
	newly int64
	// delivered and lost count from the sending of newest.
	delivered, lost int64
	// rate and rtt are 0 if they could not be measured.
	rate rate
	rtt  time.Duration
	// inFlight is what it left in the network.
	inFlight   int64
	inRecovery bool
}

func (d *delivery) restart(now time.Duration) { d.firstSent, d.deliveredAt = now, now }

func (d *delivery) stamp(inFlight int64) stamp {
	return stamp{
		delivered: d.delivered, lost: d.lost, inFlight: inFlight,
		deliveredAt: d.deliveredAt, firstSent: d.firstSent, appLimited: d.appLimitedUntil > 0,
	}
}

func (d *delivery) markAppLimited(inFlight int64) { d.appLimitedUntil = max(d.delivered+inFlight, 1) }

// finish counts what rs has delivered, and works out its rate.
func (d *delivery) finish(now, minRTT time.Duration, rs *sample) {
	d.delivered += rs.newly
	d.deliveredAt, d.firstSent = now, rs.newest.sent
	if d.delivered > d.appLimitedUntil {
		d.appLimitedUntil = 0
	}
	then := rs.newest.stamp
	rs.delivered, rs.lost = d.delivered-then.delivered, d.lost-then.lost
	// Acknowledgements that come in a bunch do not mean that the data did.
	interval := max(rs.newest.sent-then.firstSent, now-then.deliveredAt)
	if interval >= minRTT && interval > 0 {
		rs.rate = rate(float64(rs.delivered) / interval.Seconds())
	}
}
