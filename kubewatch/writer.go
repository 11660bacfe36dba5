package kubewatch

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// startGrace is how long a new pod waits for a stored certificate or an approval
// before it writes that it lacks one. A restart then changes no status.
const startGrace = time.Second

var awaited = []exposure.Reason{exposure.CertificatePending, exposure.RouteNotApproved, exposure.VIPNotApproved, exposure.ServiceNotApproved}

// contestedAfter is how many writes of one status show that someone else writes it too.
const contestedAfter = 3

// writer keeps status and Events in step with the latest Report.
type writer struct {
	client  *kube.Client
	log     *zap.Logger
	classes []string
	latest  *atomic.Pointer[inputs]
	wake    chan struct{}

	mu       sync.Mutex
	report   exposure.Report
	problems []exposure.Problem

	// These belong to run.
	joinedAt map[string]time.Time // by the object that has the node, or "" for the only one
	written  map[types.UID]*lastWrite
	events   map[string]writtenEvent
	young    map[string]time.Time // when the Events that are held back were first due
}

// lastWrite keeps the same status from being written again at once: the watch may
// not show it yet, or another controller may be overwriting it.
type lastWrite struct {
	status  *manifest.Status
	backoff retry.Backoff
	again   time.Time
	writes  int
	// version stands in for the rest, for an object of the Gateway API.
	version string
}

func newWriter(client *kube.Client, classes []string, log *zap.Logger, latest *atomic.Pointer[inputs]) *writer {
	return &writer{client: client, classes: classes, log: log, latest: latest, wake: make(chan struct{}, 1)}
}

func (w *writer) record(report exposure.Report) []exposure.Problem {
	w.mu.Lock()
	defer w.mu.Unlock()
	if report.Draining {
		w.report = exposure.Report{}
	} else if isNews(report, w.report) {
		w.report = report
		retry.Wake(w.wake)
	}
	return w.problems
}

// isNews reports whether a Report could change a status or an Event.
func isNews(report, last exposure.Report) bool {
	return last.Plan == nil || report.Follower != last.Follower || report.Revision != last.Revision ||
		!slices.Equal(report.Problems, last.Problems) || report.Nodes == nil && !report.Plan.SameButForPools(last.Plan) ||
		!maps.EqualFunc(report.Nodes, last.Nodes, func(a, b exposure.Report) bool { return !isNews(a, b) })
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
		in := cmp.Or(w.latest.Load(), new(inputs))
		due = time.Hour
		if in.revision != report.Revision || report.Plan == nil {
			continue // another Report is on its way
		}
		if report.Follower {
			w.joinedAt, w.written = nil, nil
			report.Problems = slices.DeleteFunc(slices.Clone(report.Problems), func(p exposure.Problem) bool { return p.Object != "" })
		}
		p := &pass{due: due}
		w.findNewNodes(p, report)
		if p.tooNew[""] {
			due = p.due
			continue
		}
		if !report.Follower {
			w.writeFronts(ctx, p, in.fronts)
		}
		if !report.Follower && isFinal(report) {
			w.writeStatuses(ctx, p, in, report)
		}
		w.writeEvents(ctx, p, in, slices.Concat(report.Problems, p.nodeProblems(report), p.problems))
		w.mu.Lock()
		w.problems, due = p.problems, p.due
		w.mu.Unlock()
		changed()
	}
}

// findNewNodes fills in p.tooNew.
func (w *writer) findNewNodes(p *pass, report exposure.Report) {
	nodes := report.Nodes
	if nodes == nil {
		nodes = map[string]exposure.Report{"": report}
	}
	joinedAt := map[string]time.Time{}
	p.tooNew = map[string]bool{}
	for key, node := range nodes {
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

// nodeProblems returns those of the objects' own nodes, each about its object.
func (p *pass) nodeProblems(report exposure.Report) (problems []exposure.Problem) {
	for _, object := range slices.Sorted(maps.Keys(report.Nodes)) {
		if !p.tooNew[object] {
			problems = append(problems, exposure.About(object, report.Nodes[object].Problems)...)
		}
	}
	return problems
}

// isFinal reports whether a node's Report is fit for a status. Control being out of reach
// says nothing against an address assigned earlier.
func isFinal(report exposure.Report) bool {
	return !report.Has(exposure.Starting) && (len(report.Plan.Addrs) > 0 || !report.Has(exposure.ControlUnreachable))
}

func (w *writer) writeStatuses(ctx context.Context, p *pass, in *inputs, report exposure.Report) {
	outcomes := report.Outcomes()
	addRefusalsOfJoined(outcomes, report)
	written := map[types.UID]*lastWrite{}
	for _, o := range in.objects {
		if o.Role == manifest.Dependency || manifest.HeldByOperator(o) {
			continue
		}
		object, plan := o.String(), report.Plan
		if node, hasOwn := report.Nodes[object]; hasOwn {
			if node.Revision != report.Revision || p.tooNew[object] || !isFinal(node) {
				written[o.Value.GetUID()] = w.written[o.Value.GetUID()]
				continue
			}
			plan, outcomes[object] = node.Plan, node.Outcomes()[object]
		}
		if o.Kind.Info().OfGatewayAPI {
			written[o.Value.GetUID()] = w.writeGatewayStatus(ctx, p, o, w.standing(plan, outcomes[object], new(manifest.Status)))
			continue
		}
		observed := o.ObservedStatus()
		var desired *manifest.Status // nil takes our fields off an object that has stopped being ours
		if in.exposed[object] {
			standing := w.standing(plan, outcomes[object], observed)
			desired = o.DesiredStatus(standing)
			// An object of another class may have a public address, which must stay.
			if heldByAnother(observed, standing) && !slices.Contains(w.classes, manifest.ClassOf(o.Value)) {
				observed.LoadBalancer, desired.LoadBalancer = nil, nil
			}
		} else if !namesNode(observed, cmp.Or(plan.FQDN, report.StoredNames[object])) && !w.hasWritten(o) {
			continue
		}
		last := w.written[o.Value.GetUID()]
		if last == nil || !sameStatus(last.status, desired) || time.Since(last.again) > 10*time.Minute {
			last = &lastWrite{status: desired, backoff: retry.Backoff{Min: 2 * time.Second, Max: 5 * time.Minute}}
		}
		written[o.Value.GetUID()] = last
		if !sameStatus(observed, desired) {
			w.writeStatus(ctx, p, o, last)
		}
		if last.writes >= contestedAfter && desired != nil {
			p.problems = append(p.problems, exposure.NewProblem(exposure.Origin{Object: o.String(), Field: "status"}, exposure.StatusNotWritten,
				"something else keeps changing it", "let only one appliance or controller select this object").AsWarning())
		}
	}
	w.written = written
}

// addRefusalsOfJoined gives a route the fault of being refused for its tags by the node of its Gateway.
func addRefusalsOfJoined(outcomes map[string]exposure.Outcome, report exposure.Report) {
	for _, owner := range slices.Sorted(maps.Keys(report.Nodes)) {
		for _, p := range report.Nodes[owner].Problems {
			if p.Reason == exposure.TagsDiffer && !p.Warning && p.Object != owner {
				outcomes[p.Object] = exposure.Outcome{Fault: &p}
			}
		}
	}
}

// hasWritten reports whether the object's address is ours, where that names no node.
// Only a group has a field manager of its own; without one, memory must do.
func (w *writer) hasWritten(o *manifest.Object) bool {
	last := w.written[o.Value.GetUID()]
	return len(o.Value.GetManagedFields()) > 0 && (w.client.Manager() != kube.FieldManager || last != nil && sameStatus(last.status, o.ObservedStatus()))
}

func (w *writer) writeStatus(ctx context.Context, p *pass, o *manifest.Object, last *lastWrite) {
	if time.Now().After(last.again) {
		err := applyStatus(ctx, w.client, o, last.status)
		if _, isConnector := o.Value.(*manifest.Connector); err == nil && isConnector && last.writes > 0 && last.status != nil {
			err = dropLeftovers(ctx, w.client, o, last.status)
		}
		if err != nil {
			w.log.Debug("write status", zap.Stringer("of", o.Ref), zap.Error(err))
			p.fail(statusAccess(o).Explain(err, exposure.StatusNotWritten))
			return
		}
		last.writes++
		last.again = time.Now().Add(last.backoff.Next())
	}
	p.due = min(p.due, time.Until(last.again))
}

// dropLeftovers removes the fields of a Connector's status that s leaves out. An
// apply cannot, if an earlier writer such as the operator owns them.
func dropLeftovers(ctx context.Context, client *kube.Client, o *manifest.Object, s *manifest.Status) error {
	nulls := map[string]*string{}
	for field, unset := range map[string]bool{
		"dnat": s.DNAT == "", "subnetRoutes": s.SubnetRoutes == "", "hostname": s.Hostname == "", "tailnetIPs": s.TailnetIPs == nil,
	} {
		if unset {
			nulls[field] = nil
		}
	}
	body, err := json.Marshal(map[string]map[string]*string{"status": nulls})
	if err != nil {
		return err
	}
	return client.Patch(ctx, o.Ref, types.MergePatchType, body, "status")
}

// sameStatus ignores when a condition changed.
func sameStatus(a, b *manifest.Status) bool {
	if a == nil || b == nil || len(a.Conditions) != len(b.Conditions) {
		return a == b
	}
	other := *b
	other.Conditions = slices.Clone(b.Conditions)
	for i := range other.Conditions {
		other.Conditions[i].LastTransitionTime = a.Conditions[i].LastTransitionTime
	}
	return equality.Semantic.DeepEqual(a, &other)
}

func statusAccess(o *manifest.Object) kube.Access {
	return kube.Access{Ref: o.Ref, Subresource: "status", Verbs: []string{"patch"}}
}

// applyStatus counts an object that has gone, or been replaced, as done.
func applyStatus(ctx context.Context, client *kube.Client, o *manifest.Object, s *manifest.Status) error {
	if err := kube.Apply(ctx, client, o.Ref, o.Value.GetUID(), s, "status"); !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return err
	}
	return nil
}
