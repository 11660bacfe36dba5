package limit

import "sync"

// Outcome is the answer to Take.
type Outcome uint8

// The outcomes.
const (
	Taken Outcome = iota
	Full
	// ShareFull means that the peer has all that one may.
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

// Of returns the Quota of a resource: limit in all, of which one peer may take most.
// The first call for a resource sets both. A nil Quotas shares nothing.
func (s *Quotas) Of(resource Resource, limit, most int) *Quota {
	if s == nil {
		s = new(Quotas)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.quotas[resource] == nil {
		s.quotas[resource] = NewQuota(limit, most)
		s.quotas[resource].oldestFirst = resource == Dials || resource == Sessions
	}
	return s.quotas[resource]
}

// Quota is safe for concurrent use.
type Quota struct {
	limit, mostPerPeer int64
	// oldestFirst is for what is worth less as it ages. Otherwise an Owner loses its newest, and keeps those that have lasted.
	oldestFirst bool
	ledger      ledger
}

// NewQuota returns one of limit in all, of which one peer may take most.
func NewQuota(limit, most int) *Quota { return &Quota{limit: int64(limit), mostPerPeer: int64(most)} }

// Take takes one. If there is no room, those that are spent give way, or else one of whoever is furthest
// over its share. A peer that has all that it may can only take from itself, for another app or target.
func (q *Quota) Take(h *Hold, owner Owner, holder Holder) Outcome {
	q.ledger.mu.Lock()
	defer q.ledger.mu.Unlock()
	outcome := q.room(owner)
	if outcome != Taken && !q.makeRoom(owner, outcome) {
		return outcome
	}
	*h = Hold{ledger: &q.ledger, holder: holder, amount: 1}
	q.ledger.add(h, owner)
	return Taken
}

// Room returns what Take would, if nobody gave way.
func (q *Quota) Room(owner Owner) Outcome {
	q.ledger.mu.Lock()
	defer q.ledger.mu.Unlock()
	return q.room(owner)
}

func (q *Quota) room(owner Owner) Outcome {
	switch {
	case q.ledger.peers.used(owner.Peer) >= q.mostPerPeer:
		return ShareFull
	case q.ledger.used >= q.limit:
		return Full
	}
	return Taken
}

func (q *Quota) makeRoom(newcomer Owner, lack Outcome) bool {
	var peer *party
	searches := &q.ledger.searches
	if lack == ShareFull {
		peer = q.ledger.peers.byKey[newcomer.Peer]
		if peer == nil { // a peer may have none at all
			return false
		}
		searches = &peer.searches
	}
	if searches.Due() && q.ledger.evictSpent(peer) > 0 {
		return true
	}
	over := q.ledger.furthestOver(newcomer, peer, 1)
	switch {
	case over == nil:
		return false
	case q.oldestFirst:
		q.ledger.evict(over.oldest)
	default:
		q.ledger.evict(over.newest)
	}
	return true
}

// Used is how many are taken.
func (q *Quota) Used() int {
	q.ledger.mu.Lock()
	defer q.ledger.mu.Unlock()
	return int(q.ledger.used)
}

// Idle reports whether nothing is taken, and nobody is remembered.
func (q *Quota) Idle() bool {
	l := &q.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.used == 0 && len(l.accounts)+len(l.apps.byKey)+len(l.peers.byKey)+len(l.targets.byKey) == 0
}
