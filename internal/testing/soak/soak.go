// Package soak is what the fault tests share: checked traffic and its backend, the
// appliance's use of resources, and the flags -soak and -seed.
package soak

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"
)

var (
	duration = flag.Duration("soak", 0, "repeat each fault for about this long")
	seed     = flag.Uint64("seed", rand.Uint64(), "the seed of the fault tests' random choices")
)

// Repeat calls round once, and again until -soak has passed or the test has failed.
func Repeat(t *testing.T, round func()) {
	t.Helper()
	began := time.Now()
	for n := 1; ; n++ {
		if round(); t.Failed() || time.Since(began) >= *duration {
			t.Logf("%d rounds in %v", n, time.Since(began).Round(time.Second))
			return
		}
	}
}

// Rand returns a generator that -seed decides, for one goroutine.
func Rand(t *testing.T) *rand.Rand {
	t.Helper()
	t.Logf("-seed=%d", *seed)
	return rand.New(rand.NewPCG(*seed, 0))
}
