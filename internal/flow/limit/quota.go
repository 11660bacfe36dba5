package limit

import (
	"net/netip"
	"sync"
)

// Outcome is the answer to Take.
type Outcome uint8

// The outcomes.
const (
	Taken Outcome = iota
	Full
	// ShareFull means that the client has all that one may.
	ShareFull
)

// Resource is what a Quota counts.
type Resource uint8

// The resources.
const (
	Flows Resource = iota
	Dials
	Sessions
	Pings
	Requests
	// Callers are the connections to the egress proxies.
	Callers
	resources
)

// Quotas has the Quotas that all nodes of a process share. The zero value is ready to use.
type Quotas struct {
	mu     sync.Mutex
	quotas [resources]*Quota
}

// Of returns the Quota of a resource: limit in all, of which one client may take share.
// The first call for a resource sets both. A nil Quotas shares nothing.
func (s *Quotas) Of(resource Resource, limit, share int) *Quota {
	if s == nil {
		s = new(Quotas)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.quotas[resource] == nil {
		s.quotas[resource] = &Quota{limit: limit, share: share, byClient: map[netip.Addr]int{}}
	}
	return s.quotas[resource]
}

// Quota is safe for concurrent use.
type Quota struct {
	limit, share int

	mu       sync.Mutex
	used     int
	byClient map[netip.Addr]int
}

// Take takes one, if there is room.
func (q *Quota) Take(client netip.Addr) Outcome {
	q.mu.Lock()
	defer q.mu.Unlock()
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
func (q *Quota) Idle() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.used == 0 && len(q.byClient) == 0
}

// Release gives back one that was taken.
func (q *Quota) Release(client netip.Addr) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used--
	q.byClient[client]--
	if q.byClient[client] == 0 {
		delete(q.byClient, client)
	}
}
