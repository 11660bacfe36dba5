package limit

import (
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

const limit = 256 << 20

// admit returns nil if there is no room. All that it admits have one Owner.
func admit(b *Budget, cost int) *Charge {
	c := new(Charge)
	if !b.Admit(c, Owner{}, Ender(func() {}), cost) {
		return nil
	}
	return c
}

func TestSizeLeavesRoomForTheProgram(t *testing.T) {
	for _, limit := range []int64{1 << 20, 64 << 20, 256 << 20, 64 << 30} {
		if size := NewBudget(limit).Size(); size < limit/4 || size > limit-limit/5 {
			t.Errorf("a limit of %d gives %d", limit, size)
		}
	}
}

func TestBuffersShrinkBeforeFlowsAreRefused(t *testing.T) {
	const cost, least, usual = 28 << 10, 16 << 10, 256 << 10
	b := NewBudget(limit)
	var sizes []int
	var charges []*Charge
	for c := admit(b, cost); c != nil; c = admit(b, cost) {
		charges = append(charges, c)
		a := b.Open(least, usual)
		sizes = append(sizes, a.Size())
	}
	if len(sizes) < 4000 || sizes[0] != usual || sizes[len(sizes)/2] != least {
		t.Errorf("%d flows fit; the first got %d, and the middle one %d", len(sizes), sizes[0], sizes[len(sizes)/2])
	}
	if b.Used() >= b.Size() {
		t.Errorf("%d of %d is used, which leaves nothing to grow into", b.Used(), b.Size())
	}
	charges[0].Release()
	charges[1].Release()
	if admit(b, cost) == nil {
		t.Error("the room of flows that left was not given to another")
	}
}

func TestGrowthIsQuickOnlyForTheFirst(t *testing.T) {
	const start, want = 8 << 10, 1 << 20
	b, now := NewBudget(limit), time.Now()
	quick := 0
	for range 1000 {
		a := b.Open(start, start)
		a.Set(a.Permit(want, now))
		if a.Size() == want {
			quick++
		}
	}
	if quick == 0 || b.Used() > 1000*start+b.Size()/quickGrowth {
		t.Fatalf("%d buffers grew at once, and %d is used", quick, b.Used())
	}

	late := b.Open(start, start)
	for doublings := range 8 {
		if got := late.Permit(want, now); got < start<<doublings || got > start<<doublings+1 {
			t.Errorf("after %d doublings it may have %d", doublings, got)
		}
		now = now.Add(doublingTime)
	}
	if got := late.Permit(want, now.Add(restAfter)); got > start+1 {
		t.Errorf("after a rest it may have %d", got)
	}
}

func TestGrownBufferIsAskedToShrinkWhenMemoryIsShort(t *testing.T) {
	b, now := NewBudget(limit), time.Now()
	a := b.Open(8<<10, 8<<10)
	a.Set(32 << 20)
	for admit(b, 28<<10) != nil {
	}
	if got := a.Permit(a.Size(), now); got >= a.Size() || got < a.Start() {
		t.Errorf("a buffer of %d may have %d", a.Size(), got)
	}
}

func TestEverythingIsGivenBack(t *testing.T) {
	const cost = 28 << 10
	b := NewBudget(limit)
	var flows sync.WaitGroup
	for seed := range uint64(8) {
		flows.Go(func() {
			random, now := rand.New(rand.NewPCG(seed, 0)), time.Now()
			for range 200 {
				c := admit(b, cost)
				if c == nil {
					continue
				}
				a := c.Budget().Open(random.IntN(16<<10), 128<<10)
				for range 20 {
					now = now.Add(time.Duration(random.IntN(1000)) * time.Millisecond)
					a.Set(a.Permit(random.IntN(16<<20), now))
				}
				a.Close()
				a.Close()
				c.Release()
				c.Release()
			}
		})
	}
	flows.Wait()
	if b.Used() != 0 || b.grown.Load() != 0 || b.flows.Load() != 0 {
		t.Errorf("%d used, %d grown and %d flows are left", b.Used(), b.grown.Load(), b.flows.Load())
	}
}
