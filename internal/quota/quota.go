// Package quota counts one kind of resource, overall and for each client.
package quota

import "net/netip"

// Outcome is the answer to Take.
type Outcome uint8

// The outcomes.
const (
	Taken Outcome = iota
	Full
	// ShareFull means that the client has all that one may.
	ShareFull
)

// Quota is not safe for concurrent use.
type Quota struct {
	limit, share, used int
	byClient           map[netip.Addr]int
}

// New returns a Quota of limit, of which one client may take share.
func New(limit, share int) Quota {
	return Quota{limit: limit, share: share, byClient: map[netip.Addr]int{}}
}

// Take takes one, if there is room.
func (q *Quota) Take(client netip.Addr) Outcome {
	switch {
	case q.byClient[client] >= q.share:
		return ShareFull
	case q.used >= q.limit:
		return Full
	}
	q.used++
	q.byClient[client]++
	return Taken
}

// Idle reports whether nothing is taken, and no client is remembered.
func (q *Quota) Idle() bool { return q.used == 0 && len(q.byClient) == 0 }

// Release gives back one that was taken.
func (q *Quota) Release(client netip.Addr) {
	q.used--
	q.byClient[client]--
	if q.byClient[client] == 0 {
		delete(q.byClient, client)
	}
}
