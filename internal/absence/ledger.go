// Package absence counts how long each stored thing has been missing from its source, so that nothing
// is deleted sooner than the user allows. It deletes nothing, does no I/O and starts no goroutines.
package absence

import "time"

// Ledger counts only the time between two of its own reviews. So no time passes for it while the
// process is stopped, and a date that was stored, or a clock that is set, means nothing to it.
type Ledger struct {
	limit    time.Duration
	reviewed time.Time
	missing  map[string]time.Duration
	counting map[string]bool
}

// New returns a Ledger in which a thing is due once it has been missing for limit. It goes on from
// what Saved returned in an earlier run, which may be nil.
func New(limit time.Duration, saved map[string]time.Duration) *Ledger {
	return &Ledger{limit: limit, missing: saved}
}

// Interval returns how often a Ledger with this limit needs a review while it is Counting.
func Interval(limit time.Duration) time.Duration {
	return min(max(limit/100, 100*time.Millisecond), time.Minute)
}

// Review takes each thing that is missing now, and whether that is certain. The time of an uncertain
// one stands still. That of a thing which is left out starts again from zero.
func (l *Ledger) Review(now time.Time, certain map[string]bool) {
	// A longer gap is a process or a machine that was frozen.
	passed := min(max(now.Sub(l.reviewed), 0), 2*Interval(l.limit))
	missing := make(map[string]time.Duration, len(certain))
	for name := range certain {
		missing[name] = max(l.missing[name], 0)
		if certain[name] && l.counting[name] && missing[name] < l.limit {
			missing[name] += passed
		}
	}
	l.reviewed, l.missing, l.counting = now, missing, certain
}

// Left returns how much longer a thing must be missing.
func (l *Ledger) Left(name string) time.Duration { return max(l.limit-l.missing[name], 0) }

// Due reports whether a thing may be deleted now.
func (l *Ledger) Due(name string) bool { return l.counting[name] && l.Left(name) == 0 }

// Counting reports whether time alone will make another thing due.
func (l *Ledger) Counting() bool {
	for name, counts := range l.counting {
		if counts && !l.Due(name) {
			return true
		}
	}
	return false
}

// Saved returns the times to store. They are rounded down, so that each changes only once in an Interval.
func (l *Ledger) Saved() map[string]time.Duration {
	saved := map[string]time.Duration{}
	for name, missing := range l.missing {
		if rounded := missing.Truncate(Interval(l.limit)); rounded > 0 {
			saved[name] = rounded
		}
	}
	return saved
}
