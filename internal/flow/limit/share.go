package limit

import (
	"net/netip"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// Owner says whose shares something counts against.
type Owner struct {
	// App is a node that an app has to itself, or a namespace on a node that is shared.
	App  string
	Peer netip.Addr
	// Target, if set, is what a dial waits for. It has a share too, so that one app's backends do not share a fate.
	Target netip.AddrPort
}

// Holder is a flow, a request or whatever else has taken some of a shared thing.
type Holder interface {
	// GiveWay ends the Holder, whose room has gone to another. It runs on a goroutine
	// of its own, perhaps more than once, and perhaps after the Holder has ended.
	GiveWay()
	// IsSpent reports whether nobody is likely to miss the Holder. It must not block, or call this package.
	IsSpent() bool
}

// Ender is a Holder that is never spent, and gives way by being called.
type Ender func()

// GiveWay calls e.
func (e Ender) GiveWay() { e() }

// IsSpent is always false.
func (Ender) IsSpent() bool { return false }

// Hold is one Holder's place in a Quota. The zero value holds nothing. It must not be copied while it holds something.
type Hold struct {
	ledger *ledger
	// The ledger's lock guards the rest. account is nil once the place is lost or given back.
	account      *account
	older, newer *Hold
	holder       Holder
	amount       int64
	// charge is nil in a Quota.
	charge *Charge
}

// Release gives the place back. It does nothing if there is none.
func (h *Hold) Release() {
	if l := h.ledger; l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.remove(h)
	}
}

// MoveTo makes the place count against another app.
func (h *Hold) MoveTo(app string) {
	l := h.ledger
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if h.account == nil || h.account.owner.App == app {
		return
	}
	owner := h.account.owner
	owner.App = app
	l.remove(h)
	l.add(h, owner)
}

// party is what one app, peer or target holds in all.
type party struct {
	used     int64
	accounts int
	// searches is for a peer that has all that one may.
	searches Evictions
}

// parties keeps the records of those that have left for the next, so that a request allocates none.
type parties[K comparable] struct {
	byKey map[K]*party
	spare []*party
}

const mostSpare = 64

// takeSpare returns a value from spare, or a new one.
func takeSpare[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	taken := (*spare)[last]
	*spare = (*spare)[:last]
	return taken
}

func keepSpare[T any](spare *[]*T, value *T) {
	if len(*spare) < mostSpare {
		*value = *new(T)
		*spare = append(*spare, value)
	}
}

func (ps *parties[K]) join(key K) *party {
	p := ps.byKey[key]
	if p == nil {
		if ps.byKey == nil {
			ps.byKey = map[K]*party{}
		}
		p = takeSpare(&ps.spare)
		ps.byKey[key] = p
	}
	p.accounts++
	return p
}

func (ps *parties[K]) leave(key K, p *party) {
	p.accounts--
	if p.accounts == 0 {
		delete(ps.byKey, key)
		keepSpare(&ps.spare, p)
	}
}

func (ps *parties[K]) used(key K) int64 {
	if p := ps.byKey[key]; p != nil {
		return p.used
	}
	return 0
}

// account has the Holds of one Owner. Its target is nil if the Owner has none.
type account struct {
	owner             Owner
	app, peer, target *party
	oldest, newest    *Hold
}

func (a *account) weight() int64 {
	if a.target == nil {
		return a.app.used + a.peer.used
	}
	return a.app.used + a.peer.used + a.target.used
}

// ledger knows who holds one shared thing, and who must give way when it runs out.
//
// An Owner's weight is what its app holds in all, plus what its peer does, and the heaviest gives way.
// Some Owner always weighs at least an equal part for each app plus an equal part for each peer.
// So one whose app and peer are both under those parts is always served, and never gives way.
type ledger struct {
	mu       sync.Mutex
	used     int64
	accounts map[Owner]*account
	spare    []*account
	apps     parties[string]
	peers    parties[netip.Addr]
	targets  parties[netip.AddrPort]
	searches Evictions
}

// add needs the lock, as do all the methods of a ledger.
func (l *ledger) add(h *Hold, owner Owner) {
	a := l.accounts[owner]
	if a == nil {
		a = l.open(owner)
	}
	h.account, h.older, h.newer = a, a.newest, nil
	if a.newest == nil {
		a.oldest = h
	} else {
		a.newest.newer = h
	}
	a.newest = h
	l.count(a, h.amount)
}

func (l *ledger) open(owner Owner) *account {
	a := takeSpare(&l.spare)
	a.owner, a.app, a.peer = owner, l.apps.join(owner.App), l.peers.join(owner.Peer)
	if owner.Target.IsValid() {
		a.target = l.targets.join(owner.Target)
	}
	if l.accounts == nil {
		l.accounts = map[Owner]*account{}
	}
	l.accounts[owner] = a
	return a
}

func (l *ledger) count(a *account, amount int64) {
	l.used += amount
	a.app.used += amount
	a.peer.used += amount
	if a.target != nil {
		a.target.used += amount
	}
}

func (l *ledger) remove(h *Hold) {
	a := h.account
	if a == nil {
		return
	}
	if h.older == nil {
		a.oldest = h.newer
	} else {
		h.older.newer = h.newer
	}
	if h.newer == nil {
		a.newest = h.older
	} else {
		h.newer.older = h.older
	}
	h.account, h.older, h.newer = nil, nil, nil
	l.count(a, -h.amount)
	if a.oldest != nil {
		return
	}
	delete(l.accounts, a.owner)
	l.apps.leave(a.owner.App, a.app)
	l.peers.leave(a.owner.Peer, a.peer)
	if a.target != nil {
		l.targets.leave(a.owner.Target, a.target)
	}
	keepSpare(&l.spare, a)
}

// evict takes the place at once. The Holder hears of it later, since the caller may hold the locks that it needs.
func (l *ledger) evict(h *Hold) {
	l.remove(h)
	if h.charge != nil {
		h.charge.beginLeaving()
	}
	go contain.Run(h.holder.GiveWay, nil)
}

// holds yields those of one peer, or all if peer is nil. The one that it yields may be removed.
func (l *ledger) holds(peer *party) func(yield func(*Hold) bool) {
	return func(yield func(*Hold) bool) {
		for _, a := range l.accounts {
			if peer != nil && a.peer != peer {
				continue
			}
			for h := a.oldest; h != nil; {
				next := h.newer
				if !yield(h) {
					return
				}
				h = next
			}
		}
	}
}

// evictSpent returns how much it has freed.
func (l *ledger) evictSpent(peer *party) (freed int64) {
	for h := range l.holds(peer) {
		if h.holder.IsSpent() {
			freed += h.amount
			l.evict(h)
		}
	}
	return freed
}

// furthestOver returns the account that should give way to newcomer, or nil. It looks at those of one peer,
// or at all if peer is nil. Passing step from one to the other must leave them more equal, or two would take turns.
func (l *ledger) furthestOver(newcomer Owner, peer *party, step int64) (found *account) {
	own := l.apps.used(newcomer.App) + l.peers.used(newcomer.Peer) + l.targets.used(newcomer.Target)
	heaviest := own
	for _, a := range l.accounts {
		weight := a.weight()
		if weight > heaviest && (peer == nil || a.peer == peer) && weight-own > step*differences(a.owner, newcomer) {
			found, heaviest = a, weight
		}
	}
	return found
}

func differences(a, b Owner) (count int64) {
	for _, differs := range [...]bool{a.App != b.App, a.Peer != b.Peer, a.Target != b.Target} {
		if differs {
			count++
		}
	}
	return count
}

// evictionInterval is how often all Holders may be looked at.
const evictionInterval = 100 * time.Millisecond

// Evictions spaces the searches for what is spent. The zero value is ready to use.
type Evictions struct{ last time.Time }

// Due reports whether it is time for a search, which it then counts as made.
func (e *Evictions) Due() bool {
	if time.Since(e.last) < evictionInterval {
		return false
	}
	e.last = time.Now()
	return true
}
