package limit

import "sync/atomic"

const (
	// leastStep keeps Owners that differ by a connection or two from taking each other's memory.
	leastStep = 128 << 10
	// mostEvicted bounds the Holders that one admission ends for their Owners' excess.
	mostEvicted = 32
)

// Charge is what one Holder has of a Budget: a fixed cost, and its buffers. The zero value has nothing.
// It must not be copied once it is admitted.
type Charge struct {
	hold Hold
	// budget is the process's, as seen by this Holder's buffers.
	budget Budget
	// bytes is how much it has now. The ledger learns of that only when memory is short, so a buffer takes no lock.
	bytes atomic.Int64
	// The ledger's lock guards these. cost is 0 unless it is admitted, and leaving is what it had when it was evicted.
	cost, leaving int64
}

// Admit takes what a new Holder costs apart from its buffers. If there is no room, those that are spent
// give way, and then those of whoever is furthest over its share.
func (b *Budget) Admit(c *Charge, owner Owner, holder Holder, cost int) bool {
	b.used.Add(int64(cost))
	fits := b.excess() <= 0 || b.reclaim(cost)
	b.ledger.mu.Lock()
	defer b.ledger.mu.Unlock()
	if !fits && !b.makeRoom(owner, int64(cost)) {
		b.used.Add(-int64(cost))
		return false
	}
	b.flows.Add(1)
	c.budget, c.cost = Budget{b.pool, c}, int64(cost)
	c.bytes.Store(c.cost)
	c.hold = Hold{ledger: &b.ledger, holder: holder, amount: c.cost, charge: c}
	b.ledger.add(&c.hold, owner)
	return true
}

// excess is how far the Budget is past the point at which newcomers need room to be made.
func (p *pool) excess() int64 {
	size := p.Size()
	return p.used.Load() - (size - size/keptForGrowth)
}

// makeRoom reports whether cost will soon be free. The ledger's lock must be held.
func (p *pool) makeRoom(newcomer Owner, cost int64) bool {
	var freed int64
	if p.ledger.searches.Due() {
		p.recount()
		freed = p.ledger.evictSpent(nil)
	}
	for range mostEvicted {
		if p.excess() <= p.leaving {
			return true
		}
		over := p.ledger.furthestOver(newcomer, nil, max(cost, leastStep))
		if over == nil {
			break
		}
		freed += over.newest.amount
		p.ledger.evict(over.newest)
	}
	return freed >= cost
}

// recount brings the buffers into the ledger, whose lock must be held.
func (p *pool) recount() {
	for h := range p.ledger.holds(nil) {
		bytes := h.charge.bytes.Load()
		p.ledger.count(h.account, bytes-h.amount)
		h.amount = bytes
	}
}

// IsOutweighed reports whether someone else would give way to owner, if the Budget were full.
func (b *Budget) IsOutweighed(owner Owner) bool {
	b.ledger.mu.Lock()
	defer b.ledger.mu.Unlock()
	if b.recounts.Due() {
		b.recount()
	}
	return b.ledger.furthestOver(owner, nil, leastStep) != nil
}

func (c *Charge) beginLeaving() {
	c.leaving = c.hold.amount
	c.budget.leaving += c.leaving
}

// Budget returns the one from which the Holder's buffers are to be opened, so that they count as its own.
func (c *Charge) Budget() *Budget { return &c.budget }

// MoveTo makes the Charge count against another app.
func (c *Charge) MoveTo(app string) { c.hold.MoveTo(app) }

// Release gives the fixed cost back, if that was taken. Each buffer is closed by itself.
func (c *Charge) Release() {
	p := c.budget.pool
	if p == nil {
		return
	}
	p.ledger.mu.Lock()
	defer p.ledger.mu.Unlock()
	if c.cost == 0 {
		return
	}
	p.ledger.remove(&c.hold)
	p.flows.Add(-1)
	p.used.Add(-c.cost)
	p.leaving -= c.leaving
	c.cost, c.leaving = 0, 0
}
