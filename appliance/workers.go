package appliance

import (
	"context"
	"errors"
	"sync"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// failure collects the errors of parts that cannot go on.
type failure struct {
	skipDrain func()
	stop      context.CancelFunc

	mu  sync.Mutex
	err error
}

// watchForFailure returns a context that also ends with the first error, or the first panic of a worker.
func watchForFailure(ctx context.Context, skipDrain func()) (context.Context, *failure) {
	ctx, stop := context.WithCancel(ctx)
	f := &failure{skipDrain: skipDrain, stop: stop}
	return contain.WithNode(ctx, f.note), f
}

// note does nothing for nil.
func (f *failure) note(err error) {
	if err == nil {
		return
	}
	f.mu.Lock()
	f.err = errors.Join(f.err, err)
	f.mu.Unlock()
	f.skipDrain()
	f.stop()
}

// result is for when all parts have stopped.
func (f *failure) result() error {
	f.stop()
	return f.err
}

// workers run until they are stopped, whatever becomes of the context that they came from.
type workers struct {
	ctx     context.Context
	cancel  context.CancelFunc
	failure *failure
	running sync.WaitGroup
}

func startWorkers(ctx context.Context, failure *failure) *workers {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	return &workers{ctx: ctx, cancel: cancel, failure: failure}
}

func startRecorders(ctx context.Context, failure *failure, recorders []Recorder[exposure.Report], changed func()) *workers {
	w := startWorkers(ctx, failure)
	for _, r := range recorders {
		w.start(func(ctx context.Context) error { return r.Run(ctx, changed) })
	}
	return w
}

func (w *workers) start(run func(context.Context) error) {
	w.running.Go(contain.Worker(w.ctx, func() { w.failure.note(run(w.ctx)) }))
}

func (w *workers) stop() {
	w.cancel()
	w.running.Wait()
}
