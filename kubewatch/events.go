package kubewatch

import (
	"cmp"
	"context"
	"crypto/sha256"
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
	"github.com/tsappliance/tsappliance/internal/manifest"
)

// passing holds the reasons that are not worth an Event, or cannot get one.
var passing = []exposure.Reason{exposure.Starting, exposure.CertificatePending, exposure.ServicePending, exposure.APIUnreachable}

const approvalGrace = 5 * time.Second

// writeEvents makes one Event of each Problem. The Event's name follows from the
// Problem, so a restart finds it there and adds none.
func (w *writer) writeEvents(ctx context.Context, p *pass, in *inputs, problems []exposure.Problem) {
	subjects := w.subjects(in)
	done, young := map[string]bool{}, map[string]time.Time{}
	for _, problem := range problems {
		subject, ok := subjects[problem.Object]
		// The Events of a cluster-scoped object would go to a namespace that is not ours.
		if !ok || subject.Namespace == "" {
			subject, problem.Field = subjects[""], problem.Origin.String()
		}
		if standby := problem.Reason == exposure.VIPNotApproved && problem.Warning; standby || subject.Namespace == "" || slices.Contains(passing, problem.Reason) {
			continue
		}
		if problem.Reason == exposure.NeedsLogin {
			problem.Message = "the node needs a login" // whoever opens the URL owns the node
		}
		event := newEvent(subject, problem)
		if done[event.Name] = w.events[event.Name]; done[event.Name] {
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
		switch err := w.client.createEvent(ctx, event); {
		case err == nil, apierrors.IsAlreadyExists(err):
			done[event.Name] = true
		default:
			w.log.Debug("write an Event", zap.Error(err))
			p.fail(access{Ref: manifest.Ref{Kind: kindEvent, Namespace: subject.Namespace}, verbs: []string{"create"}}.explain(err, exposure.StatusNotWritten))
		}
	}
	w.events, w.young = done, young
}

// subjects maps each Origin.Object to the object that gets its Events. Those of the
// node as a whole go to the pod, or failing that to the first exposed object.
func (w *writer) subjects(in *inputs) map[string]corev1.ObjectReference {
	subjects := map[string]corev1.ObjectReference{}
	if pod := w.client.pod; pod.Name != "" {
		subjects[""] = corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: w.client.namespace, Name: pod.Name, UID: types.UID(pod.UID)}
	}
	for _, o := range in.objects {
		meta := resources[o.Kind].typeMeta()
		subject := corev1.ObjectReference{APIVersion: meta.APIVersion, Kind: meta.Kind, Namespace: o.Namespace, Name: o.Name, UID: o.Value.GetUID()}
		subjects[o.String()] = subject
		if _, have := subjects[""]; !have && in.exposed[o.String()] {
			subjects[""] = subject
		}
	}
	return subjects
}

func newEvent(subject corev1.ObjectReference, p exposure.Problem) *corev1.Event {
	const maxStem = 200 // leaves room for the sum in a name of 253
	sum := sha256.Sum256([]byte(string(subject.UID) + p.String()))
	now := metav1.Now()
	return &corev1.Event{
		TypeMeta: resources[kindEvent].typeMeta(),
		ObjectMeta: metav1.ObjectMeta{
			Namespace: subject.Namespace,
			Name:      fmt.Sprintf("%s.%x", strings.TrimRight(subject.Name[:min(len(subject.Name), maxStem)], "-."), sum[:8]),
		},
		InvolvedObject: subject, Type: corev1.EventTypeWarning, Reason: string(p.Reason), Message: describe(p),
		Source: corev1.EventSource{Component: fieldManager}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
	}
}

func (c *Client) createEvent(ctx context.Context, event *corev1.Event) error {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(event)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err = c.endpoint(manifest.Ref{Kind: kindEvent, Namespace: event.Namespace}).Create(ctx, &unstructured.Unstructured{Object: fields}, metav1.CreateOptions{})
	return err
}
