package limit

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// holder notes whether it was told to give way.
type holder struct {
	owner          Owner
	hold           Hold
	charge         Charge
	spent, gaveWay atomic.Bool
}

func (h *holder) GiveWay()      { h.gaveWay.Store(true) }
func (h *holder) IsSpent() bool { return h.spent.Load() }

func peer(number int) netip.Addr {
	return netip.AddrFrom4([4]byte{100, 64, byte(number >> 8), byte(number)})
}

// take returns nil for a refusal.
func take(q *Quota, owner Owner) *holder {
	h := &holder{owner: owner}
	if q.Take(&h.hold, owner, h) != Taken {
		return nil
	}
	return h
}

func takeAll(q *Quota, owner Owner) (all []*holder) {
	for h := take(q, owner); h != nil; h = take(q, owner) {
		all = append(all, h)
	}
	return all
}

// losers is for a synctest bubble.
func losers(all []*holder) []*holder {
	synctest.Wait()
	return slices.DeleteFunc(slices.Clone(all), func(h *holder) bool { return !h.gaveWay.Load() })
}

func TestWhoeverIsFurthestOverGivesWay(t *testing.T) {
	innocent := Owner{App: "shop", Peer: alice}
	for name, greedy := range map[string]func(i int) Owner{
		"another peer of the app":      func(int) Owner { return Owner{App: "shop", Peer: bob} },
		"another app of the peer":      func(int) Owner { return Owner{App: "blog", Peer: alice} },
		"one app with many peers":      func(i int) Owner { return Owner{App: "blog", Peer: peer(100 + i)} },
		"one peer on many apps":        func(i int) Owner { return Owner{App: fmt.Sprint(i), Peer: bob} },
		"one app with many targets":    func(i int) Owner { return Owner{"blog", alice, netip.AddrPortFrom(bob, uint16(i))} },
		"one target of the app itself": func(int) Owner { return Owner{"shop", alice, netip.AddrPortFrom(bob, 80)} },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const limit, wanted = 100, 20
				q := NewQuota(limit, limit)
				var others, own []*holder
				for i := range limit {
					others = append(others, take(q, greedy(i)))
				}
				if slices.Contains(others, nil) {
					t.Fatal("alone, it could not take everything")
				}
				for i := range wanted {
					own = append(own, take(q, innocent))
					take(q, greedy(limit+i))
				}
				if slices.Contains(own, nil) || len(losers(own)) > 0 || len(losers(others)) < wanted || q.Used() != limit {
					t.Errorf("the innocent was refused or lost some, or %d are taken", q.Used())
				}
			})
		})
	}
}

func TestTwoGreedyOwnersSettleOnHalves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := NewQuota(101, 101)
		first, second := takeAll(q, Owner{App: "a", Peer: alice}), takeAll(q, Owner{App: "b", Peer: bob})
		if len(second) != 50 || !slices.Equal(losers(first), first[51:]) || take(q, first[0].owner) != nil {
			t.Errorf("the second got %d, and the first lost %d", len(second), len(losers(first)))
		}
	})
}

func TestAPeerAtItsMostTakesOnlyFromItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := new(Quotas).Of(Sessions, 100, 10)
		others, own := takeAll(q, Owner{App: "dns", Peer: bob}), takeAll(q, Owner{App: "dns", Peer: alice})
		others[0].spent.Store(true)
		time.Sleep(evictionInterval)
		if take(q, Owner{App: "game", Peer: alice}) == nil || len(losers(others)) > 0 || !slices.Equal(losers(own), own[:1]) {
			t.Error("its oldest session did not give way, or not that alone")
		}
	})
}

func TestWhatIsSpentGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := NewQuota(10, 10)
		spent := take(q, Owner{App: "a", Peer: alice})
		greedy := takeAll(q, Owner{App: "b", Peer: bob})
		spent.spent.Store(true)
		time.Sleep(evictionInterval)
		if take(q, greedy[0].owner) == nil || len(losers(greedy)) > 0 || !spent.gaveWay.Load() {
			t.Error("it did not give way")
		}
	})
}

// The model counts afresh at each step, from the Holders that are left.
func TestOneUnderItsSharesIsServedAndLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, apps, peers = 120, 4, 5
		q, random := NewQuota(limit, limit), rand.New(rand.NewPCG(24, 0))
		var live []*holder
		isUnder := func(o Owner, margin int) bool {
			app, peer := margin, margin
			for _, h := range live {
				if h.owner.App == o.App {
					app++
				}
				if h.owner.Peer == o.Peer {
					peer++
				}
			}
			return app < limit/apps && peer < limit/peers
		}
		skewed := func(n int) int { return min(random.IntN(n), random.IntN(n)) }
		evictions := 0
		for step := range 5000 {
			owner := Owner{App: fmt.Sprint((skewed(apps) + step/500) % apps), Peer: peer((skewed(peers) + step/700) % peers)}
			h := take(q, owner)
			if h == nil && isUnder(owner, 1) {
				t.Fatalf("step %d: %v was refused", step, owner)
			}
			for _, loser := range losers(live) {
				evictions++
				if isUnder(loser.owner, 0) {
					t.Fatalf("step %d: %v gave way", step, loser.owner)
				}
			}
			live = slices.DeleteFunc(append(live, h), func(h *holder) bool { return h == nil || h.gaveWay.Load() })
			switch i := random.IntN(len(live)); random.IntN(8) {
			case 0, 1:
				live[i].hold.Release()
				live = slices.Delete(live, i, i+1)
			case 2:
				live[i].owner.App = owner.App
				live[i].hold.MoveTo(owner.App)
			}
			if q.Used() != len(live) || len(live) > limit {
				t.Fatalf("step %d: %d are counted, and %d are left", step, q.Used(), len(live))
			}
		}
		for _, h := range live {
			h.hold.Release()
		}
		if !q.Idle() || evictions == 0 {
			t.Errorf("something is remembered, or there were %d evictions", evictions)
		}
	})
}

func TestBuffersCountAgainstTheirOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cost = 16 << 10
		b := NewBudget(limit)
		charge := func(owner Owner) *holder {
			h := &holder{owner: owner}
			if !b.Admit(&h.charge, owner, h, cost) {
				t.Fatalf("%v was refused", owner)
			}
			return h
		}
		stalled := charge(Owner{App: "a", Peer: alice})
		var many []*holder
		for range 100 {
			many = append(many, charge(Owner{App: "b", Peer: bob}))
		}
		buffer := stalled.charge.Budget().Open(0, 0)
		buffer.Set(int(b.Size() - b.Used()))
		many = append(many, charge(many[0].owner), charge(many[0].owner))
		if len(losers(many)) > 0 || !stalled.gaveWay.Load() {
			t.Error("the one flow with the large buffer did not give way")
		}
		buffer.Close()
		for _, h := range append(many, stalled) {
			h.charge.Release()
		}
		if b.Used() != 0 || b.leaving != 0 || len(b.ledger.accounts) != 0 {
			t.Errorf("%d bytes are used, and %d leaving", b.Used(), b.leaving)
		}
	})
}

func TestTakingAllocatesNothing(t *testing.T) {
	q, b, h := NewQuota(1, 1), NewBudget(limit), new(holder)
	owner := Owner{"shop", alice, netip.AddrPortFrom(bob, 80)}
	allocs := testing.AllocsPerRun(100, func() {
		q.Take(&h.hold, owner, h)
		b.Admit(&h.charge, owner, h, 1)
		h.hold.Release()
		h.charge.Release()
	})
	if allocs > 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func TestAClientThatRepeatsItsSYNIsStillCalling(t *testing.T) {
	latest := time.Duration(0)
	for _, next := range []time.Duration{time.Second, 3 * time.Second, 7 * time.Second, 15 * time.Second} {
		if HasStoppedCalling(next, next-latest) || !HasStoppedCalling(next+time.Second, next+time.Second-latest) {
			t.Errorf("the SYN that is due at %v is misjudged", next)
		}
		latest = next
	}
}
