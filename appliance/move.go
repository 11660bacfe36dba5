package appliance

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// moveTakes is how long the next move waits for an app to serve in its new pod.
	moveTakes = 2 * time.Second
	// lookAgain spaces the looks at the placement during a move.
	lookAgain = 10 * time.Millisecond
	// An app that need not move gets sparePatience to come to rest, and is then left alone for spareRest.
	sparePatience, spareRest = 3 * time.Second, time.Minute
	// busyAfter is the age of a connection or a request that makes its app busy.
	busyAfter = time.Second
)

// turns lets apps move one by one, while some pod would take them. A turn that takes too long ends by itself.
type turns struct {
	slot    chan struct{}
	longest time.Duration
	pod     *placement.Pod
}

// newTurns leaves time for all apps well within timeout.
func newTurns(pod *placement.Pod, apps int, timeout time.Duration) *turns {
	return &turns{make(chan struct{}, 1), min(timeout*2/3/time.Duration(apps), moveTakes), pod}
}

// take returns nil if ctx ends first. Nil turns need no other pod, and never wait.
func (t *turns) take(ctx context.Context) (end func()) {
	if t == nil {
		return func() {}
	}
	select {
	case t.slot <- struct{}{}:
	case <-ctx.Done():
		return nil
	}
	end = sync.OnceFunc(func() { <-t.slot })
	if !awaitTrue(ctx, t.pod.HasTaker) {
		end()
		return nil
	}
	time.AfterFunc(t.longest, end)
	return end
}

func awaitTrue(ctx context.Context, isTrue func() bool) bool {
	for !isTrue() {
		if !retry.Sleep(ctx, lookAgain, nil) {
			return false
		}
	}
	return true
}

// leave hands all nodes over, each once it has come to rest. It reports false if no pod has come to take them.
func (f *fleet) leave(ctx context.Context, jobs map[string]*job) bool {
	if len(jobs) == 0 {
		return true
	}
	if !f.pods.HasTaker() {
		f.cfg.Logger.Info("serving on until another pod can take the apps", zap.Duration("limit", f.cfg.HandoverDelay))
	}
	waiting, cancel := context.WithTimeout(ctx, f.cfg.HandoverDelay)
	defer cancel()
	if !awaitTrue(waiting, f.pods.HasTaker) {
		return false
	}
	if jobs[exposure.Home] == nil {
		f.pods.Give(placement.Lead)
	}
	limited, cancel := context.WithTimeout(ctx, f.cfg.DrainTimeout)
	defer cancel()
	turns := newTurns(f.pods.Pod, len(jobs), f.cfg.DrainTimeout)
	var moves sync.WaitGroup
	for id, j := range jobs {
		moves.Go(contain.Worker(ctx, func() {
			node := leaversOf(j)
			if endTurn := node.quietInTurn(limited, everywhere, turns); endTurn != nil {
				defer endTurn()
			} else {
				node.lastCall(ctx, f.cfg.DrainTimeout)
				j.log.Info("the app must move now; resetting the flows that are still open")
			}
			f.handOver(limited, id, j)
		}))
	}
	moves.Wait()
	return true
}

// handOver stops a node, and waits a little for it to serve in another pod.
func (f *fleet) handOver(ctx context.Context, id string, j *job) {
	served := j.state().Ready
	j.log.Info("handing the node over")
	f.pods.Give(id)
	ctx, cancel := context.WithTimeout(ctx, moveTakes)
	defer cancel()
	awaitTrue(ctx, func() bool {
		r, isPlaced := f.pods.View().Apps[id]
		return !isPlaced || r.Pod != f.pods.ID() && (r.HasJoined || !served)
	})
}

// keepEven gives apps to a pod that has too few, one at a time, until ctx ends. It moves none that is busy.
func (f *fleet) keepEven(ctx context.Context) error {
	restsUntil := map[string]time.Time{}
	for moved := false; moved && ctx.Err() == nil || retry.Sleep(ctx, placement.RenewEvery, nil); {
		maps.DeleteFunc(restsUntil, func(_ string, until time.Time) bool { return time.Now().After(until) })
		jobs := f.state.Load().jobs
		ids := slices.DeleteFunc(f.pods.Surplus(), func(id string) bool { return !restsUntil[id].IsZero() || jobs[id].isBusy() })
		moved = len(ids) > 0
		if i := slices.IndexFunc(ids, func(id string) bool { return jobs[id] == nil }); i >= 0 {
			f.pods.Give(ids[i]) // it does not run here, for want of memory perhaps
			restsUntil[ids[i]] = time.Now().Add(spareRest)
		} else if moved && !f.moveSpare(ctx, ids[0], jobs[ids[0]]) {
			restsUntil[ids[0]] = time.Now().Add(spareRest)
		}
	}
	return nil
}

// isBusy is false of a nil job.
func (j *job) isBusy() bool {
	if j == nil {
		return false
	}
	isOld := func(w exposure.Work) bool { return w.Kind != exposure.WebConnection && time.Since(w.Began) > busyAfter }
	return slices.ContainsFunc(leaversOf(j), func(n *nodeLoop) bool { return slices.ContainsFunc(n.work(), isOld) })
}

// moveSpare reports whether the app came to rest, and has gone.
func (f *fleet) moveSpare(ctx context.Context, id string, j *job) bool {
	limited, cancel := context.WithTimeout(ctx, sparePatience)
	defer cancel()
	node := leaversOf(j)
	if node.quietInTurn(limited, everywhere, newTurns(f.pods.Pod, 1, sparePatience)) != nil {
		f.handOver(ctx, id, j)
		return true
	}
	for _, n := range node {
		if ctx.Err() == nil { // or else the drain has begun
			n.web.Resume()
		}
	}
	return false
}
