package kubewatch

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// passing holds the reasons that are not worth an Event, or cannot get one.
var passing = []exposure.Reason{exposure.Starting, exposure.CertificatePending, exposure.ServicePending, exposure.APIUnreachable}

const (
	approvalGrace = 5 * time.Second
	// renewInterval is how often the Event of a lasting Problem is written again. The
	// API server drops an Event some time after its last write; by default an hour.
	renewInterval = 5 * time.Minute
	// recreateInterval takes its place where the Role allows only creating Events.
	// An Event then expires, and is missing for at most this long.
	recreateInterval = time.Minute
	// mostOfAnObject bounds the Problems of one object that get Events.
	mostOfAnObject = 50
	// mostInAPass bounds the Events that one namespace has written before others get their statuses.
	mostInAPass = 10
)

// writtenEvent is what is known of an Event. The zero value is one that has yet to be written.
type writtenEvent struct {
	count int32 // 0 if the Event's own is not known
	due   time.Time
}

// writeEvents keeps one Event for each of an object's first Problems. The Event's name follows from the
// Problem, so a restart finds it there and adds none.
//
// client-go's tools/record would not do. It names Events by the time, drops all but
// 12 an hour for each object after a burst, and gives up when a patch is forbidden.
func (w *writer) writeEvents(ctx context.Context, p *pass, in *inputs, problems []exposure.Problem) {
	subjects := w.subjects(in)
	written, young := map[string]writtenEvent{}, map[string]time.Time{}
	ofObject, ofNamespace := map[types.UID]int{}, map[string]int{}
	for _, problem := range problems {
		subject, ok := subjects[problem.Object]
		// The Events of a cluster-scoped object would go to a namespace that is not ours.
		if !ok || subject.Namespace == "" {
			subject, problem.Field = subjects[""], problem.Origin.String()
		}
		if standby := problem.Reason == exposure.VIPNotApproved && problem.Warning; standby || subject.Namespace == "" || slices.Contains(passing, problem.Reason) {
			continue
		}
		ofObject[subject.UID]++
		if ofObject[subject.UID] > mostOfAnObject {
			continue
		}
		event := newEvent(subject, problem.WithoutLoginURL())
		event.Labels = w.client.Labels()
		if _, repeated := written[event.Name]; repeated {
			continue
		}
		// A new Service is without approval until control has heard of it.
		if problem.Reason == exposure.ServiceNotApproved {
			young[event.Name] = cmp.Or(w.young[event.Name], time.Now())
			if left := approvalGrace - time.Since(young[event.Name]); left > 0 {
				p.due = min(p.due, left)
				continue
			}
		}
		last := w.events[event.Name]
		if ofNamespace[subject.Namespace] >= mostInAPass && !time.Now().Before(last.due) {
			written[event.Name], p.due = last, 0
			continue
		}
		written[event.Name] = w.writeEvent(ctx, p, event, last)
		if written[event.Name] != last {
			ofNamespace[subject.Namespace]++
		}
	}
	w.events, w.young = written, young
}

// writePlacements gives an app's objects one Event as it starts in this pod. That is not renewed, so an idle pod writes nothing.
func (w *writer) writePlacements(ctx context.Context, p *pass, in *inputs, report exposure.FleetReport) {
	if report.Pod == "" {
		return
	}
	subjects, placed := w.subjects(in), map[string]bool{}
	for _, node := range report.Nodes {
		for _, object := range node.Objects[:min(len(node.Objects), mostInAPass)] {
			placed[object] = w.placed[object]
			if subject := subjects[object]; !placed[object] && len(node.Plan.Addrs) > 0 && subject.Namespace != "" {
				event := newEvent(subject, exposure.Problem{Reason: "Placed", Message: report.Pod})
				event.Type, event.Labels = corev1.EventTypeNormal, w.client.Labels()
				event.Message = fmt.Sprintf("%s runs in the pod %s", node.Plan.FQDN, report.Pod)
				once := new(pass)
				placed[object] = w.writeEvent(ctx, once, event, writtenEvent{}) != writtenEvent{}
				for _, problem := range once.problems {
					p.fail(problem)
				}
			}
		}
	}
	w.placed = placed
}

// writeEvent writes an Event if that is due.
func (w *writer) writeEvent(ctx context.Context, p *pass, event *corev1.Event, last writtenEvent) writtenEvent {
	if !time.Now().Before(last.due) {
		next, err := keepEvent(ctx, w.client, event, last.count)
		if err != nil {
			w.log.Debug("write an Event", zap.Error(err))
			need := kube.Access{Ref: kube.Ref{Kind: kube.KindEvent, Namespace: event.Namespace}, Verbs: []string{"create", "patch"}}
			p.fail(need.Explain(err, exposure.StatusNotWritten))
			return last
		}
		last = next
	}
	p.due = min(p.due, time.Until(last.due))
	return last
}

// subjects maps each Origin.Object to the object that gets its Events. Those of the
// node as a whole go to the pod, or failing that to the first exposed object.
func (w *writer) subjects(in *inputs) map[string]corev1.ObjectReference {
	subjects := map[string]corev1.ObjectReference{}
	if pod := w.client.Pod(); pod.Name != "" {
		subjects[""] = corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: w.client.Namespace(), Name: pod.Name, UID: types.UID(pod.UID)}
	}
	for _, o := range in.objects {
		meta := kube.TypeMeta(o.Kind)
		subject := corev1.ObjectReference{APIVersion: meta.APIVersion, Kind: meta.Kind, Namespace: o.Namespace, Name: o.Name, UID: o.Value.GetUID()}
		subjects[o.String()] = subject
	}
	first := slices.IndexFunc(in.subjects, func(s *manifest.Subject) bool { return s.Exposed })
	if _, have := subjects[""]; !have && first >= 0 {
		subjects[""] = subjects[in.subjects[first].String()]
	}
	return subjects
}

func newEvent(subject corev1.ObjectReference, p exposure.Problem) *corev1.Event {
	const maxStem = 200 // leaves room for the sum in a name of 253
	sum := sha256.Sum256([]byte(string(subject.UID) + p.String()))
	now := metav1.Now()
	return &corev1.Event{
		TypeMeta: kube.TypeMeta(kube.KindEvent),
		ObjectMeta: metav1.ObjectMeta{
			Namespace: subject.Namespace,
			Name:      fmt.Sprintf("%s.%x", strings.TrimRight(subject.Name[:min(len(subject.Name), maxStem)], "-."), sum[:8]),
		},
		InvolvedObject: subject, Type: corev1.EventTypeWarning, Reason: string(p.Reason), Message: manifest.Describe(p),
		Source: corev1.EventSource{Component: kube.FieldManager}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
	}
}

// keepEvent renews an Event that has been written count times, or creates it.
func keepEvent(ctx context.Context, c *kube.Client, event *corev1.Event, count int32) (writtenEvent, error) {
	if count > 0 {
		next, err := renewEvent(ctx, c, event, count+1)
		if !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return next, err
		}
	}
	err := createEvent(ctx, c, event)
	if !apierrors.IsAlreadyExists(err) {
		return writtenEvent{count: 1, due: time.Now().Add(renewInterval)}, err
	}
	// An earlier pod may have written it, so it may be about to expire.
	next, err := renewEvent(ctx, c, event, 0)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return writtenEvent{due: time.Now().Add(recreateInterval)}, nil
	}
	return next, err
}

// renewEvent leaves the Event's count as it is if count is 0.
func renewEvent(ctx context.Context, c *kube.Client, event *corev1.Event, count int32) (writtenEvent, error) {
	body, err := json.Marshal(struct {
		Metadata      metav1.ObjectMeta `json:"metadata"`
		Count         int32             `json:"count,omitempty"`
		LastTimestamp metav1.Time       `json:"lastTimestamp"`
	}{metav1.ObjectMeta{Labels: event.Labels}, count, event.LastTimestamp})
	if err != nil {
		return writtenEvent{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	endpoint := c.Resource(kube.Ref{Kind: kube.KindEvent, Namespace: event.Namespace})
	raw, err := endpoint.Patch(ctx, event.Name, types.MergePatchType, body, metav1.PatchOptions{FieldManager: c.Manager()})
	if err != nil {
		return writtenEvent{}, err
	}
	var renewed corev1.Event
	err = runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, &renewed)
	return writtenEvent{count: renewed.Count, due: time.Now().Add(renewInterval)}, err
}

func createEvent(ctx context.Context, c *kube.Client, event *corev1.Event) error {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(event)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	_, err = c.Resource(kube.Ref{Kind: kube.KindEvent, Namespace: event.Namespace}).Create(ctx, &unstructured.Unstructured{Object: fields}, metav1.CreateOptions{})
	return err
}
