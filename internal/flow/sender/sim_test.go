package sender

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const (
	testMSS = 1228
	// wireSize is a full segment with all its headers.
	wireSize = 1340
	ms       = time.Millisecond
)

// path is a bottleneck with a tail-drop queue. Loss applies in both directions.
type path struct {
	megabits   float64
	rtt, queue time.Duration
	loss       float64
	// late is the share of packets that are held up for lateBy.
	late   float64
	lateBy time.Duration
	// policed drops what exceeds the rate for longer than queue, and delays nothing.
	policed bool
}

func (p path) String() string {
	return fmt.Sprintf("%.3g Mb/s, %v, queue %v, loss %.2f%%, late %.1f%%", p.megabits, p.rtt, p.queue, 100*p.loss, 100*p.late)
}

// goodput is the most payload that it can carry in a second.
func (p path) goodput() float64 { return p.megabits * 1e6 / 8 * testMSS / wireSize * (1 - p.loss) }

type event struct {
	at    time.Duration
	order int
	do    func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].order < e[j].order
}
func (e *events) Push(x any) { *e = append(*e, x.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

// world is simulated time, and one path that its connections share.
type world struct {
	tb     testing.TB
	path   path
	dice   *rand.Rand
	now    time.Duration
	events events
	count  int
	// free is when the bottleneck will have sent all that it holds.
	free             time.Duration
	offered, dropped int
	queueing         time.Duration
	// memory is nil unless its connections share a Path.
	memory *Path
}

func newWorld(tb testing.TB, p path, seed uint64) *world {
	return &world{tb: tb, path: p, dice: rand.New(rand.NewPCG(seed, 1)), now: time.Second}
}

func (w *world) at(when time.Duration, do func()) {
	w.count++
	heap.Push(&w.events, event{max(when, w.now), w.count, do})
}

// run stops early once done says so, which may be nil.
func (w *world) run(length time.Duration, done func() bool) {
	end := w.now + length
	for len(w.events) > 0 && w.events[0].at <= end {
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.do()
		if done != nil && done() {
			return
		}
	}
	w.now = end
}

func (w *world) forward(payload int64, arrive func()) {
	w.offered++
	wait := max(0, w.free-w.now)
	if wait > w.path.queue {
		w.dropped++
		return
	}
	w.free = w.now + wait + time.Duration(float64(payload+wireSize-testMSS)*8e3/w.path.megabits)
	arrival := w.free + w.path.rtt/2
	if w.path.policed {
		arrival = w.now + w.path.rtt/2
	} else {
		w.queueing += wait
	}
	if w.dice.Float64() < w.path.late {
		arrival += w.path.lateBy
	}
	if w.dice.Float64() >= w.path.loss {
		w.at(arrival, arrive)
	}
}

func (w *world) back(arrive func()) {
	if w.dice.Float64() >= w.path.loss {
		w.at(w.now+w.path.rtt/2, arrive)
	}
}

func (w *world) dropShare() float64          { return float64(w.dropped) / float64(w.offered) }
func (w *world) meanQueueing() time.Duration { return w.queueing / time.Duration(w.offered-w.dropped) }

// peer is how a receiver behaves.
type peer struct {
	noSACK, noTimestamps bool
	buffer               int64
}

// connection is a Sender, a writer that keeps it supplied, and a receiver like Linux's.
type connection struct {
	*world
	peer
	sender *Sender
	// left is what the writer still has, in pieces of at most piece bytes. Then it closes, if closes is set.
	left, piece int64
	closes      bool
	wakeAt      time.Duration
	resent      int64

	// The receiver has all before next, and has given all before read to its reader.
	next, read int64
	paused     bool
	beyond     []Range // the latest first
	echo       time.Duration
	unacked    int
	quickAcks  int
}

func (w *world) connect(p peer) *connection {
	if p.buffer == 0 {
		p.buffer = 64 << 20
	}
	config := Config{MSS: testMSS, SACK: !p.noSACK, Window: int(p.buffer), RTT: w.path.rtt, MaxBackoff: 12 * time.Second, Seed: w.dice.Uint64()}
	c := &connection{world: w, peer: p, sender: New(w.now, config), piece: 64 << 10, wakeAt: Never, quickAcks: 16}
	if c.sender.NeedsPath() {
		c.sender.Follow(w.memory)
	}
	return c
}

func (c *connection) write(bytes int64) {
	c.left += bytes
	c.pump()
}

func (c *connection) finished() bool { return c.left == 0 && c.sender.Flushed() }

// pump sends what is due, and sets a timer that is up to a millisecond late, like Go's.
func (c *connection) pump() {
	for turns := 0; ; turns++ {
		c.supply()
		if c.sender.Deadline() > c.now {
			break
		}
		if turns > 1e5 {
			c.tb.Fatalf("%v: the deadline never moves: %+v", c.path, c.sender)
		}
		if burst, ok := c.sender.Next(c.now, MaxBurst); ok {
			c.send(burst)
		}
	}
	if deadline := c.sender.Deadline(); deadline < c.wakeAt {
		c.wakeAt = deadline
		c.at(deadline+time.Duration(c.dice.Int64N(int64(ms))), func() {
			if c.wakeAt == deadline {
				c.wakeAt = Never
				c.pump()
			}
		})
	}
}

func (c *connection) supply() {
	if has, wants := c.sender.Backlog(); has < wants && c.left > 0 {
		n := min(c.left, c.piece)
		c.sender.Write(c.now, int(n))
		c.left -= n
	}
	if c.left == 0 && c.closes && !c.sender.closed {
		c.sender.Close(c.now)
	}
}

func (c *connection) send(burst Burst) {
	s := c.sender
	if burst.Len() > 0 && (burst.Start < s.acked || burst.End > s.written || !burst.Resent && burst.End > s.windowEnd+1) {
		c.tb.Fatalf("%v: sent %+v of %+v", c.path, burst, s)
	}
	if burst.Resent {
		c.resent += burst.Len()
	}
	tick := c.now.Truncate(ms) + ms
	if burst.Len() == 0 {
		c.forward(0, func() { c.acknowledge(Range{}) })
	}
	for start := burst.Start; start < burst.End; start += testMSS {
		segment := Range{start, min(start+testMSS, burst.End)}
		c.forward(segment.Len(), func() { c.receive(segment, tick) })
	}
}

func (c *connection) receive(segment Range, tick time.Duration) {
	isFIN := c.sender.closed && segment.End == c.sender.written
	if end := c.read + c.buffer; segment.End > end && (!isFIN || segment.End > end+1) {
		c.acknowledge(Range{})
		return
	}
	if segment.Start <= c.next && c.unacked == 0 {
		c.echo = max(c.echo, tick)
	}
	covers := func(r Range) bool { return r.Start <= segment.Start && segment.End <= r.End }
	if segment.End <= c.next || slices.ContainsFunc(c.beyond, covers) {
		c.acknowledge(segment)
		return
	}
	hadGap := len(c.beyond) > 0
	c.beyond = slices.DeleteFunc(c.beyond, func(r Range) bool {
		touches := r.Start <= segment.End && segment.Start <= r.End
		if touches {
			segment = Range{min(r.Start, segment.Start), max(r.End, segment.End)}
		}
		return touches
	})
	if segment.Start <= c.next {
		c.next = segment.End
	} else {
		c.beyond = slices.Insert(c.beyond, 0, segment)
	}
	if !c.paused {
		c.read = c.next
	}
	c.unacked++
	c.quickAcks--
	if hadGap || len(c.beyond) > 0 || c.unacked >= 2 || c.quickAcks > 0 || isFIN {
		c.acknowledge(Range{})
		return
	}
	awaited := c.next
	c.at(c.now+40*ms, func() {
		if c.unacked > 0 && c.next == awaited {
			c.acknowledge(Range{})
		}
	})
}

func (c *connection) acknowledge(duplicate Range) {
	c.unacked = 0
	ack := Ack{Through: c.next, Window: int(max(0, c.read+c.buffer-c.next)), Bare: true}
	if !c.noTimestamps {
		ack.Echo = c.echo
	}
	if !c.noSACK {
		blocks := c.beyond[:min(len(c.beyond), 3)]
		if duplicate.Len() > 0 {
			blocks = slices.Concat([]Range{duplicate}, blocks)
		}
		ack.NumBlocks = copy(ack.Blocks[:3], blocks)
	}
	c.back(func() {
		c.sender.Ack(c.now, &ack)
		c.pump()
	})
}

func (c *connection) resume() {
	c.paused, c.read = false, c.next
	c.acknowledge(Range{})
}

// share runs the world, and returns the part of the path's goodput that c got meanwhile.
func (c *connection) share(length time.Duration) float64 {
	before := c.next
	c.run(length, nil)
	return float64(c.next-before) / length.Seconds() / c.path.goodput()
}

// checkState compares the sender's counts with its packets.
func checkState(tb testing.TB, s *Sender) {
	var out, lost int64
	end := s.acked
	for _, p := range s.flight.packets {
		if p.Start < end || p.Len() <= 0 || p.End > s.next {
			tb.Fatalf("the packet %+v is out of place in %+v", p, s)
		}
		end = p.End
		if p.lost {
			lost += p.Len()
		} else {
			out += p.Len()
		}
	}
	if out != s.flight.out || lost != s.flight.lost {
		tb.Fatalf("%d bytes are out and %d lost, but the counts are %d and %d", out, lost, s.flight.out, s.flight.lost)
	}
	if !s.Flushed() && s.Deadline() == Never && s.acked == s.next {
		tb.Fatalf("stalled with data to send: %+v", s)
	}
}
