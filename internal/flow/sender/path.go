package sender

import (
	"sync"
	"time"
)

const (
	// pathLife is how long a rate is remembered after the path last bore it out.
	pathLife = 10 * time.Minute
	// leastSampleTime keeps a bunch of acknowledgements from passing for a rate.
	leastSampleTime = 10 * time.Millisecond
	// fullSamples is half the time, in samples taken at full load, for which a higher rate is remembered.
	fullSamples = 10
	// A path that queues while it delivers less than slowerShare of the rate has become slower.
	// Below collapsedShare, it has probably dropped much of a flight.
	slowerShare, collapsedShare = 0.7, 0.25
)

// Path is what the connections to one peer know together: the rate that they have reached, and at which round
// trip. It also paces what they send on the strength of that, so many of them send no more than one would.
//
// The zero value knows nothing. It is safe for concurrent use, by Senders that have the same clock.
type Path struct {
	mu   sync.Mutex
	rtt  time.Duration
	rate recent[rate]
	// provenAt is when the path last carried the rate, or a flight that was paced at it.
	provenAt time.Duration
	pacer    pacer
	// flight is what all connections have sent in the present round trip.
	flight tally
	// collapsedAt is when the path last turned out to be far slower than it was.
	collapsedAt time.Duration

	heardAt time.Duration
	// sample lasts a round trip, and full counts those in which the path was the limit.
	sample tally
	full   int
	// queued is what has arrived since the path last had no queue.
	queued tally
}

// tally counts the bytes that were delivered after a moment.
type tally struct {
	since time.Duration
	bytes int64
}

func (t tally) rateAt(now time.Duration) rate {
	return rate(float64(t.bytes) / (now - t.since).Seconds())
}

// isLike reports whether two round trips may be those of one path, with no queue in either.
func isLike(a, b time.Duration) bool { return max(a, b) <= min(a, b)*5/4+timingSlack }

// offer returns the rate for a connection whose least round trip is rtt, or 0, and when it may next send at that rate.
func (p *Path) offer(now, rtt time.Duration) (_ rate, at time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now-p.provenAt > pathLife || !isLike(rtt, p.rtt) {
		return 0, Never
	}
	return p.rate.max(), p.pacer.next
}

// spend counts all that any connection sends, so that one which fills the path leaves nothing to offer.
func (p *Path) spend(now time.Duration, bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.rate.max()
	if known == 0 {
		return
	}
	if p.pacer.next < now-2*catchUp { // a rest earns no burst, as a late timer does
		p.pacer.next = now
	}
	p.pacer.spend(now, bytes, known)
	p.pacer.next = min(p.pacer.next, now+p.rtt)
	if now-p.flight.since >= p.rtt {
		p.flight = tally{since: now}
	}
	p.flight.bytes += bytes
	if p.flight.bytes >= bytesIn(p.rtt, resumedShare*known) {
		p.pacer.next = max(p.pacer.next, p.flight.since+p.rtt)
	}
}

// report is what one acknowledgement has shown a connection.
type report struct {
	delivered int64
	// least is the connection's least round trip. rtt is this one, or 0 if it says nothing of the path.
	least, rtt time.Duration
	// isFull is set if the path is what limits the connection, and isOnTrial while that has resumed packets under way.
	isFull, isOnTrial bool
}

// learn returns when the path last turned out to be far slower than it was, or 0.
func (p *Path) learn(now time.Duration, r report) (collapsedAt time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now-p.provenAt > pathLife || p.rtt == 0 || otherPath(min(r.least, p.rtt), max(r.least, p.rtt)) {
		p.restartLocked(now, 0)
		p.rtt = r.least
	}
	p.rtt = min(p.rtt, r.least)
	p.judgeLocked(now, r)
	p.sampleLocked(now, r)
	return p.collapsedAt
}

// judgeLocked looks at how a resumed flight arrives. What a path delivers while it has a queue is all that it can.
func (p *Path) judgeLocked(now time.Duration, r report) {
	isOnTime := r.rtt > 0 && r.rtt <= r.least*9/8+timingSlack
	wasSilent := now-p.heardAt > r.least
	p.heardAt = now
	p.queued.bytes += r.delivered
	if isOnTime || wasSilent {
		p.queued = tally{since: now}
	}
	if !r.isOnTrial || r.rtt == 0 {
		return
	}
	if isOnTime {
		p.provenAt = now
	}
	if now-p.queued.since < max(r.least/4, leastSampleTime/2) {
		return
	}
	known, present := p.rate.max(), p.queued.rateAt(now)
	if present < slowerShare*known {
		p.restartLocked(now, present)
	}
	if present < collapsedShare*known {
		p.collapsedAt = now
	}
}

func (p *Path) sampleLocked(now time.Duration, r report) {
	p.sample.bytes += r.delivered
	if now-p.sample.since < max(p.rtt, leastSampleTime) {
		return
	}
	if reached := p.sample.rateAt(now); r.isFull || reached > p.rate.max() {
		p.rate.add(reached)
		p.provenAt, p.rtt = now, r.least
	}
	if r.isFull {
		p.full++
	}
	if p.full == fullSamples {
		p.rate.advance()
		p.full = 0
	}
	p.sample = tally{since: now}
}

// forget follows a flight that the path could not carry.
func (p *Path) forget(now time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.restartLocked(now, 0)
}

func (p *Path) restartLocked(now time.Duration, known rate) {
	p.rate, p.provenAt = recent[rate]{current: known}, now
	p.sample, p.full = tally{since: now}, 0
}
