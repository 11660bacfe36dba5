// Package limit bounds what flows may take. A [Quota] counts one resource, overall and for each peer.
//
// A [Budget] shares the process's memory among the flows and their buffers, those in
// the kernel included. As it fills, buffers get smaller, and only then are flows refused.
//
// In both, each app and each peer has a share. A share is not a reservation: anyone may take what is free.
// When nothing is, whoever is furthest over gives way, on any node.
//
// It only counts. Each owner of a buffer keeps that buffer within its [Allowance].
package limit

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// program is what the process needs with no flow open, WireGuard's packets included.
	program = 56 << 20

	// Each of these divides the budget.
	// keptForGrowth is refused to new flows, so that the open ones can go on moving.
	keptForGrowth = 64
	// keptForFlows is theirs whatever is set aside.
	keptForFlows = 8
	// quickGrowth is what buffers may add, all together, without having to wait for it.
	quickGrowth = 16
	// startingShare is divided by the number of flows for the size of a new buffer.
	// What the earlier flows got adds up, and a stalled one cannot give it back.
	startingShare = 256

	// doublingTime paces the growth past quickGrowth. A flow that is about to stall has
	// done so before it gets much, which leaves the rest to those that keep moving.
	doublingTime = 250 * time.Millisecond
	// restAfter is the pause that makes a buffer start that climb again.
	restAfter = 2 * time.Second
)

// Budget is safe for concurrent use.
type Budget struct {
	*pool
	// charge, if set, is whose buffers are opened from this Budget.
	charge *Charge
}

// pool is the memory that a process's Budget and those of its Charges have in common.
type pool struct {
	// whole is the size before anything is set aside.
	whole int64
	aside atomic.Int64
	// used includes grown, which is how far buffers are above their starting sizes.
	used, grown, flows atomic.Int64

	ledger ledger
	// The ledger's lock guards these. leaving is what has been evicted, and is yet to be given back.
	leaving  int64
	recounts Evictions

	mu sync.Mutex
	// reclaimers is replaced, and never changed.
	reclaimers []*reclaimer
}

type reclaimer func(bytes int) bool

// NewBudget returns the Budget of a process that may use memoryLimit bytes.
func NewBudget(memoryLimit int64) *Budget { return &Budget{pool: &pool{whole: SizeUnder(memoryLimit)}} }

// SizeUnder returns the size of a new Budget.
func SizeUnder(memoryLimit int64) int64 {
	return max(memoryLimit-max(program, memoryLimit/5), memoryLimit/4)
}

// Unlimited returns a Budget that never runs short.
func Unlimited() *Budget { return NewBudget(math.MaxInt64 / 2) }

// SetAside says how many bytes are needed for something other than flows. It replaces the last such word.
func (b *Budget) SetAside(bytes int64) { b.aside.Store(bytes) }

// Size is how many bytes there are to share.
func (p *pool) Size() int64 { return max(p.whole-p.aside.Load(), p.whole/keptForFlows) }

// Used is how many of them are held or promised.
func (b *Budget) Used() int64 { return b.used.Load() }

func (b *Budget) add(bytes int) {
	b.used.Add(int64(bytes))
	if b.charge != nil {
		b.charge.bytes.Add(int64(bytes))
	}
}

// ReclaimWith adds a first resort for an Admit that finds no room, until remove is called. It must not block, and
// reports whether it has ended flows that will soon give back so many bytes.
func (b *Budget) ReclaimWith(reclaim func(bytes int) bool) (remove func()) {
	added := new(reclaimer(reclaim))
	b.mu.Lock()
	defer b.mu.Unlock()
	b.reclaimers = append(slices.Clip(b.reclaimers), added)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.reclaimers = slices.DeleteFunc(slices.Clone(b.reclaimers), func(r *reclaimer) bool { return r == added })
	}
}

func (b *Budget) reclaim(bytes int) bool {
	b.mu.Lock()
	reclaimers := b.reclaimers
	b.mu.Unlock()
	for _, reclaim := range reclaimers {
		madeRoom := (*reclaim)(bytes)
		if madeRoom {
			return true
		}
	}
	return false
}

// Allowance is the size of one buffer. It is not safe for concurrent use.
type Allowance struct {
	budget             *Budget
	least, start, size int
	// climbing is when the buffer began to ask for more, and asked when it last did.
	climbing, asked time.Time
}

// Open returns the Allowance of a new buffer. It starts at usual, or lower among many
// flows, and is never under least.
func (b *Budget) Open(least, usual int) Allowance {
	share := b.Size() / startingShare / max(b.flows.Load(), 1)
	start := max(least, int(min(int64(usual), share, b.free()/2)))
	b.add(start)
	return Allowance{budget: b, least: least, start: start, size: start}
}

func (b *Budget) free() int64 { return b.Size() - b.used.Load() }

// Size is what the buffer is charged for.
func (a *Allowance) Size() int { return a.size }

// Start is the size that the buffer was opened with.
func (a *Allowance) Start() int { return a.start }

// Permit returns how much of want the buffer may have now, and changes no charge. When
// memory is short, that can be less than its Size.
func (a *Allowance) Permit(want int, now time.Time) int {
	if want <= a.start {
		return max(want, a.least)
	}
	if now.Sub(a.asked) > restAfter {
		a.climbing = now
	}
	a.asked = now
	const mostDoublings = 16
	b := a.budget
	earned := int64(a.start) << min(now.Sub(a.climbing)/doublingTime, mostDoublings)
	quick := int64(a.size) + max(0, b.Size()/quickGrowth-b.grown.Load())/2
	halfOfTheRest := (int64(a.size) + b.free()) / 2
	return max(a.start, int(min(int64(want), max(earned, quick), halfOfTheRest)))
}

// Set charges for size bytes, which the buffer holds or has promised to take.
func (a *Allowance) Set(size int) {
	size = max(size, a.least)
	if size == a.size {
		return
	}
	a.budget.add(size - a.size)
	a.budget.grown.Add(int64(max(size, a.start) - max(a.size, a.start)))
	a.size = size
}

// Close gives everything back. It may be called again.
func (a *Allowance) Close() {
	a.least = 0
	a.Set(0)
}
