package appliance

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// choreTimeout bounds one attempt to rename or remove a node.
const choreTimeout = time.Minute

// task is what a job does with its node.
type task int

const (
	runs task = iota
	// forgets is for a node whose time is up, and forgetsNow for one that the user has named.
	forgets
	forgetsNow
	freesName
	// leads holds the state that pods share.
	leads
)

// job runs one node, renames it or removes it. It tries again after each failure, until it is stopped.
type job struct {
	log     *zap.Logger
	task    task
	cancel  context.CancelFunc
	done    chan struct{}
	stopped bool // belongs to the fleet's loop
	// tenure is nil in a lone process. The job ends it, unless it is borrowed from the job that leads.
	tenure     *placement.Tenure
	isBorrowed bool

	mu      sync.Mutex
	spec    exposure.Spec
	loop    *nodeLoop // nil between attempts
	failure []exposure.Problem
}

// Format prints none of the credentials that the job holds, whatever the verb.
func (*job) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[job]") }

// startJob first waits for the node's last job, which may be nil. Two must never have the same state open.
func (f *fleet) startJob(ctx context.Context, j *job, last *job, backoff retry.Backoff, attempt func(context.Context) []exposure.Problem) *job {
	ctx, j.cancel = context.WithCancel(ctx)
	j.done = make(chan struct{})
	go func() {
		defer f.changed()
		defer close(j.done)
		defer j.cancel()
		if !j.isBorrowed {
			defer j.tenure.End()
		}
		if last != nil {
			last.cancel()
			<-last.done
		}
		for again := ctx.Err() == nil; again; again = backoff.Wait(ctx) {
			failure := attempt(ctx)
			if failure == nil {
				return
			}
			j.fail(failure)
			f.changed()
		}
	}()
	return j
}

// startNode makes a job that outlives ctx, since it serves through the drain.
func (f *fleet) startNode(ctx context.Context, n exposure.FleetNode, spec exposure.Spec, set *nodeset.Set, last *job, tenure *placement.Tenure) *job {
	j := &job{log: f.cfg.Logger, spec: spec, tenure: tenure, isBorrowed: n.ID == exposure.Home}
	if n.ID != exposure.Home {
		j.log = j.log.With(zap.String("app", n.Object()))
	}
	backoff := retry.Backoff{Min: 2 * time.Second, Max: time.Minute}
	return f.startJob(context.WithoutCancel(ctx), j, last, backoff, func(ctx context.Context) []exposure.Problem {
		err := contain.Node(func() error { return f.runNode(ctx, j, n.ID, set) })
		j.tenure.NoteFailure(err)
		if err == nil || set == nil { // a process that can have no other node ends with this one
			f.failure.note(err)
			return nil
		}
		problem := exposure.NewProblem(exposure.Origin{}, exposure.NodeFailed, err.Error(),
			"follow the message in `tsappliance status`; the node is started again by itself")
		logProblems(j.log, j.problems(), []exposure.Problem{problem})
		return []exposure.Problem{problem}
	})
}

func (f *fleet) runNode(ctx context.Context, j *job, id string, set *nodeset.Set) error {
	cfg := nodeConfig{Config: f.cfg}
	cfg.Node.Opened = f.store.Load()
	if id != exposure.Home {
		cfg = f.appsConfig(id, set)
		cfg.app = "node " + id // which no namespace can be called
		if err := cfg.prepareToJoin(j.currentSpec(), j.log); err != nil {
			return err
		}
	} else if set != nil {
		cfg.Node = set.Home()
	}
	cfg.tenure = j.tenure
	loop, err := newNodeLoop(cfg, f.shared, j.log, f.changed)
	if err != nil {
		return err
	}
	j.setLoop(loop)
	defer j.setLoop(nil)
	return loop.run(ctx)
}

// appsConfig leaves out all that is the home node's.
func (f *fleet) appsConfig(id string, set *nodeset.Set) nodeConfig {
	cfg := nodeConfig{Config: f.cfg}
	cfg.Placement.Hostname, cfg.Recorders, cfg.Group, cfg.LocalAPI = "", nil, nil, localapi.Config{}
	var store nodeset.Store
	cfg.Node, store = set.Node(id)
	if recorder, records := store.(Recorder[exposure.Report]); records {
		cfg.Recorders, cfg.runsRecorders = []Recorder[exposure.Report]{recorder}, true
	}
	return cfg
}

// prepareToJoin gives an app's node what it asks for, and the identity that another program had for it.
func (cfg *nodeConfig) prepareToJoin(spec exposure.Spec, log *zap.Logger) error {
	if key := spec.Joining.AuthKey; key != "" {
		cfg.Node.Credentials = node.Credentials{AuthKey: node.Secret(key)}
	}
	cfg.Node.Ephemeral = cfg.Node.Ephemeral || spec.Joining.Ephemeral
	if cfg.Node.Ephemeral || cfg.Node.OpenStore != nil {
		return nil
	}
	from, err := node.Adopt(cfg.Node.StateDir, spec.Hostname, cfg.AdoptFrom)
	if from != "" {
		log.Info("adopted a node", zap.String("from", from))
	}
	return err
}

// startChore renames or removes a node. Since that starts tsnet, only one does so at a time.
func (f *fleet) startChore(ctx context.Context, id string, what task, last *job, do func(context.Context, *zap.Logger) error) *job {
	j := &job{log: f.cfg.Logger.With(zap.String("app", id)), task: what, tenure: f.leadTenure(), isBorrowed: true}
	action, result := "removal", "the node is forgotten"
	if what == freesName {
		action, result = "change of its name", "the node has given its name to another"
	}
	return f.startJob(ctx, j, last, retry.Backoff{Min: 5 * time.Second, Max: time.Hour}, func(ctx context.Context) []exposure.Problem {
		select {
		case f.choreSlot <- struct{}{}:
			defer func() { <-f.choreSlot }()
		case <-ctx.Done():
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, choreTimeout)
		defer cancel()
		if err := contain.Node(func() error { return do(ctx, j.log) }); err != nil {
			return []exposure.Problem{exposure.NewProblem(exposure.Origin{Object: id}, exposure.NodeNotRemoved, err.Error(),
				"follow the message in `tsappliance status`; the "+action+" is tried again by itself").AsWarning()}
		}
		j.log.Info(result)
		f.signal(&f.listChanged)
		return nil
	})
}

func (j *job) serves() bool { return j.task == runs && !j.stopped }

func (j *job) isDone() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (j *job) stopAtOnce() {
	j.stopped = true
	j.cancel()
}

// currentLoop may return nil.
func (j *job) currentLoop() *nodeLoop {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.loop
}

func (j *job) currentSpec() exposure.Spec {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.spec
}

func (j *job) publish(spec exposure.Spec) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.spec = spec
	j.informLocked()
}

func (j *job) setLoop(loop *nodeLoop) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.loop = loop
	j.informLocked()
}

func (j *job) refresh() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.informLocked()
}

func (j *job) informLocked() {
	if j.loop != nil {
		j.loop.publish(j.spec)
	}
}

func (j *job) fail(problems []exposure.Problem) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = problems
}

func (j *job) problems() []exposure.Problem {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failure
}

// state shows the last failure until an attempt has got further than starting.
func (j *job) state() *nodeState {
	j.mu.Lock()
	defer j.mu.Unlock()
	latest := startingState()
	if j.loop != nil {
		latest = j.loop.state.Load()
	}
	if !slices.ContainsFunc(latest.problems, isStarting) {
		j.failure = nil
	}
	if j.failure == nil {
		return latest
	}
	named := &exposure.Plan{PlannedSite: exposure.PlannedSite{FQDN: j.spec.Hostname}, Hostname: j.spec.Hostname}
	return &nodeState{Node: admin.Node{Plan: named}, revision: j.spec.Revision, problems: j.failure}
}
