package appliance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// startLimit is how long a node that is still starting may keep the process from becoming ready.
const startLimit = 20 * time.Second

// fleet runs a node for each object. Its loop only starts and stops them, and sums up their views.
type fleet struct {
	*shared
	cfg Config
	log *zap.Logger
	// set is nil until the list of nodes has been read.
	set      atomic.Pointer[nodeset.Set]
	spec     atomic.Pointer[exposure.Spec]
	view     atomic.Pointer[view]
	draining atomic.Bool
	// stale is set while the nodes have yet to hear of a change in DNS or health.
	stale   atomic.Bool
	hurried atomic.Bool
	wake    chan struct{}
	// forgetting lets one node be removed at a time.
	forgetting chan struct{}

	// The rest belongs to the loop.
	jobs      map[string]*job // the latest for each object
	handedOut *exposure.Spec
	unlisted  []exposure.Problem // of the objects that found the list of nodes full
	began     time.Time
}

func newFleet(cfg Config, process *shared, log *zap.Logger) *fleet {
	f := &fleet{shared: process, cfg: cfg, log: log, jobs: map[string]*job{}, wake: make(chan struct{}, 1), forgetting: make(chan struct{}, 1)}
	f.view.Store(startingView())
	return f
}

// Format prints none of the credentials that the fleet holds, whatever the verb.
func (*fleet) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[nodes]") }

func (f *fleet) readiness() view { return f.view.Load().during(f.draining.Load()) }
func (f *fleet) changed()        { retry.Wake(f.wake) }

func (f *fleet) publish(spec exposure.Spec) {
	f.spec.Store(&spec)
	f.changed()
}

func (f *fleet) refresh() {
	f.stale.Store(true)
	f.changed()
}

func (f *fleet) skipDrain() {
	f.hurried.Store(true)
	f.changed()
}

func (f *fleet) run(ctx context.Context) error {
	ctx, failure := watchForFailure(ctx, f.skipDrain)
	recorders := startRecorders(ctx, failure, f.cfg.Recorders, f.changed)
	store := startWorkers(ctx, failure)
	store.start(f.keepSetOpen)
	defer context.AfterFunc(ctx, f.changed)()
	for ctx.Err() == nil || len(f.jobs) > 0 {
		f.draining.Store(ctx.Err() != nil)
		wait := f.turn(ctx)
		if ctx.Err() == nil || len(f.jobs) > 0 {
			retry.Sleep(store.ctx, wait, f.wake)
		}
	}
	f.draining.Store(true)
	store.stop()
	recorders.stop()
	return failure.result()
}

func (f *fleet) keepSetOpen(ctx context.Context) error {
	set, err := nodeset.Open(ctx, *f.cfg.PerObject, f.cfg.Node, f.changed)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	if err := set.CheckUsable(); err != nil {
		return errors.Join(err, set.Close())
	}
	f.set.Store(set)
	f.changed()
	set.KeepSaved(ctx)
	<-ctx.Done()
	return set.Close()
}

// turn returns how soon time alone makes another necessary. Nodes start under ctx, and drain when it ends.
func (f *fleet) turn(ctx context.Context) (wait time.Duration) {
	spec, set := f.spec.Load(), f.set.Load()
	if spec == nil {
		return time.Hour
	}
	next := &view{
		revision: spec.Revision, plan: &exposure.Plan{}, resources: spec.Resources, leading: true,
		nodes: map[string]*view{}, problems: exposure.Compile(exposure.Spec{Problems: spec.Problems}, exposure.Facts{}).Problems,
	}
	maps.DeleteFunc(f.jobs, func(_ string, j *job) bool { return j.isDone() })
	wait = time.Hour // the clock may be set meanwhile
	if set == nil || spec.Incomplete {
		next.problems = append(next.problems, exposure.Wait("reading what to expose"))
	} else {
		f.began = cmp.Or(f.began, time.Now())
		f.handOut(ctx, spec, set)
		next.problems = append(next.problems, f.unlisted...)
		f.collect(next)
		f.keepNames(set, next)
		wait = min(wait, f.forgetDue(ctx, spec, set, next))
	}
	f.passOnSignals()
	next.problems = record(f.cfg.Recorders, f.report(spec, next))

	last := f.view.Load()
	f.judge(last, next)
	f.view.Store(next)
	logProblems(f.log, last.problems, next.problems)
	if next.ready && !last.ready {
		f.log.Info("ready", zap.Int("nodes", len(next.nodes)))
	}
	if left := startLimit - time.Since(f.began); left > 0 {
		wait = min(wait, left)
	}
	return wait
}

// handOut gives each node its part of a new Spec, and stops at once those that have none.
func (f *fleet) handOut(ctx context.Context, spec *exposure.Spec, set *nodeset.Set) {
	if spec == f.handedOut && len(f.unlisted) == 0 {
		return
	}
	isNew := spec != f.handedOut
	f.handedOut, f.unlisted = spec, nil
	wanted := map[string]bool{}
	for _, n := range spec.Nodes {
		if n.Refused {
			continue
		}
		wanted[n.Object] = true
		switch last := f.jobs[n.Object]; {
		case last != nil && last.serves():
			if isNew {
				last.publish(spec.Of(n))
			}
		case ctx.Err() != nil:
		case set.Enter(n.Object):
			f.jobs[n.Object] = f.startNode(ctx, n.Object, spec.Of(n), set, last)
		default:
			f.unlisted = append(f.unlisted, exposure.NewProblem(exposure.Origin{Object: n.Object}, exposure.NodeLimit,
				"it gets no node, since too many are kept for objects that have gone", "wait until some are forgotten, or lower --forget-after"))
		}
	}
	for object, j := range f.jobs {
		if j.serves() && !wanted[object] {
			j.log.Info("stopping the node, since its object has gone or is refused")
			j.stopAtOnce()
		}
	}
}

func (f *fleet) passOnSignals() {
	stale, hurried := f.stale.Swap(false), f.hurried.Load()
	for _, j := range f.jobs {
		if stale {
			j.refresh()
		}
		if hurried {
			j.skipDrain()
		}
	}
}

func (f *fleet) collect(next *view) {
	for _, object := range slices.Sorted(maps.Keys(f.jobs)) {
		if j := f.jobs[object]; j.serves() {
			next.nodes[object] = j.view()
		} else if !j.stopped {
			next.problems = append(next.problems, j.problems()...)
		}
	}
}

// keepNames stores the name of each node that has joined.
func (f *fleet) keepNames(set *nodeset.Set, next *view) {
	next.names = map[string]string{}
	err := set.Update(func(entries map[string]nodeset.Entry) {
		for object, node := range next.nodes {
			entry := entries[object]
			if len(node.plan.Addrs) > 0 {
				entry.FQDN = node.plan.FQDN
			}
			entries[object] = entry
		}
		for object, entry := range entries {
			next.names[object] = entry.FQDN
		}
	})
	if err != nil {
		next.problems = append(next.problems, listNotSaved(err))
	}
	next.problems = append(next.problems, set.Problems()...)
}

func (f *fleet) report(spec *exposure.Spec, next *view) exposure.Report {
	report := exposure.Report{
		Revision: spec.Revision, Plan: next.plan, Problems: next.problems, Incomplete: spec.Incomplete, Draining: f.draining.Load(),
		Nodes: make(map[string]exposure.Report, len(next.nodes)), StoredNames: next.names,
	}
	for object, node := range next.nodes {
		own := exposure.Report{Revision: node.revision, Plan: node.plan, Problems: node.problems}
		if len(node.plan.Addrs) == 0 || node.heldBack { // what ails the node is then why the object is not served
			own.Problems = exposure.About(object, node.problems)
		}
		report.Nodes[object] = own
	}
	return report
}

// judge makes the process ready once each node serves or has a fault, unless none serves. Once
// it is ready, a node that starts is no reason to take that back.
func (f *fleet) judge(last, next *view) {
	serving, starting := 0, 0
	for _, node := range next.nodes {
		switch {
		case node.ready:
			serving++
		case !slices.ContainsFunc(node.problems, func(p exposure.Problem) bool { return isFault(p) && !isStarting(p) }):
			starting++
		}
	}
	switch {
	case slices.ContainsFunc(next.problems, isStarting):
	case starting > 0 && last.ready:
		next.ready = true
	case starting > 0 && (serving == 0 || time.Since(f.began) < startLimit):
	case serving == 0 && len(next.resources) > 0:
		next.problems = append(next.problems, nothingServed())
	default:
		next.ready = true
	}
}
