package dnat

import "time"

const (
	maxProbes = 5
	// retransmitTimeout is about how long Linux goes on sending data that is not acknowledged.
	retransmitTimeout = 15 * time.Minute
	// drainProbeAfter is how long a side may be quiet during a drain before it is probed.
	drainProbeAfter = time.Second
)

// sleep is the state of a client that has left its probes unanswered.
type sleep struct {
	asleep bool
	probed time.Duration // when it was last probed
	// settled is when it was last seen to have acknowledged everything.
	settled time.Duration
}

// probeSides is due ten times in each PeerTimeout. A side counts as dead only once it has
// left its probes unanswered, so a process that was itself held up ends nothing.
func (t *table) probeSides(f *flow) (out []segment) {
	for _, to := range []side{client, server} {
		p := &f.sides[to]
		switch {
		case t.now-p.heard < t.opts.PeerTimeout/2:
			p.probes = 0
		case p.probes < maxProbes:
			p.probes++
			out = append(out, f.probe(to))
		case to == server || !f.established || t.opts.SleepTimeout <= t.opts.PeerTimeout:
			return t.reset(f, nil)
		case !f.asleep:
			t.fallAsleep(f)
		case t.overslept(f):
			return t.reset(f, nil)
		case t.now-f.probed >= t.opts.PeerTimeout/2:
			f.probed = t.now
			out = append(out, f.probe(to))
		}
	}
	return out
}

func (t *table) fallAsleep(f *flow) {
	heard := f.sides[client].heard
	f.sleep = sleep{asleep: true, probed: t.now, settled: heard}
	f.ticket.Silent(t.epoch.Add(heard))
}

func (f *flow) wake() {
	f.asleep, f.sides[client].probes = false, 0
	f.ticket.Heard()
}

// overslept reports whether a sleeping client's time is up.
func (t *table) overslept(f *flow) bool {
	c := &f.sides[client]
	if c.ack == f.sides[server].next {
		f.settled = t.now
	}
	askedLately := t.now-f.probed <= t.opts.PeerTimeout
	return askedLately && (t.now-c.heard >= t.opts.SleepTimeout || t.now-f.settled >= retransmitTimeout)
}

// hurry keeps a drain from waiting for a connection that is over. A side whose reset was
// lost repeats it only when it is probed. A sleeping client would be reset at the end of
// the drain anyway, and until then could hold up an HTTP request.
func (t *table) hurry(f *flow) (out []segment) {
	if f.asleep {
		return t.reset(f, nil)
	}
	for _, to := range []side{client, server} {
		if t.now-f.sides[to].heard >= drainProbeAfter {
			out = append(out, f.probe(to))
		}
	}
	return out
}
