package kubewatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// eventServer stands in for an API server, whose hours a test cannot wait out. Like
// the real one, it drops an Event an hour after the last write.
type eventServer struct {
	createOnly bool

	mu       sync.Mutex
	events   map[string]*corev1.Event
	expiries map[string]time.Time
}

// live returns how many Events there are, and the highest count.
func (s *eventServer) live() (events int, count int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, event := range s.events {
		if time.Now().Before(s.expiries[name]) {
			events, count = events+1, max(count, event.Count)
		}
	}
	return events, count
}

func (s *eventServer) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, err
	}
	event := new(corev1.Event)
	if err := json.Unmarshal(body, event); err != nil {
		return nil, err
	}
	name, patching := event.Name, r.Method == http.MethodPatch
	if patching {
		name = path.Base(r.URL.Path)
	}
	var refusal *apierrors.StatusError
	switch kind, exists := corev1.Resource("events"), time.Now().Before(s.expiries[name]); {
	case patching && s.createOnly:
		refusal = apierrors.NewForbidden(kind, name, errors.New("the user cannot patch events"))
	case patching && !exists:
		refusal = apierrors.NewNotFound(kind, name)
	case patching:
		event = s.events[name]
	case exists:
		refusal = apierrors.NewAlreadyExists(kind, name)
	}
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	if refusal != nil {
		status := refusal.Status()
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		w.WriteHeader(int(status.Code))
		err = json.NewEncoder(w).Encode(status)
		return w.Result(), err
	}
	s.events[name], s.expiries[name] = event, time.Now().Add(time.Hour)
	err = errors.Join(json.Unmarshal(body, event), json.NewEncoder(w).Encode(event))
	return w.Result(), err
}

func newTestClient(t *testing.T, transport http.RoundTripper) *kube.Client {
	t.Helper()
	client, err := kube.NewClient(&rest.Config{Host: "http://api.invalid", Transport: transport}, []string{"shop"}, kube.Pod{Name: "web-0", UID: "uid"})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestEventsLastAsLongAsTheirProblems(t *testing.T) {
	const problems = 40 // more than client-go's recorder lets through for one object
	for _, test := range []struct {
		name       string
		createOnly bool
		longestGap time.Duration
	}{{"with patch", false, 0}, {"with only create", true, time.Minute}} {
		t.Run(test.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := &eventServer{createOnly: test.createOnly, events: map[string]*corev1.Event{}, expiries: map[string]time.Time{}}
				report := exposure.Report{Plan: new(exposure.Plan)}
				for i := range problems {
					report.Problems = append(report.Problems, exposure.NewProblem(exposure.Origin{}, exposure.NoEndpoints, fmt.Sprint(i), "wait"))
				}
				var w *writer
				// The second pod starts when the first one's Events have little time left.
				for _, life := range []time.Duration{58 * time.Minute, 80 * time.Minute} {
					ctx, stop := context.WithCancel(t.Context())
					w = newWriter(newTestClient(t, server), nil, zap.NewNop(), new(atomic.Pointer[inputs]))
					go w.run(ctx, func() {})
					w.record(ofHome(report))
					time.Sleep(time.Second)
					for whole, end := time.Now(), time.Now().Add(life); time.Now().Before(end); time.Sleep(10 * time.Second) {
						if events, _ := server.live(); events == problems {
							whole = time.Now()
						} else if time.Since(whole) > test.longestGap+10*time.Second || !test.createOnly {
							t.Fatalf("there are %d Events for %d Problems", events, problems)
						}
					}
					if got := w.record(ofHome(report)); len(got) > 0 {
						t.Errorf("writing Events has the Problems %v", got)
					}
					if life > time.Hour {
						if _, count := server.live(); !test.createOnly && count < 25 {
							t.Errorf("the count is %d, want it to go on across pods", count)
						}
						w.record(ofHome(exposure.Report{Plan: report.Plan}))
						time.Sleep(61 * time.Minute)
					}
					stop()
					synctest.Wait()
				}
				if events, _ := server.live(); events > 0 {
					t.Errorf("%d Events are left an hour after their Problems", events)
				}
			})
		})
	}
}

func ofHome(report exposure.Report) exposure.FleetReport {
	return exposure.FleetReport{Nodes: map[string]exposure.Report{exposure.Home: report}}
}
