package appliance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// startLimit is how long an object's node that is still starting may keep the process from becoming ready.
const startLimit = 20 * time.Second

// fleet runs the nodes of a process. Its loop assigns objects to them, starts and stops them, and sums up their states.
type fleet struct {
	*shared
	cfg     Config
	failure *failure
	// specs has the latest of each source, or nil.
	specs []atomic.Pointer[exposure.Spec]
	// set is nil unless objects get nodes, and the list of those has been read.
	set      atomic.Pointer[nodeset.Set]
	state    atomic.Pointer[fleetState]
	draining atomic.Bool
	hurried  atomic.Bool
	// These are set while there is a Spec to assign, news of DNS or health for the nodes, and news of a Recorder for the home node.
	published, stale, recorded atomic.Bool
	wake                       chan struct{}
	// forgetting lets one node be removed at a time.
	forgetting chan struct{}

	// The rest belongs to the loop.
	assigner exposure.Assigner
	assigned *exposure.Fleet // nil until each source has published
	// handedOut is the last that the nodes were given.
	handedOut *exposure.Fleet
	jobs      map[string]*job    // the latest for each node
	unlisted  []exposure.Problem // of the objects that found the list of nodes full
	began     time.Time
}

func newFleet(cfg Config, process *shared) *fleet {
	if cfg.Group != nil {
		cfg.Node.Vault = cfg.Group
		cfg.Recorders = slices.Concat([]Recorder[exposure.Report]{cfg.Group}, cfg.Recorders)
	}
	f := &fleet{
		shared: process, cfg: cfg, specs: make([]atomic.Pointer[exposure.Spec], len(cfg.Sources)), jobs: map[string]*job{},
		assigner: exposure.Assigner{Placement: cfg.Placement}, wake: make(chan struct{}, 1), forgetting: make(chan struct{}, 1),
	}
	f.state.Store(&fleetState{nodes: map[string]*nodeState{exposure.Home: startingState()}})
	return f
}

// Format prints none of the credentials that the fleet holds, whatever the verb.
func (*fleet) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[nodes]") }

func (f *fleet) changed()         { retry.Wake(f.wake) }
func (f *fleet) refresh()         { f.signal(&f.stale) }
func (f *fleet) skipDrain()       { f.signal(&f.hurried) }
func (f *fleet) recorderChanged() { f.signal(&f.recorded) }

func (f *fleet) signal(flag *atomic.Bool) {
	flag.Store(true)
	f.changed()
}

func (f *fleet) publish(source int, spec exposure.Spec) {
	f.specs[source].Store(&spec)
	f.signal(&f.published)
}

func (f *fleet) noteDown(down map[netip.AddrPort]string) {
	f.down.Store(&down)
	f.refresh()
}

// run returns once ctx has ended and every node has drained.
func (f *fleet) run(ctx context.Context) {
	// The Recorders stop last, so that they save what the nodes write as they stop.
	recorders := startRecorders(ctx, f.failure, f.cfg.Recorders, f.recorderChanged)
	defer recorders.stop()
	if writer := f.cfg.StatusWriter; writer != nil {
		recorders.start(func(ctx context.Context) error { return writer.Run(ctx, f.changed) })
	}
	store := startWorkers(ctx, f.failure)
	defer store.stop()
	if f.cfg.Placement.NodePerObject {
		store.start(f.keepSetOpen)
	}
	defer context.AfterFunc(ctx, f.changed)()
	for {
		wait := f.turn(ctx)
		if ctx.Err() != nil && len(f.jobs) == 0 {
			return
		}
		retry.Sleep(store.ctx, wait, f.wake)
	}
}

func (f *fleet) keepSetOpen(ctx context.Context) error {
	set, err := nodeset.Open(ctx, nodeset.Config{StoreOf: f.cfg.StoreOf, ForgetAfter: f.cfg.ForgetAfter}, f.cfg.Node, f.recorderChanged)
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
	wait = time.Hour // the clock may be set meanwhile
	if f.published.Swap(false) {
		f.assign()
	}
	if f.assigned == nil {
		return wait
	}
	shared, set := f.assigned.Shared, f.set.Load()
	next := &fleetState{nodes: map[string]*nodeState{}, problems: slices.Clip(shared.Problems), resources: shared.Resources}
	maps.DeleteFunc(f.jobs, func(_ string, j *job) bool { return j.isDone() })
	f.draining.Store(ctx.Err() != nil) // after that, so that a node which has stopped is never reported as missing
	awaitsList := f.cfg.Placement.NodePerObject && set == nil
	if !awaitsList {
		f.handOut(ctx, set)
	}
	f.passOnSignals()
	f.collect(next)
	var names map[string]string
	if next.nodes[exposure.Home] == nil && (awaitsList || shared.Incomplete) {
		next.problems = append(next.problems, exposure.Wait("reading what to expose"))
	}
	if set != nil && !shared.Incomplete {
		f.began = cmp.Or(f.began, time.Now())
		names = f.keepNames(set, next)
		wait = min(wait, f.forgetDue(ctx, set, names, next))
	}
	f.record(next, names)

	last := f.state.Load()
	f.judge(last, next)
	f.state.Store(next)
	logProblems(f.cfg.Logger, last.problems, next.problems)
	if next.ready && !last.ready && set != nil {
		f.cfg.Logger.Info("ready", zap.Int("nodes", len(next.nodes)))
	}
	if left := startLimit - time.Since(f.began); left > 0 {
		wait = min(wait, left)
	}
	return wait
}

// assign waits until each source has published.
func (f *fleet) assign() {
	var specs []exposure.Spec
	for i := range f.specs {
		spec := f.specs[i].Load()
		if spec == nil {
			return
		}
		specs = append(specs, *spec)
	}
	f.assigned = new(f.assigner.Assign(specs...))
	pools := f.assigned.Shared.Pools
	f.suspects.Store(new(pools.Suspects(f.adminPort)))
	f.resolver.Follow(pools.Names())
}

// handOut gives each node its Spec, and stops at once those that have none.
func (f *fleet) handOut(ctx context.Context, set *nodeset.Set) {
	isNew := f.assigned != f.handedOut
	if !isNew && len(f.unlisted) == 0 {
		return
	}
	f.handedOut, f.unlisted = f.assigned, nil
	wanted := map[string]bool{}
	for n := range f.assigned.Running {
		wanted[n.Object] = true
		switch last := f.jobs[n.Object]; {
		case last != nil && last.serves():
			if isNew {
				last.publish(f.specOf(n))
			}
		case ctx.Err() != nil:
		case n.Object == exposure.Home || set.Enter(n.Object):
			f.jobs[n.Object] = f.startNode(ctx, n.Object, f.specOf(n), set, last)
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

func (f *fleet) specOf(n exposure.FleetNode) exposure.Spec {
	if f.cfg.Prepare == nil {
		return f.assigned.SpecOf(n)
	}
	return f.cfg.Prepare(f.assigned.SpecOf(n))
}

func (f *fleet) passOnSignals() {
	stale, recorded, hurried := f.stale.Swap(false), f.recorded.Swap(false), f.hurried.Load()
	for object, j := range f.jobs {
		if stale || recorded && object == exposure.Home {
			j.refresh()
		}
		if hurried {
			j.skipDrain()
		}
	}
}

func (f *fleet) collect(next *fleetState) {
	next.problems = append(next.problems, f.unlisted...)
	for _, object := range slices.Sorted(maps.Keys(f.jobs)) {
		if j := f.jobs[object]; j.serves() {
			next.nodes[object] = j.state()
		} else if !j.stopped {
			next.problems = append(next.problems, j.problems()...)
		}
	}
}

// record tells the StatusWriter, and also the Recorders if there is no home node to do that.
func (f *fleet) record(next *fleetState, names map[string]string) {
	shared, home := f.assigned.Shared, next.home()
	process := exposure.Report{Revision: shared.Revision, Plan: home.Plan, Incomplete: shared.Incomplete, Draining: f.draining.Load()}
	if next.nodes[exposure.Home] == nil {
		process.Problems = next.problems
		next.problems = record(f.cfg.Recorders, process)
	} else {
		process.Revision = home.revision
		process.Follower = !home.leading && !f.cfg.Placement.NodePerObject // no other pod speaks for the nodes of objects
	}
	if f.cfg.StatusWriter == nil {
		return
	}
	report := exposure.FleetReport{Nodes: make(map[string]exposure.Report, len(next.nodes)), StoredNames: names}
	report.Addresses, report.Copies = f.assigned.Addresses, f.assigned.Copies
	for object, node := range next.nodes {
		own := exposure.Report{Revision: node.revision, Plan: node.Plan, Problems: node.problems}
		if len(node.Plan.Addrs) == 0 || node.heldBack { // what ails the node is then why the object is not served
			own.Problems = exposure.About(object, node.problems)
		}
		report.Nodes[object] = own
	}
	process.Problems = slices.Concat(home.problems, next.problems)
	report.Nodes[exposure.Home] = process
	next.problems = append(next.problems, f.cfg.StatusWriter.Record(report)...)
}

// judge makes the process ready once each node serves or has a fault, unless none serves. Once it is
// ready, a node that starts is no reason to take that back. A process of one node is as ready as that is.
func (f *fleet) judge(last, next *fleetState) {
	serving, starting := 0, 0
	for _, node := range next.nodes {
		switch {
		case node.Ready:
			serving++
		case !slices.ContainsFunc(node.problems, func(p exposure.Problem) bool { return isFault(p) && !isStarting(p) }):
			starting++
		}
	}
	switch home := next.nodes[exposure.Home]; {
	case home != nil && !home.Ready && !f.cfg.Placement.NodePerObject, slices.ContainsFunc(next.problems, isStarting):
	case starting > 0 && last.ready:
		next.ready = true
	case starting > 0 && (serving == 0 || time.Since(f.began) < startLimit):
	case serving == 0 && len(next.resources)+len(next.nodes) > 0 && !f.draining.Load():
		next.problems = append(next.problems, nothingServed())
	default:
		next.ready = true
	}
}
