package appliance

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// New connections are ignored for firstPause so that the last ones can end, and for twice as long after
	// each failure, up to longestPause. That is within a client's first retry.
	firstPause, longestPause = 200 * time.Millisecond, 800 * time.Millisecond
	// pauseRest lets in the clients that a pause has made to retry.
	pauseRest = 1100 * time.Millisecond
	// longestLastCall bounds the pause that ends a drain whose time is up.
	longestLastCall = 2 * time.Second
)

// leavers are nodes that are to stop at the same moment. They serve until then.
type leavers []*nodeLoop

// leaversOf leaves out the jobs that are between two attempts.
func leaversOf(jobs ...*job) (nodes leavers) {
	for _, j := range jobs {
		if loop := j.currentLoop(); loop != nil {
			nodes = append(nodes, loop)
		}
	}
	return nodes
}

func (n *nodeLoop) work() []exposure.Work {
	return slices.Concat(n.engine.work(), n.web.Work(), n.egress.Work())
}

// await reports whether all the Work that counts has ended before ctx did.
func (nodes leavers) await(ctx context.Context, counts func(exposure.Work) bool) bool {
	isBusy := func(n *nodeLoop) bool {
		n.engine.EndSilentWebFlows()
		return slices.ContainsFunc(n.work(), counts)
	}
	for backoff := (retry.Backoff{Min: 2 * time.Millisecond, Max: 25 * time.Millisecond}); slices.ContainsFunc(nodes, isBusy); {
		if !backoff.Wait(ctx) {
			return false
		}
	}
	return true
}

func (nodes leavers) retire() {
	for _, n := range nodes {
		n.web.Retire()
	}
}

// scope chooses the addresses that are to come to rest. Work that has none is at the zero address.
type scope func(netip.Addr) bool

func everywhere(netip.Addr) bool { return true }

func (nodes leavers) pause(at scope) {
	for _, n := range nodes {
		n.engine.Pause(at)
		n.web.Pause(at != nil && at(netip.Addr{}))
	}
}

// quiet waits for a moment at which a stop would cut nothing, and leaves the nodes paused. It reports whether that came before the end of ctx.
func (nodes leavers) quiet(ctx context.Context, at scope) bool {
	return nodes.quietInTurn(ctx, at, nil) != nil
}

// quietInTurn pauses the nodes only in a turn. It returns the end of the one that has succeeded, or nil.
func (nodes leavers) quietInTurn(ctx context.Context, at scope, turns *turns) (endTurn func()) {
	nodes.retire()
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		now := time.Now()
		if !nodes.await(ctx, func(w exposure.Work) bool { return at(w.At) && w.Began.Before(now) }) {
			return nil
		}
		endTurn = turns.take(ctx)
		if endTurn == nil || nodes.awaitPaused(ctx, at, pause, time.Time{}) {
			return endTurn
		}
		nodes.pause(nil)
		endTurn()
		if !retry.Sleep(ctx, pauseRest, nil) {
			return nil
		}
	}
}

// awaitPaused waits for the connections that began at or after a time. UDP goes on in the next process.
func (nodes leavers) awaitPaused(ctx context.Context, at scope, limit time.Duration, after time.Time) bool {
	nodes.pause(at)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return nodes.await(ctx, func(w exposure.Work) bool { return at(w.At) && w.Kind != exposure.Datagrams && !w.Began.Before(after) })
}

// lastCall pauses nodes that have not come to rest within timeout. It waits only for what has just begun.
func (nodes leavers) lastCall(ctx context.Context, timeout time.Duration) {
	limit := min(timeout/10, longestLastCall)
	nodes.awaitPaused(ctx, everywhere, limit, time.Now().Add(-limit))
}
