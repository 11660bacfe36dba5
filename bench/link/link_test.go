package link

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const (
	ms = time.Millisecond
	// size takes 1 ms at 10 Mb/s.
	size = 1250
)

func TestBurstIsSpacedAndItsTailDropped(t *testing.T) {
	l := New(Path{Rate: 10, Queue: 5 * ms, RoundTrip: 40 * ms}, 1)
	for i := range 10 {
		wantArrival, wantFate := time.Duration(21+i)*ms, OnTime
		if i > 5 {
			wantArrival, wantFate = 0, Dropped
		}
		arrival, fate := l.Send(0, size)
		if arrival != wantArrival || fate != wantFate {
			t.Errorf("packet %d: arrival %v and fate %v, want %v and %v", i, arrival, fate, wantArrival, wantFate)
		}
	}
	if c := l.Counts(); c.DroppedPercent() != 40 || c.MeanQueueing() != 2.5 {
		t.Errorf("%v%% were dropped and the rest waited %v ms, want 40 and 2.5", c.DroppedPercent(), c.MeanQueueing())
	}
}

func TestIdleTimeEarnsNoBurst(t *testing.T) {
	l := New(Path{Rate: 10, Queue: 5 * ms}, 1)
	l.Send(0, size)
	first, _ := l.Send(time.Second, size)
	second, _ := l.Send(time.Second, size)
	if first != time.Second+ms || second != time.Second+2*ms {
		t.Errorf("they arrived at %v and %v", first, second)
	}
}

// The model steps through time, and sends one byte in each step.
func TestQueueAgreesWithAByteByByteModel(t *testing.T) {
	const step, room = time.Microsecond, 4000
	l := New(Path{Rate: 8, Queue: room * step}, 1)
	random := rand.New(rand.NewPCG(2, 0))
	backlog := 0
	for now := time.Duration(0); now < 2*time.Second; now += step {
		backlog = max(backlog-1, 0)
		if random.IntN(700) != 0 {
			continue
		}
		bytes := 60 + random.IntN(1400)
		wantArrival, wantFate := time.Duration(0), Dropped
		if backlog <= room {
			backlog += bytes
			wantArrival, wantFate = now+time.Duration(backlog)*step, OnTime
		}
		arrival, fate := l.Send(now, bytes)
		if arrival != wantArrival || fate != wantFate {
			t.Fatalf("at %v: arrival %v and fate %v, want %v and %v", now, arrival, fate, wantArrival, wantFate)
		}
	}
	if dropped := l.Counts().DroppedPercent(); dropped < 5 || dropped > 50 {
		t.Errorf("%v%% were dropped, so one of the outcomes was hardly tested", dropped)
	}
}

func TestSharesOfLossAndReordering(t *testing.T) {
	const packets = 200_000
	l := New(Path{RoundTrip: 10 * ms, Loss: 0.01, Reordered: 0.03, Lateness: 2 * ms}, 1)
	delays := map[Fate]time.Duration{OnTime: 5 * ms, Late: 7 * ms}
	seen := map[Fate]int{}
	for i := range packets {
		now := time.Duration(i) * ms
		arrival, fate := l.Send(now, size)
		seen[fate]++
		if fate != Lost && arrival-now != delays[fate] {
			t.Fatalf("a packet of fate %v took %v", fate, arrival-now)
		}
	}
	for fate, want := range map[Fate]float64{Lost: 0.01, Late: 0.03} {
		if got := float64(seen[fate]) / packets; math.Abs(got/want-1) > 0.1 {
			t.Errorf("a share of %v had fate %v, want %v", got, fate, want)
		}
	}
	if got, want := l.Counts(), (Counts{Offered: packets, Lost: seen[Lost]}); got != want {
		t.Errorf("the counts are %+v, want %+v", got, want)
	}
}

func TestJitterKeepsOrder(t *testing.T) {
	l := New(Path{RoundTrip: 20 * ms, Jitter: 2 * ms}, 1)
	var last time.Duration
	least, most := time.Hour, time.Duration(0)
	for now := ms; now < time.Second; now += ms {
		arrival, _ := l.Send(now, size)
		if arrival < last {
			t.Fatalf("the packet of %v overtook the one before", now)
		}
		last, least, most = arrival, min(least, arrival-now), max(most, arrival-now)
	}
	if least < 8*ms || least > 9*ms || most < 11*ms || most > 12*ms {
		t.Errorf("the delays range from %v to %v, want about 8 to 12 ms", least, most)
	}
}
