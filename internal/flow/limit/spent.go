package limit

import "time"

const (
	// spentAfter is how long an answered question keeps its UDP session when room is short.
	spentAfter = 5 * time.Second
	// CallerGrace is how long a dial keeps its place when room is short, even if its client seems to have gone.
	CallerGrace = 1500 * time.Millisecond
)

// IsSpent reports whether a UDP session was one question and its answer. A DNS client takes
// a new port for each, and would otherwise fill its share at a few queries a second. Two
// questions count as one, since resolvers ask for A and AAAA on one port.
func IsSpent(questions int, answered bool, idle time.Duration) bool {
	return answered && questions <= 2 && idle >= spentAfter
}

// HasStoppedCalling reports whether a client's next SYN is overdue, given how long ago its first and its latest came.
// One that gives up sends nothing to say so. One that waits tries again after a second, and at most doubles that each time.
func HasStoppedCalling(sinceFirst, sinceLatest time.Duration) bool {
	return sinceLatest > sinceFirst-sinceLatest+CallerGrace
}
