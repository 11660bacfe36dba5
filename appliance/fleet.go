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

	"github.com/tsappliance/tsappliance/internal/domain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// startLimit is how long an object's node that is still starting may keep the process from becoming ready.
const startLimit = 20 * time.Second

// longestRest bounds the pause after a turn of the fleet's loop.
const longestRest = 10 * time.Millisecond

// fleet runs the nodes of a process. Its loop assigns objects to them, starts and stops them, and sums up their states.
type fleet struct {
	*shared
	cfg     Config
	failure *failure
	// specs has the latest of each source, or nil.
	specs []atomic.Pointer[exposure.Spec]
	// store is nil unless objects are read or there is a Domain, and the process's own state has been opened.
	store atomic.Pointer[node.Store]
	// set is nil unless objects get nodes, and the list of those has been read.
	set      atomic.Pointer[nodeset.Set]
	state    atomic.Pointer[fleetState]
	draining atomic.Bool
	// drained is set once the nodes may stop. hurried ends when the drain is to be cut short.
	drained   atomic.Bool
	hurried   context.Context
	skipDrain context.CancelFunc
	// pods is nil unless several share the nodes.
	pods *pods
	// domain is nil unless the Config has one.
	domain *domain.Keeper
	// These are set while there is a Spec to assign, news of DNS or health for the nodes, and news of a Recorder for the home node.
	published, stale, recorded atomic.Bool
	// stateChanged is set once another pod may have written the process's own state.
	stateChanged atomic.Bool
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
	part    podsPart
	// ofDomain has the Domain's certificate.
	ofDomain exposure.Spec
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
	if cfg.Domain != nil {
		f.domain = domain.New(*cfg.Domain, cfg.Logger, f.changed)
	}
	f.hurried, f.skipDrain = context.WithCancel(context.Background())
	f.state.Store(&fleetState{nodes: map[string]*nodeState{exposure.Home: startingState()}})
	return f
}

// Format prints none of the credentials that the fleet holds, whatever the verb.
func (*fleet) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[nodes]") }

func (f *fleet) changed() { retry.Wake(f.wake) }
func (f *fleet) refresh() { f.signal(&f.stale) }

func (f *fleet) recorderChanged() {
	f.stateChanged.Store(true)
	f.signal(&f.recorded)
}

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
	if f.pods != nil {
		store.start(f.joinPods)
	}
	// This stops before the store does, so that a certificate which has just come is saved.
	domainWork := startWorkers(ctx, f.failure)
	defer domainWork.stop()
	if f.domain != nil {
		domainWork.start(f.keepDomain)
	}
	moves := startWorkers(ctx, f.failure)
	defer moves.stop()
	defer context.AfterFunc(f.hurried, moves.cancel)()
	if f.pods != nil {
		moves.start(func(context.Context) error { return f.keepEven(ctx) })
	}
	defer context.AfterFunc(ctx, f.changed)()
	for isDraining := false; ; {
		began := time.Now()
		wait := f.turn(ctx)
		if f.draining.Load() && len(f.jobs) == 0 && f.part.lead == nil {
			return
		}
		if f.draining.Load() && !isDraining {
			isDraining = true
			jobs := f.servingJobs()
			moves.start(func(ctx context.Context) error {
				defer f.signal(&f.drained)
				f.drain(ctx, jobs)
				return nil
			})
		}
		// A turn's cost grows with the nodes, and each that starts asks for several. A short rest joins them.
		retry.Sleep(store.ctx, min(4*time.Since(began), longestRest), nil)
		retry.Sleep(store.ctx, wait, f.wake)
	}
}

func (f *fleet) servingJobs() map[string]*job {
	jobs := maps.Clone(f.jobs)
	maps.DeleteFunc(jobs, func(_ string, j *job) bool { return !j.serves() })
	return jobs
}

// stopWhatMust stops the nodes that have drained or are to move, and forgets the jobs that have ended.
func (f *fleet) stopWhatMust(ctx context.Context) {
	for id, j := range f.jobs {
		if j.isDone() {
			delete(f.jobs, id)
		} else if f.drained.Load() || j.tenure.IsEnding() {
			j.stopAtOnce()
		}
	}
	f.draining.Store(ctx.Err() != nil) // after that, so that a node which has stopped is never reported as missing
}

// opensStore reports whether the process keeps more in its own state than the home node does.
func (f *fleet) opensStore() bool {
	return f.cfg.Placement.NodePerObject || (f.cfg.ReadsObjects || f.domain != nil) && f.cfg.Group == nil
}

func (f *fleet) keepStoreOpen(ctx context.Context) error {
	store, err := node.OpenStore(ctx, f.cfg.Node, f.recorderChanged)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	if f.cfg.Placement.NodePerObject {
		set := nodeset.New(nodeset.Config{StoreOf: f.storesOfNodes(), ForgetAfter: f.cfg.ForgetAfter}, f.cfg.Node, store)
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
	f.stopWhatMust(ctx)
	if f.followPods(ctx, set) || listChanged {
		f.reconsider()
	}
	f.recall(store)
	f.followDomain(store)
	if f.published.Swap(false) {
		f.assign(set, awaitsStore)
	}
	if f.assigned == nil {
		return wait
	}
	shared := f.assigned.Shared
	next := &fleetState{nodes: map[string]*nodeState{}, objects: map[string][]string{}}
	next.problems, next.resources = slices.Clip(shared.Problems), shared.Resources
	if !awaitsStore {
		f.handOut(ctx, set)
	}
	if len(f.waiting) > 0 {
		wait = time.Second
	}
	wait = min(wait, f.room.recheckIn())
	f.passOnSignals()
	f.collect(next)
	f.noteSites(next)
	f.informDomain(next)
	var names map[string]string
	if next.nodes[exposure.Home] == nil && shared.Incomplete {
		next.problems = append(next.problems, exposure.Wait("reading what to expose"))
	}
	if set != nil && !shared.Incomplete {
		f.began = cmp.Or(f.began, time.Now())
	}
	if set != nil && !shared.Incomplete && f.leads() {
		names = f.keepNames(set, next)
		wait = min(wait, f.forgetDue(ctx, set, next))
	}
	if !shared.Incomplete && f.leads() {
		next.problems = append(next.problems, f.holders.save(store, f.assigner.Stored.Holders)...)
	}
	f.informPods(set, next)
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
	specs = append(specs, f.ofDomain)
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
	if !isNew && !refitted && len(f.unlisted)+len(f.waiting) == 0 && f.pods == nil {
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
		case f.draining.Load(), waits && n.Hostname == "":
		case n.ID != exposure.Home && f.leads() && !set.Enter(n.ID):
			f.unlisted = append(f.unlisted, exposure.NewProblem(exposure.Origin{Object: n.Object()}, exposure.NodeLimit,
				"it gets no node, since too many are kept for objects that have gone", "run `tsappliance forget` on some, or lower --forget-after"))
		default:
			if tenure, mayRun := f.beginTenure(n, set, rivals.nodes); mayRun {
				f.jobs[n.ID] = f.startNode(ctx, n, f.specOf(n), set, last, tenure)
			}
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
	stale, recorded := f.stale.Swap(false), f.recorded.Swap(false)
	for id, j := range f.jobs {
		if stale || recorded && id == exposure.Home {
			j.refresh()
		}
	}
}
