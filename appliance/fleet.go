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
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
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
	// store is nil unless objects are read, and the process's own state has been opened.
	store atomic.Pointer[node.Store]
	// set is nil unless objects get nodes, and the list of those has been read.
	set      atomic.Pointer[nodeset.Set]
	state    atomic.Pointer[fleetState]
	draining atomic.Bool
	hurried  atomic.Bool
	// These are set while there is a Spec to assign, news of DNS or health for the nodes, and news of a Recorder for the home node.
	published, stale, recorded atomic.Bool
	// listChanged is set once a stored node has been renamed or removed.
	listChanged     atomic.Bool
	wake, choreSlot chan struct{}
	forgetRequests  chan forgetRequest

	// The rest belongs to the loop.
	assigner exposure.Assigner
	holders  holderStore
	assigned *exposure.Fleet // nil until each source has published
	// handedOut is the last that the nodes were given.
	handedOut *exposure.Fleet
	jobs      map[string]*job    // the latest for each node
	unlisted  []exposure.Problem // of the objects that found the list of nodes full
	// waiting has the nodes whose names another still has, and since when.
	waiting map[string]time.Time
	room    nodeRoom
	began   time.Time
}

func newFleet(cfg Config, process *shared) *fleet {
	if cfg.Group != nil {
		cfg.Node.Vault = cfg.Group
		cfg.Recorders = slices.Concat([]Recorder[exposure.Report]{cfg.Group}, cfg.Recorders)
	}
	f := &fleet{
		shared: process, cfg: cfg, specs: make([]atomic.Pointer[exposure.Spec], len(cfg.Sources)), jobs: map[string]*job{},
		assigner: exposure.Assigner{Placement: cfg.Placement}, wake: make(chan struct{}, 1), choreSlot: make(chan struct{}, 1),
		forgetRequests: make(chan forgetRequest, maxForgetRequests), holders: holderStore{group: cfg.Group, log: cfg.Logger},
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
	if f.opensStore() {
		store.start(f.keepStoreOpen)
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

// opensStore reports whether the process keeps more in its own state than the home node does.
func (f *fleet) opensStore() bool {
	return f.cfg.Placement.NodePerObject || f.cfg.ReadsObjects && f.cfg.Group == nil
}

func (f *fleet) keepStoreOpen(ctx context.Context) error {
	store, err := node.OpenStore(ctx, f.cfg.Node, f.recorderChanged)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	if f.cfg.Placement.NodePerObject {
		set := nodeset.New(nodeset.Config{StoreOf: f.cfg.StoreOf, ForgetAfter: f.cfg.ForgetAfter}, f.cfg.Node, store)
		if err := set.CheckUsable(); err != nil {
			return errors.Join(err, store.Close())
		}
		f.set.Store(set)
	}
	f.store.Store(store)
	f.signal(&f.listChanged)
	store.KeepSaved(ctx)
	<-ctx.Done()
	return store.Close()
}

// turn returns how soon time alone makes another necessary. Nodes start under ctx, and drain when it ends.
func (f *fleet) turn(ctx context.Context) (wait time.Duration) {
	wait = time.Hour                         // the clock may be set meanwhile
	listChanged := f.listChanged.Swap(false) // first, so that no change goes unseen
	store, set := f.store.Load(), f.set.Load()
	awaitsStore := f.opensStore() && store == nil
	if listChanged {
		f.reconsider()
	}
	f.recall(store)
	if f.published.Swap(false) {
		f.assign(set, awaitsStore)
	}
	if f.assigned == nil {
		return wait
	}
	shared := f.assigned.Shared
	next := &fleetState{nodes: map[string]*nodeState{}, objects: map[string][]string{}}
	next.problems, next.resources = slices.Clip(shared.Problems), shared.Resources
	maps.DeleteFunc(f.jobs, func(_ string, j *job) bool { return j.isDone() })
	f.draining.Store(ctx.Err() != nil) // after that, so that a node which has stopped is never reported as missing
	if !awaitsStore {
		f.handOut(ctx, set)
	}
	if len(f.waiting) > 0 {
		wait = time.Second
	}
	wait = min(wait, f.room.recheckIn())
	f.passOnSignals()
	f.collect(next)
	var names map[string]string
	if next.nodes[exposure.Home] == nil && shared.Incomplete {
		next.problems = append(next.problems, exposure.Wait("reading what to expose"))
	}
	if set != nil && !shared.Incomplete {
		f.began = cmp.Or(f.began, time.Now())
		names = f.keepNames(set, next)
		wait = min(wait, f.forgetDue(ctx, set, next))
	}
	if !shared.Incomplete {
		next.problems = append(next.problems, f.holders.save(store, f.assigner.Stored.Holders)...)
	}
	f.record(next, names)

	last := f.state.Load()
	f.judge(last, next)
	f.state.Store(next)
	f.recall(store) // the home node may have joined
	logProblems(f.cfg.Logger, last.problems, next.problems)
	if next.ready && !last.ready && set != nil {
		f.cfg.Logger.Info("ready", zap.Int("nodes", len(next.nodes)))
	}
	if left := startLimit - time.Since(f.began); left > 0 {
		wait = min(wait, left)
	}
	return wait
}

// assign waits until each source has published. It assigns no object until it is known who holds what.
func (f *fleet) assign(set *nodeset.Set, awaitsStore bool) {
	var specs []exposure.Spec
	for i := range f.specs {
		spec := f.specs[i].Load()
		if spec == nil {
			return
		}
		specs = append(specs, *spec)
	}
	if awaitsStore || f.cfg.ReadsObjects && !f.holders.isLoaded {
		specs = append(specs, exposure.Spec{Incomplete: true})
	}
	if set != nil {
		f.assigner.Stored.Nodes = set.Stored()
	}
	f.assigned = new(f.assigner.Assign(specs...))
	pools := f.assigned.Shared.Pools
	f.suspects.Store(new(pools.Suspects(f.adminPort)))
	f.resolver.Follow(pools.Names())
}

// handOut gives each node its Spec, and stops at once those that have none.
func (f *fleet) handOut(ctx context.Context, set *nodeset.Set) {
	isNew := f.assigned != f.handedOut
	refitted := f.fitNodes()
	if !isNew && !refitted && len(f.unlisted)+len(f.waiting) == 0 {
		return
	}
	f.handedOut, f.unlisted = f.assigned, nil
	rivals, waiting := newNameRivals(set, f.assigned), map[string]time.Time{}
	for id, j := range f.jobs {
		if j.serves() && (!rivals.running[id] || f.room.leavesOut(id)) {
			j.log.Info("stopping the node, since its object has gone or is refused")
			j.stopAtOnce()
		}
	}
	for n := range f.assigned.Running {
		if f.room.leavesOut(n.ID) {
			continue
		}
		_, hasWaited := f.waiting[n.ID]
		waits := f.awaitsName(ctx, n, rivals, set, waiting)
		if waits {
			n.Hostname, n.Alias = rivals.nodes[n.ID].Label(), n.Hostname
		}
		switch last := f.jobs[n.ID]; {
		case last != nil && last.serves():
			if isNew || hasWaited {
				last.publish(f.specOf(n))
			}
		case ctx.Err() != nil, waits && n.Hostname == "":
		case n.ID == exposure.Home || set.Enter(n.ID):
			f.jobs[n.ID] = f.startNode(ctx, n, f.specOf(n), set, last)
		default:
			f.unlisted = append(f.unlisted, exposure.NewProblem(exposure.Origin{Object: n.Object()}, exposure.NodeLimit,
				"it gets no node, since too many are kept for objects that have gone", "run `tsappliance forget` on some, or lower --forget-after"))
		}
	}
	f.waiting = waiting
}

func (f *fleet) specOf(n exposure.FleetNode) exposure.Spec {
	if f.cfg.Prepare == nil {
		return f.assigned.SpecOf(n)
	}
	return f.cfg.Prepare(f.assigned.SpecOf(n))
}

func (f *fleet) passOnSignals() {
	stale, recorded, hurried := f.stale.Swap(false), f.recorded.Swap(false), f.hurried.Load()
	for id, j := range f.jobs {
		if stale || recorded && id == exposure.Home {
			j.refresh()
		}
		if hurried {
			j.skipDrain()
		}
	}
}

func (f *fleet) collect(next *fleetState) {
	next.problems = append(next.problems, f.unlisted...)
	for n := range f.assigned.Running {
		if j := f.jobs[n.ID]; j != nil && j.serves() {
			next.nodes[n.ID], next.objects[n.ID] = j.state(), n.Objects
		} else if problem, isRefused := f.room.refused[n.ID]; isRefused {
			next.problems = append(next.problems, exposure.About([]exposure.Problem{problem}, n.Objects...)...)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(f.jobs)) {
		if j := f.jobs[id]; j.task != runs && !j.stopped {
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
	for id, node := range next.nodes {
		own := exposure.Report{Revision: node.revision, Plan: node.Plan, Objects: next.objects[id], Problems: node.problems}
		if len(node.Plan.Addrs) == 0 || node.heldBack { // what ails the node is then why its objects are not served
			own.Problems = exposure.About(node.problems, own.Objects...)
		}
		report.Nodes[id] = own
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
