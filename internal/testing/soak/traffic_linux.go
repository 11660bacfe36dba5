package soak

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	pace       = 100 * time.Millisecond
	maxPayload = 32 << 10
	// stall is how long a flow may be silent. TCP doubles its wait through an
	// outage, so it may take as long again to notice the end.
	stall = 3 * lab.Patience
)

// Promise is what a fault must leave alone, besides the bytes themselves.
type Promise int

const (
	// Unharmed flows may be delayed, but none ends and no new one is refused.
	Unharmed Promise = iota
	// StaysOpen is that for the flows which are open already.
	StaysOpen
	// Recovers lets any flow fail. Its client then makes another.
	Recovers
)

// Traffic is one flow of each kind, all exchanging random bytes with a Backend.
type Traffic struct {
	flows []*flow
	// Stop ends the flows. The end of the test calls it too.
	Stop func()
}

type flow struct {
	name    string
	open    opener
	mayFail bool

	passed, failed atomic.Int64
	lastErr        atomic.Pointer[error]
}

// Start starts traffic, which fails the test whenever it sees the promise broken.
func Start(t *testing.T, to Target, promise Promise) *Traffic {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	tr := &Traffic{
		Stop: func() { cancel(); wg.Wait() },
		flows: []*flow{
			{name: "TCP", open: openTCP},
			{name: "new TCP connections", open: openShortTCP, mayFail: promise == StaysOpen},
			{name: "UDP", open: openUDP},
			{name: "HTTP/1.1", open: openHTTP1},
			{name: "HTTP/2", open: openHTTP2},
		},
	}
	t.Cleanup(tr.Stop)
	seeds := Rand(t)
	for _, f := range tr.flows {
		f.mayFail = f.mayFail || promise == Recovers
		random := rand.New(rand.NewPCG(seeds.Uint64(), 0))
		wg.Go(func() {
			for retry.Sleep(ctx, pace, nil) {
				err := f.run(ctx, to, random)
				if ctx.Err() != nil && !errors.Is(err, errCorrupt) {
					return
				}
				f.lastErr.Store(&err)
				if f.failed.Add(1); !f.mayFail || errors.Is(err, errCorrupt) {
					t.Errorf("%s to %s, after %d exchanges: %v", f.name, to.Host, f.passed.Load(), err)
					return
				}
			}
		})
	}
	return tr
}

// run returns the error that ended the flow.
func (f *flow) run(ctx context.Context, to Target, random *rand.Rand) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	patience := stall
	if f.mayFail {
		patience = 3 * time.Second
	}
	try, err := f.open(ctx, to)
	for err == nil && retry.Sleep(ctx, pace, nil) {
		size := 1 + random.IntN(maxPayload)
		payload := make([]byte, 0, size+8)
		for len(payload) < size {
			payload = binary.LittleEndian.AppendUint64(payload, random.Uint64())
		}
		limited, cancel := context.WithTimeout(ctx, patience)
		if err = try(limited, payload[:size]); err == nil {
			f.passed.Add(1)
		}
		cancel()
	}
	return err
}

// WaitFlowing waits until every flow has made an exchange that began after the call.
func (tr *Traffic) WaitFlowing(t *testing.T) {
	t.Helper()
	tr.waitEach(t, "to flow", 2, func(f *flow) *atomic.Int64 { return &f.passed })
}

// WaitOpenFlowing is WaitFlowing for the flows that must not fail.
func (tr *Traffic) WaitOpenFlowing(t *testing.T) {
	t.Helper()
	open := new(Traffic)
	for _, f := range tr.flows {
		if !f.mayFail {
			open.flows = append(open.flows, f)
		}
	}
	open.WaitFlowing(t)
}

// WaitFailing waits until every flow has failed since the call.
func (tr *Traffic) WaitFailing(t *testing.T) {
	t.Helper()
	tr.waitEach(t, "to fail", 1, func(f *flow) *atomic.Int64 { return &f.failed })
}

func (tr *Traffic) waitEach(t *testing.T, what string, more int64, count func(*flow) *atomic.Int64) {
	t.Helper()
	before := map[*flow]int64{}
	for _, f := range tr.flows {
		before[f] = count(f).Load()
	}
	for _, f := range tr.flows {
		lab.WaitWithin(t, stall, f.name+" "+what, func() error {
			if t.Failed() {
				t.FailNow()
			} else if count(f).Load() >= before[f]+more {
				return nil
			} else if last := f.lastErr.Load(); last != nil {
				return fmt.Errorf("its last failure was: %w", *last)
			}
			return errors.New("it has never failed")
		})
	}
}
