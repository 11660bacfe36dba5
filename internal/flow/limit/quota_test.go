package limit

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var alice, bob = netip.MustParseAddr("100.64.0.2"), netip.MustParseAddr("100.64.0.3")

func TestAQuotaLeavesRoomBesideAGreedyClient(t *testing.T) {
	q := new(Quotas).Of(Flows, 3, 2)
	holds := map[netip.Addr][]*Hold{}
	release := func(client netip.Addr) {
		holds[client][0].Release()
		holds[client] = holds[client][1:]
	}
	take := func(client netip.Addr, want Outcome) {
		t.Helper()
		h := new(Hold)
		got := q.Take(h, Owner{Peer: client}, Ender(func() { t.Errorf("%s gave way", client) }))
		if got == Taken {
			holds[client] = append(holds[client], h)
		}
		if got != want {
			t.Fatalf("%s got outcome %d, want %d", client, got, want)
		}
	}
	take(alice, Taken)
	take(alice, Taken)
	take(alice, ShareFull)
	take(bob, Taken)
	take(bob, Full)
	take(alice, ShareFull)
	release(alice)
	take(bob, Taken)
	for _, client := range []netip.Addr{alice, bob, bob} {
		if q.Idle() {
			t.Fatal("it is idle while some is taken")
		}
		release(client)
	}
	if !q.Idle() {
		t.Error("it is not idle once all is given back")
	}
}

func TestNodesShareAQuota(t *testing.T) {
	var shared Quotas
	var taken atomic.Int32
	var nodes sync.WaitGroup
	for range 8 {
		nodes.Go(func() {
			for range 100 {
				if shared.Of(Flows, 50, 50).Take(new(Hold), Owner{Peer: alice}, Ender(func() {})) == Taken {
					taken.Add(1)
				}
			}
		})
	}
	nodes.Wait()
	if taken.Load() != 50 {
		t.Errorf("%d of 50 were taken", taken.Load())
	}
	var none *Quotas
	own := none.Of(Flows, 1, 1)
	if shared.Of(Dials, 1, 1).Take(new(Hold), Owner{Peer: alice}, Ender(func() {})) != Taken || none.Of(Flows, 1, 1) == own {
		t.Error("two resources share a Quota, or a nil Quotas shares one")
	}
}

func TestOnlyAnAnsweredQuestionIsSpent(t *testing.T) {
	for _, c := range []struct {
		questions int
		answered  bool
		idle      time.Duration
		want      bool
	}{
		{1, true, spentAfter, true},
		{2, true, spentAfter, true},
		{3, true, time.Hour, false},
		{1, false, time.Hour, false},
		{1, true, spentAfter - 1, false},
	} {
		if IsSpent(c.questions, c.answered, c.idle) != c.want {
			t.Errorf("%+v is misjudged", c)
		}
	}
}

func TestAStandstillBeginsAnewWithProgressOrASlowClient(t *testing.T) {
	var s Standstill
	start := time.Now()
	for _, step := range []struct {
		at       time.Duration
		progress int64
		heldUp   bool
		want     time.Duration
	}{{0, 0, false, 0}, {5, 0, false, 5}, {6, 1, false, 0}, {8, 1, false, 2}, {9, 1, true, 0}, {12, 1, false, 3}} {
		if got := s.Observe(start.Add(step.at), step.progress, step.heldUp); got != step.want {
			t.Errorf("%+v: got %v", step, got)
		}
	}
}
