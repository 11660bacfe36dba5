package kubewatch

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// startGrace is how long a new pod waits for a stored certificate or an approval
// before it writes that it lacks one. A restart then changes no status.
const startGrace = time.Second

var awaited = []exposure.Reason{exposure.CertificatePending, exposure.RouteNotApproved, exposure.VIPNotApproved, exposure.ServiceNotApproved}

// writer keeps status and Events in step with the latest Report.
type writer struct {
	client  *kube.Client
	log     *zap.Logger
	classes []string
	latest  *atomic.Pointer[inputs]
	wake    chan struct{}

	mu       sync.Mutex
	report   exposure.FleetReport
	problems []exposure.Problem

	// These belong to run.
	joinedAt map[string]time.Time // by node
	written  map[types.UID]*lastWrite
	events   map[string]writtenEvent
	placed   map[string]bool      // the objects that have an Event which names this pod
	young    map[string]time.Time // when the Events that are held back were first due
}

func newWriter(client *kube.Client, classes []string, log *zap.Logger, latest *atomic.Pointer[inputs]) *writer {
	return &writer{client: client, classes: classes, log: log, latest: latest, wake: make(chan struct{}, 1)}
}

func (w *writer) record(report exposure.FleetReport) []exposure.Problem {
	w.mu.Lock()
	defer w.mu.Unlock()
	if report.Nodes[exposure.Home].Draining {
		w.report = exposure.FleetReport{}
	} else if !maps.EqualFunc(report.Nodes, w.report.Nodes, sameForStatus) || !maps.Equal(report.Speakers, w.report.Speakers) {
		w.report = report
		retry.Wake(w.wake)
	}
	return w.problems
}

// sameForStatus reports whether two Reports would give the same statuses and Events.
func sameForStatus(a, b exposure.Report) bool {
	return a.Follower == b.Follower && a.Revision == b.Revision && slices.Equal(a.Problems, b.Problems) && slices.Equal(a.Objects, b.Objects) &&
		(a.Plan == b.Plan || a.Plan.SameButForPools(b.Plan))
}

// pass is one round of writing.
type pass struct {
	problems []exposure.Problem
	// due is how soon there is more to do, even if nothing changes.
	due time.Duration
	// tooNew holds the nodes that are within startGrace, keyed like writer.joinedAt.
	tooNew map[string]bool
}

func (p *pass) fail(problem exposure.Problem) {
	// The watches report an API server that is away.
	if problem.Reason != exposure.APIUnreachable && !slices.Contains(p.problems, problem) {
		p.problems = append(p.problems, problem)
	}
	p.due = min(p.due, 5*time.Second)
}

func (w *writer) run(ctx context.Context, changed func()) {
	for due := time.Hour; retry.Sleep(ctx, due, w.wake); {
		w.mu.Lock()
		report := w.report
		w.mu.Unlock()
		in, home := cmp.Or(w.latest.Load(), new(inputs)), report.Nodes[exposure.Home]
		due = time.Hour
		if in.revision != home.Revision || home.Plan == nil {
			continue // another Report is on its way
		}
		writesStatus := !home.Follower || report.Speakers != nil
		if !writesStatus {
			w.joinedAt, w.written = nil, nil
		}
		p := &pass{due: due}
		w.findNewNodes(p, report)
		if p.tooNew[exposure.Home] {
			due = p.due
			continue
		}
		if !home.Follower {
			w.writeProxyServices(ctx, p, in.proxies)
		}
		if writesStatus {
			w.writeStatuses(ctx, p, in.subjects, report)
		}
		w.writePlacements(ctx, p, in, report)
		w.writeEvents(ctx, p, in, slices.Concat(p.reportedProblems(report), p.problems))
		w.mu.Lock()
		w.problems, due = p.problems, p.due
		w.mu.Unlock()
		changed()
	}
}

// findNewNodes fills in p.tooNew.
func (w *writer) findNewNodes(p *pass, report exposure.FleetReport) {
	joinedAt := map[string]time.Time{}
	p.tooNew = map[string]bool{}
	for key, node := range report.Nodes {
		joinedAt[key] = w.joinedAt[key]
		if joinedAt[key].IsZero() && len(node.Plan.Addrs) > 0 && !node.Follower {
			joinedAt[key] = time.Now()
		}
		if left := startGrace - time.Since(joinedAt[key]); left > 0 && node.Has(awaited...) {
			p.tooNew[key], p.due = true, min(p.due, left)
		}
	}
	w.joinedAt = joinedAt
}

// reportedProblems returns those that are to have Events. Each pod finds those of the home Report, so only one reports each object's.
func (p *pass) reportedProblems(report exposure.FleetReport) (problems []exposure.Problem) {
	for _, id := range slices.Sorted(maps.Keys(report.Nodes)) {
		node := report.Nodes[id]
		for _, problem := range exposure.About(node.Problems, node.Objects...) {
			if !p.tooNew[id] && (id != exposure.Home || problem.Object == "" || report.SpeaksFor(problem.Object)) {
				problems = append(problems, problem)
			}
		}
	}
	return problems
}
