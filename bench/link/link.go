// Package link models one direction of a network path: a tail-drop queue before a bottleneck, and
// then random loss, delay and reordering. It decides when each packet arrives, and leaves holding
// the packets to its caller. Time is an argument, so a caller that runs late does not slow the link.
package link

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// Path describes both directions alike. The zero Path passes everything at once.
type Path struct {
	// Rate is in Mb/s of IP packets. Zero is no bottleneck, and so no queue.
	Rate float64
	// Queue is the longest that a packet may wait for the bottleneck.
	Queue     time.Duration
	RoundTrip time.Duration
	// Jitter is the most that is added to or taken from each direction's delay. It never reorders.
	Jitter time.Duration
	// Loss is the share of packets that are lost after the bottleneck.
	Loss float64
	// Reordered is the share of packets that arrive Lateness after their turn.
	Reordered float64
	Lateness  time.Duration
}

func (p Path) String() string {
	var parts []string
	if p.Rate > 0 {
		parts = append(parts, fmt.Sprintf("%g Mb/s", p.Rate))
	}
	parts = append(parts, fmt.Sprintf("%g ms", milliseconds(p.RoundTrip)))
	if p.Rate > 0 {
		parts = append(parts, fmt.Sprintf("%g ms queue", milliseconds(p.Queue)))
	}
	if p.Loss > 0 {
		parts = append(parts, fmt.Sprintf("%.2g%% loss", 100*p.Loss))
	}
	if p.Reordered > 0 {
		parts = append(parts, fmt.Sprintf("%.2g%% of packets %g ms late", 100*p.Reordered, milliseconds(p.Lateness)))
	}
	return strings.Join(parts, ", ")
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// Counts are what a Link has done.
type Counts struct {
	// Offered is every packet. Dropped found the queue full, and Lost were lost at random.
	Offered, Dropped, Lost int
	// Waited is the sum of the time that packets spent in the queue.
	Waited time.Duration
}

// DroppedPercent returns how many of the offered packets found the queue full.
func (c Counts) DroppedPercent() float64 {
	return 100 * float64(c.Dropped) / float64(max(c.Offered, 1))
}

// MeanQueueing returns the mean wait of the packets that the queue took, in milliseconds.
func (c Counts) MeanQueueing() float64 {
	return milliseconds(c.Waited) / float64(max(c.Offered-c.Dropped, 1))
}

// Fate is what becomes of a packet.
type Fate int

// The packets of each of the first two fates arrive in the order in which they were sent.
const (
	OnTime Fate = iota
	Late
	Dropped
	Lost
)

// Link is one direction of a Path. It is not safe for concurrent use.
type Link struct {
	path   Path
	random *rand.Rand
	counts Counts
	// idleAt is when the bottleneck will have sent all that it has taken.
	idleAt time.Duration
	// jitter applies to every packet that is sent at lastSent, so that a batch stays whole.
	jitter, lastSent time.Duration
	lastArrival      time.Duration
}

// New returns an empty link.
func New(path Path, seed uint64) *Link {
	return &Link{path: path, random: rand.New(rand.NewPCG(seed, 0))}
}

// Counts returns the totals since New.
func (l *Link) Counts() Counts { return l.counts }

// Send offers a packet of size bytes, and returns when it arrives, if it does. now must not go back.
func (l *Link) Send(now time.Duration, size int) (arrival time.Duration, fate Fate) {
	l.counts.Offered++
	departure := now
	if l.path.Rate > 0 {
		wait := max(l.idleAt-now, 0)
		if wait > l.path.Queue {
			l.counts.Dropped++
			return 0, Dropped
		}
		l.counts.Waited += wait
		departure += wait + time.Duration(float64(8*size)/l.path.Rate*float64(time.Microsecond))
		l.idleAt = departure
	}
	if l.random.Float64() < l.path.Loss {
		l.counts.Lost++
		return 0, Lost
	}
	if now != l.lastSent {
		l.lastSent = now
		l.jitter = time.Duration((2*l.random.Float64() - 1) * float64(l.path.Jitter))
	}
	l.lastArrival = max(l.lastArrival, departure+l.path.RoundTrip/2+l.jitter)
	if l.random.Float64() < l.path.Reordered {
		return l.lastArrival + l.path.Lateness, Late
	}
	return l.lastArrival, OnTime
}
