package sender

import (
	"math/rand/v2"
	"testing"
	"time"
)

const endless = 1 << 40

// The shares are of what the path could carry in the first six seconds, startup included.
func TestPathsAreFilledAndNotFlooded(t *testing.T) {
	for _, c := range []struct {
		path           path
		share, dropped float64
		queueing       time.Duration
	}{
		{path{megabits: 100, rtt: 40 * ms, queue: 40 * ms}, 0.93, 0.01, 10 * ms},
		{path{megabits: 100, rtt: 40 * ms, queue: 5 * ms}, 0.88, 0.03, 2 * ms},
		{path{megabits: 30, rtt: 30 * ms, queue: 400 * ms}, 0.95, 0, 10 * ms},
		{path{megabits: 100, rtt: 40 * ms, queue: 40 * ms, loss: 0.01}, 0.9, 0.01, 10 * ms},
		{path{megabits: 100, rtt: 40 * ms, queue: 40 * ms, loss: 0.05}, 0.85, 0.01, 10 * ms},
		{path{megabits: 100, rtt: 40 * ms, queue: 40 * ms, late: 0.01, lateBy: 2 * ms}, 0.93, 0.01, 10 * ms},
		{path{megabits: 100, rtt: 150 * ms, queue: 100 * ms, loss: 0.0005}, 0.72, 0.05, 50 * ms},
		{path{megabits: 20, rtt: 30 * ms, queue: 100 * ms, policed: true}, 0.9, 0.2, 0},
		{path{megabits: 353, rtt: 5 * ms, queue: 2 * ms, loss: 0.00045}, 0.95, 0.01, 2 * ms},
		{path{megabits: 100, rtt: 5 * ms, queue: 20 * ms, policed: true}, 0.9, 0.2, 0},
		{path{megabits: 100, rtt: 2 * ms, queue: 20 * ms, policed: true}, 0.9, 0.12, 0},
	} {
		w := newWorld(t, c.path, 1)
		conn := w.connect(peer{})
		conn.write(endless)
		if share := conn.share(6 * time.Second); share < c.share || w.dropShare() > c.dropped || w.meanQueueing() > c.queueing {
			t.Errorf("%v: got %.2f of it, with %.3f dropped and %v of queueing", c.path, share, w.dropShare(), w.meanQueueing())
		}
	}
}

func TestRandomPathsAreFilled(t *testing.T) {
	for seed := range uint64(40) {
		p := drawPath(rand.New(rand.NewPCG(seed, 2)))
		// The queue holds a few packets, the simulation stays short, and the order is roughly kept.
		p.megabits, p.loss, p.lateBy = min(p.megabits, 20), min(p.loss, 0.05), min(p.lateBy, p.rtt/4)
		p.queue = max(p.queue, time.Duration(8*wireSize*8e3/p.megabits))
		w := newWorld(t, p, seed)
		c := w.connect(peer{})
		c.write(endless)
		w.run(4*time.Second, nil)
		if share := c.share(8 * time.Second); share < 0.75 {
			t.Errorf("seed %d, %v: got %.2f of it", seed, p, share)
		}
	}
}

func TestAPeerWithoutSACKGetsMostOfAPath(t *testing.T) {
	w := newWorld(t, path{megabits: 20, rtt: 20 * ms, queue: 40 * ms, loss: 0.001}, 1)
	c := w.connect(peer{noSACK: true})
	c.write(endless)
	if share := c.share(10 * time.Second); share < 0.7 {
		t.Errorf("it got %.2f", share)
	}
}

func TestTwoFlowsShare(t *testing.T) {
	for seed := range uint64(3) {
		w := newWorld(t, path{megabits: 30, rtt: 40 * ms, queue: 40 * ms}, seed)
		first := w.connect(peer{})
		first.write(endless)
		w.run(2*time.Second, nil)
		second := w.connect(peer{})
		second.write(endless)
		if share := second.share(20 * time.Second); share < 0.25 || share > 0.75 {
			t.Errorf("seed %d: the later one got %.2f", seed, share)
		}
	}
}

func TestAChangeOfPathIsFollowedWithinSeconds(t *testing.T) {
	direct, relayed := path{megabits: 100, rtt: 4 * ms, queue: 20 * ms}, path{megabits: 20, rtt: 90 * ms, queue: 200 * ms}
	for _, move := range [][2]path{{direct, relayed}, {relayed, direct}} {
		w := newWorld(t, move[0], 1)
		c := w.connect(peer{})
		c.write(endless)
		w.run(2*time.Second, nil)
		w.path = move[1]
		w.run(2*time.Second, nil)
		if share := c.share(2 * time.Second); share < 0.85 {
			t.Errorf("two seconds after the move to %v, it got %.2f", w.path, share)
		}
	}
}
