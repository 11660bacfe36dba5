package httpclient

import (
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// Requests that cannot be repeated come at an ordinary rate while they keep within this.
	ordinaryPerSecond, ordinaryBurst = 1000, 256
	// One counts more if a new connection costs it more: tlsWeight times with TLS, and once more for
	// each bodyStep, up to mostWeight, since a connection starts with small buffers.
	tlsWeight, bodyStep, mostWeight = 4, 32 << 10, 16
	// rushLasts from the last request that was beyond the rate.
	rushLasts = 50 * time.Millisecond
	// rushPause is the longest that a client may rest between two of them, and still be part of the rush.
	rushPause = 100 * time.Millisecond
)

// rush notices when a Group gets so many requests that cannot be repeated that a new connection for each would hold them up.
type rush struct {
	ordinary *rate.Limiter
	hasTLS   bool
	began    time.Time
	// until counts from began.
	until atomic.Int64
}

func newRush(hasTLS bool) *rush {
	return &rush{ordinary: rate.NewLimiter(ordinaryPerSecond, ordinaryBurst), hasTLS: hasTLS, began: time.Now()}
}

// add counts a request, and reports whether there is a rush.
func (r *rush) add(call *Call) bool {
	weight, elapsed := int64(1), time.Since(r.began)
	if r.hasTLS {
		weight = tlsWeight
	}
	weight = min(weight+call.Request.ContentLength/bodyStep, mostWeight)
	if !r.ordinary.AllowN(r.began.Add(elapsed), int(weight)) {
		r.until.Store(int64(elapsed + rushLasts))
	}
	return int64(elapsed) < r.until.Load()
}

var epoch = time.Now()

func (s *Session) notePosted() { s.postedAt.Store(int64(time.Since(epoch))) }

// isRushing reports whether the client sends one such request after another.
func (s *Session) isRushing() bool {
	last := s.postedAt.Load()
	return last != 0 && time.Since(epoch)-time.Duration(last) < rushPause
}
