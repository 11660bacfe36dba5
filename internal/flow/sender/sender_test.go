package sender

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// between draws evenly on a logarithmic scale.
func between(dice *rand.Rand, least, most float64) float64 {
	return least * math.Pow(most/least, dice.Float64())
}

func drawPath(dice *rand.Rand) path {
	p := path{
		megabits: between(dice, 1, 1000),
		rtt:      time.Duration(between(dice, 1, 300) * float64(ms)),
		queue:    time.Duration(between(dice, 2, 500) * float64(ms)),
		loss:     []float64{0, 0.001, 0.01, 0.05, 0.2}[dice.IntN(5)],
		policed:  dice.IntN(10) == 0,
	}
	if dice.IntN(3) == 0 {
		p.late, p.lateBy = between(dice, 0.001, 0.2), time.Duration(between(dice, 0.1, 50)*float64(ms))
	}
	return p
}

// disturb does to a connection, now and then, one of the things that real ones meet.
func disturb(c *connection, times int) {
	if times == 0 {
		return
	}
	wait := time.Duration(between(c.dice, 1, 3000) * float64(ms))
	switch c.dice.IntN(4) {
	case 0:
		c.paused = true
		c.at(c.now+wait, c.resume)
	case 1:
		c.path = drawPath(c.dice)
	case 2:
		loss := c.path.loss
		c.path.loss = 1
		c.at(c.now+wait, func() { c.path.loss = loss })
	case 3:
		c.beyond = nil // reneging
	}
	c.at(c.now+2*wait, func() { disturb(c, times-1) })
}

func TestEveryStreamArrivesWhole(t *testing.T) {
	for seed := range uint64(3000) {
		dice := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(t, drawPath(dice), seed)
		if seed%2 == 1 { // it remembers a rate that has nothing to do with the path
			w.memory = &Path{rtt: w.path.rtt, rate: recent[rate]{current: rate(between(dice, 1e3, 1e9))}}
		}
		c := w.connect(peer{noSACK: dice.IntN(5) == 0, noTimestamps: dice.IntN(3) == 0, buffer: int64(between(dice, 500, 8<<20))})
		c.piece, c.closes = int64(between(dice, 1, 1e5)), true
		size := min(int64(between(dice, 1, 2e6)), 2000*c.piece, 300*c.buffer)
		w.at(w.now+w.path.rtt, func() { disturb(c, dice.IntN(4)) })
		c.write(size)
		w.run(2*time.Hour, func() bool {
			checkState(t, c.sender)
			return c.finished()
		})
		if !c.finished() || c.next != size+1 {
			t.Fatalf("seed %d, %v, %+v: %d of %d bytes arrived: %+v", seed, w.path, c.peer, c.next, size, c.sender)
		}
		if s := c.sender; s.Deadline() != Never || cap(s.flight.packets) > sparePackets {
			t.Fatalf("seed %d: it is done, but keeps a timer or room for %d packets", seed, cap(s.flight.packets))
		}
	}
}

func TestNothingIsSentTwiceWithoutLoss(t *testing.T) {
	for _, p := range []peer{{}, {noSACK: true}, {buffer: 20000}} {
		w := newWorld(t, path{megabits: 20, rtt: 30 * ms, queue: time.Second}, 1)
		c := w.connect(p)
		for _, size := range []int64{1, 100, testMSS, 3 * testMSS, 5 << 20, 17} {
			c.write(size)
			w.run(time.Minute, nil)
		}
		if !c.finished() || c.resent > 0 {
			t.Errorf("%+v: %d bytes were sent again", p, c.resent)
		}
	}
}

// The end of an answer has nothing behind it to show that it was lost.
func TestALostTailTakesRoundTripsAndNoTimeout(t *testing.T) {
	const rtt = 10 * ms
	w := newWorld(t, path{megabits: 100, rtt: rtt, queue: 100 * ms}, 1)
	c := w.connect(peer{})
	c.write(20 * testMSS)
	w.run(time.Second, nil)
	w.path.loss = 1
	began := w.now
	c.write(4 * testMSS)
	w.run(rtt/2, nil)
	w.path.loss = 0
	w.run(time.Minute, c.finished)
	if took := w.now - began; c.resent < 4*testMSS || took >= leastTimeoutMargin {
		t.Errorf("it took %v, and %d bytes again", took, c.resent)
	}
}

func TestASilentPeerIsTriedSeldomButAlways(t *testing.T) {
	w := newWorld(t, path{megabits: 100, rtt: 10 * ms, queue: 100 * ms, loss: 1}, 1)
	c := w.connect(peer{})
	c.write(1 << 20)
	w.run(time.Minute, nil)
	before := w.offered
	w.run(10*time.Minute, nil)
	if tries := w.offered - before; tries < 45 || tries > 55 {
		t.Errorf("%d packets in ten minutes, want one in 12 s", tries)
	}
	w.path.loss = 0
	c.sender.Wake(w.now)
	c.pump()
	w.run(time.Second, nil)
	if !c.finished() {
		t.Errorf("a second after waking, %d bytes have arrived", c.next)
	}
}

// The first acknowledgement after an outage makes its timeouts look needless, though half the answer is missing.
func TestAnOutageIsRepairedAtOnceWhenItEnds(t *testing.T) {
	for _, p := range []peer{{noTimestamps: true}, {noSACK: true, noTimestamps: true}, {}} {
		w := newWorld(t, path{megabits: 100, rtt: 20 * ms, queue: 100 * ms}, 1)
		c := w.connect(p)
		c.write(5 * testMSS)
		w.path.loss = 1
		c.write(5 * testMSS)
		w.run(5*time.Second, nil)
		w.path.loss = 0
		w.run(time.Minute, func() bool { return c.sender.Acked() > 0 })
		w.run(300*ms, nil)
		if !c.finished() {
			t.Errorf("%+v: 300 ms after the peer answered, it has %d bytes", p, c.next)
		}
	}
}

// FuzzAcks plays a peer that says anything at all.
func FuzzAcks(f *testing.F) {
	for seed := range uint64(20) {
		f.Add(seed, seed%2 == 0)
	}
	f.Fuzz(func(t *testing.T, seed uint64, sack bool) {
		dice := rand.New(rand.NewPCG(seed, 0))
		now := time.Second
		s := New(now, Config{MSS: testMSS, SACK: sack, Window: 1 << 20, RTT: ms, MaxBackoff: time.Second})
		near := func() int64 { return s.acked - 10 + dice.Int64N(s.next-s.acked+20) }
		widest := int64(0)
		for range 5000 {
			now += time.Duration(between(dice, 1, 1e8))
			if has, wants := s.Backlog(); has < wants {
				s.Write(now, int(between(dice, 1, 1e5)))
			}
			for s.Deadline() <= now {
				burst, ok := s.Next(now, 1+dice.IntN(MaxBurst))
				if ok && burst.Len() > 0 && (burst.Start < s.acked || burst.End > s.written) {
					t.Fatalf("sent %+v of %+v", burst, s)
				}
			}
			ack := Ack{Through: s.acked, Window: dice.IntN(2) << dice.IntN(24), NumBlocks: dice.IntN(MaxBlocks + 1), Bare: true}
			if dice.IntN(20) == 0 {
				ack.Through, ack.Echo = near(), time.Duration(dice.Int64N(int64(now)))
			}
			for i := range ack.Blocks {
				start := near()
				ack.Blocks[i] = Range{start, start - 2 + int64(between(dice, 1, 5000))}
			}
			s.Ack(now, &ack)
			checkState(t, s)
			widest = max(widest, s.next-s.acked)
			if count := int64(len(s.flight.packets)); count > 2*(sparePackets+widest/bytesPerPacket) {
				t.Fatalf("%d packets for %d bytes", count, widest)
			}
		}
	})
}

func TestTinyWritesAndTinyAcksKeepLittleState(t *testing.T) {
	now := time.Second
	s := New(now, Config{MSS: testMSS, SACK: true, Window: 1 << 20, RTT: ms, MaxBackoff: time.Second})
	for range 10000 {
		s.Write(now, 1)
		s.Next(now, MaxBurst)
	}
	for start := int64(1); start < s.next; start += 2 {
		s.Ack(now, &Ack{Window: 1 << 20, NumBlocks: 1, Blocks: [MaxBlocks]Range{{start, start + 1}}})
	}
	if count := len(s.flight.packets); s.next < 5000 || count > sparePackets+10000/bytesPerPacket {
		t.Errorf("%d bytes are out in %d packets", s.next, count)
	}
}
