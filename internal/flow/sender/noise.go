package sender

import (
	"math"
	"time"
)

const (
	// mostNoise bounds the loss that is excused. A policer drops without queueing too.
	mostNoise = 0.08
	// noiseSegments is about how many segments the estimate remembers.
	noiseSegments = 4096
	// peakRounds is half the time for which the longest round trip is remembered.
	peakRounds = 16
	// timingSlack is delay that our own bursts and timers explain.
	timingSlack = 2 * time.Millisecond
)

// noise estimates the share of packets that the path loses whatever is sent, as a radio
// does. The draft takes all loss for congestion, and so slows to a crawl past 2%.
//
// A queue overflows only when it is long. So this counts what is lost while the round trip
// is in the lower half of its recent range. On a path that loses only by congestion that is
// nothing, and the draft applies unchanged.
type noise struct {
	peak      recent[time.Duration]
	peakRound int64
	queueing  bool
	// lost and all count segments.
	lost, all float64
}

func (n *noise) noteRTT(rtt, minRTT time.Duration, round int64) {
	if round >= n.peakRound+peakRounds {
		n.peak.advance()
		n.peakRound = round
	}
	n.peak.add(rtt)
	n.queueing = rtt > max((minRTT+n.peak.max())/2, minRTT+timingSlack)
}

func (n *noise) noteDelivered(bytes, mss int64) {
	if n.queueing {
		return
	}
	n.all += float64(bytes) / float64(mss)
	if n.all > noiseSegments {
		n.lost, n.all = n.lost/2, n.all/2
	}
}

// noteLost leaves out a run of segments, which chance seldom takes.
func (n *noise) noteLost(bytes, mss int64) {
	if !n.queueing && bytes <= 2*mss {
		segments := float64(bytes) / float64(mss)
		n.lost += segments
		n.all += segments
	}
}

// explains returns how many bytes of a flight chance may well lose: the mean and three deviations.
func (n *noise) explains(bytes, mss int64) float64 {
	if n.lost == 0 {
		return 0
	}
	mean := min(n.lost/n.all, mostNoise) * float64(bytes)
	return mean + 3*math.Sqrt(mean*float64(mss))
}
