package limit

import "time"

const (
	// spentAfter is how long an answered question keeps its UDP session when room is short.
	spentAfter       = 5 * time.Second
	evictionInterval = 100 * time.Millisecond
)

// IsSpent reports whether a UDP session was one question and its answer. A DNS client takes
// a new port for each, and would otherwise fill its share at a few queries a second. Two
// questions count as one, since resolvers ask for A and AAAA on one port.
func IsSpent(questions int, answered bool, idle time.Duration) bool {
	return answered && questions <= 2 && idle >= spentAfter
}

// Evictions spaces the searches for spent sessions. The zero value is ready to use.
type Evictions struct{ last time.Time }

// Due reports whether it is time for a search, which it then counts as made.
func (e *Evictions) Due() bool {
	if time.Since(e.last) < evictionInterval {
		return false
	}
	e.last = time.Now()
	return true
}
