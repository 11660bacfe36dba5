package sender

import (
	"math/rand/v2"
	"testing"
	"time"
)

// served returns a world whose peer has just downloaded 2 MB. Without remembers, its connections share nothing.
func served(tb testing.TB, p path, seed uint64, remembers bool) *world {
	w := newWorld(tb, p, seed)
	if remembers {
		w.memory = new(Path)
	}
	w.answer(2_000_000, w.connect(peer{}))
	w.rest()
	return w
}

// rest lets the queue empty, and starts the counts again.
func (w *world) rest() {
	w.run(2*time.Second, nil)
	w.offered, w.dropped, w.queueing = 0, 0, 0
}

// answer sends so many bytes on each connection, and returns how long the last took to arrive, with half a round trip for the request.
func (w *world) answer(bytes int64, conns ...*connection) time.Duration {
	began, ends := w.now, map[*connection]int64{}
	for _, c := range conns {
		ends[c] = c.sender.written + bytes
		c.write(bytes)
	}
	w.run(time.Minute, func() bool {
		for c, end := range ends {
			if c.next < end {
				return false
			}
		}
		return true
	})
	return w.now - began + w.path.rtt/2
}

// gain returns how many times sooner something is done with a Path than without, over some seeds, and the share that each drops.
func gain(tb testing.TB, p path, measure func(*world) time.Duration) (times, droppedWith, droppedWithout float64) {
	const seeds = 10
	var took, dropped [2]float64
	for i, remembers := range []bool{true, false} {
		for seed := range uint64(seeds) {
			w := served(tb, p, seed, remembers)
			took[i] += measure(w).Seconds()
			dropped[i] += w.dropShare() / seeds
		}
	}
	return took[1] / took[0], dropped[0], dropped[1]
}

func fetch(bytes int64, conns int) func(*world) time.Duration {
	return func(w *world) time.Duration {
		var all []*connection
		for range conns {
			all = append(all, w.connect(peer{}))
		}
		return w.answer(bytes, all...)
	}
}

var usualPath = path{megabits: 100, rtt: 40 * ms, queue: 40 * ms}

func TestAShortAnswerStartsAtTheRememberedRate(t *testing.T) {
	lossy, shallow, far := usualPath, usualPath, usualPath
	lossy.loss, shallow.queue, far.rtt = 0.01, 5*ms, 150*ms
	for _, c := range []struct {
		path  path
		bytes int64
		conns int
		least float64
	}{
		{usualPath, 30_000, 1, 2}, {usualPath, 50_000, 1, 2}, {usualPath, 100_000, 1, 2}, {usualPath, 300_000, 1, 2}, {usualPath, 1_000_000, 1, 1.5},
		{lossy, 100_000, 1, 1.8}, {shallow, 100_000, 1, 2}, {far, 100_000, 1, 2},
		{usualPath, 50_000, 6, 1.5}, {shallow, 50_000, 6, 1.5}, {usualPath, 330_000, 6, 1.1},
	} {
		times, with, without := gain(t, c.path, fetch(c.bytes, c.conns))
		t.Logf("%v, %d x %d: %.2f times sooner, dropping %.3f against %.3f", c.path, c.conns, c.bytes, times, with, without)
		if times < c.least || with > without+0.01 {
			t.Errorf("want %.1f times, and no more drops", c.least)
		}
	}
}

func TestAnIdleConnectionsNextAnswerDoesToo(t *testing.T) {
	times, _, _ := gain(t, usualPath, func(w *world) time.Duration {
		c := w.connect(peer{})
		for range 5 {
			w.answer(20_000, c)
			w.rest()
		}
		return w.answer(200_000, c)
	})
	if times < 1.5 {
		t.Errorf("it comes %.2f times sooner", times)
	}
}

func TestAPathThatHasBecomeSlowIsForgotten(t *testing.T) {
	for _, bytes := range []int64{30_000, 50_000, 100_000, 300_000, 1_000_000} {
		for _, queue := range []time.Duration{40 * ms, 800 * ms} {
			slow := func(w *world) time.Duration {
				w.path.megabits, w.path.queue = 5, queue
				return fetch(bytes, 1)(w)
			}
			times, with, without := gain(t, usualPath, slow)
			t.Logf("%d bytes, a queue of %v: %.2f times sooner, dropping %.3f against %.3f", bytes, queue, times, with, without)
			if times < 0.8 {
				t.Error("want 0.8 times")
			}
			_, with, without = gain(t, usualPath, func(w *world) time.Duration {
				slow(w)
				w.rest()
				return slow(w)
			})
			if with > without+0.03 {
				t.Errorf("%d bytes, a queue of %v: the next connection still drops %.3f, against %.3f", bytes, queue, with, without)
			}
		}
	}
}

func TestSixConnectionsRiskLittleMoreThanOne(t *testing.T) {
	firstFlight := func(count int) (sent int64) {
		w := served(t, usualPath, 1, true)
		var conns []*connection
		for range count {
			conns = append(conns, w.connect(peer{}))
		}
		for _, c := range conns {
			c.write(1_000_000)
		}
		w.run(usualPath.rtt*9/10, nil)
		for _, c := range conns {
			sent += c.sender.Sent()
		}
		return sent
	}
	if one, six := firstFlight(1), firstFlight(6); six > one*5/4 {
		t.Errorf("one sends %d bytes in its first round trip, and six send %d", one, six)
	}
	times, _, _ := gain(t, usualPath, func(w *world) time.Duration {
		w.path.megabits = 5
		return fetch(100_000, 6)(w)
	})
	if times < 0.8 {
		t.Errorf("on a path that has slowed, six answers come %.2f times sooner", times)
	}
}

func TestAnotherPathOrAnOldRateIsNotUsed(t *testing.T) {
	for name, change := range map[string]func(*world){
		"a longer round trip":  func(w *world) { w.path.rtt *= 2 },
		"a shorter round trip": func(w *world) { w.path.rtt /= 2 },
		"a long rest":          func(w *world) { w.run(pathLife, nil) },
	} {
		w := served(t, usualPath, 1, true)
		change(w)
		c := w.connect(peer{})
		c.write(1_000_000)
		w.run(w.path.rtt*9/10, nil)
		if sent := c.sender.Sent(); sent > initialWindow*testMSS {
			t.Errorf("after %s, the first flight has %d bytes", name, sent)
		}
	}
}

func TestShortAnswersTakeLittleFromADownload(t *testing.T) {
	w := served(t, usualPath, 1, true)
	download := w.connect(peer{})
	download.write(endless)
	w.run(3*time.Second, nil)
	w.offered, w.dropped, w.queueing = 0, 0, 0
	for range 20 {
		fetch(100_000, 6)(w)
	}
	if w.dropShare() > 0.01 {
		t.Errorf("%.3f is dropped", w.dropShare())
	}
}

// Each path changes at random between the download and the answers.
func TestRememberingPaysOnRandomPaths(t *testing.T) {
	var took [2]float64
	for seed := range uint64(60) {
		dice := rand.New(rand.NewPCG(seed, 3))
		p := drawPath(dice)
		p.megabits, p.loss, p.lateBy = min(max(p.megabits, 2), 100), min(p.loss, 0.02), min(p.lateBy, p.rtt/4)
		p.queue = max(p.queue, time.Duration(8*wireSize*8e3/p.megabits))
		slower, bytes := []float64{1, 1, 2, 5, 20}[dice.IntN(5)], 10_000<<dice.IntN(6)
		var own [2]float64
		for i, remembers := range []bool{true, false} {
			for round := range uint64(4) {
				w := served(t, p, seed<<8+round, remembers)
				w.path.megabits, w.path.queue = p.megabits/slower, time.Duration(float64(p.queue)*slower)
				for range 3 {
					c := w.connect(peer{})
					own[i] += w.answer(int64(bytes), c).Seconds()
					checkState(t, c.sender)
					w.rest()
				}
			}
		}
		took[0], took[1] = took[0]+own[0]/own[1], took[1]+1
		if own[1]/own[0] < 0.8 {
			t.Errorf("seed %d, %v, then %v times slower: %d bytes come %.2f times sooner", seed, p, slower, bytes, own[1]/own[0])
		}
	}
	if mean := took[0] / took[1]; mean > 0.95 {
		t.Errorf("on average the answers take %.2f of the time", mean)
	}
}
