package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/tally"
)

func TestStatusCoversTheAppsOfAllPods(t *testing.T) {
	everywhere := exposure.NewProblem(exposure.Origin{Object: "ingress/a/refused"}, exposure.NotAllowed, "no", "ask")
	answering := func(context.Context, string) ([]byte, error) {
		return json.Marshal(exposure.Status{
			Ready: true, Nodes: []exposure.NodeStatus{{Object: "ingress/a/there", Pod: "second", Ready: true}},
			Problems: []exposure.Problem{everywhere, exposure.NewProblem(exposure.Origin{}, exposure.APIUnreachable, "away", "wait")},
		})
	}
	silent := func(context.Context, string) ([]byte, error) { return nil, errors.New("timeout") }
	s := &Server{opts: Options{Book: new(tally.Book), Answered: new(backend.Health).HaveAnswered, Snapshot: func() Snapshot {
		return Snapshot{
			Ready: true, NodePerObject: true, Problems: []exposure.Problem{everywhere},
			Nodes: []Node{{Object: "ingress/a/here", Plan: new(exposure.Plan), Ready: true}},
			Pods: []Pod{
				{PodStatus: exposure.PodStatus{Name: "first"}},
				{PodStatus: exposure.PodStatus{Name: "second", Leads: true}, Ask: answering},
				{PodStatus: exposure.PodStatus{Name: "third"}, Ask: silent},
			},
			PodOf: map[string]string{"ingress/a/lost": "third"},
			Elsewhere: []exposure.NodeStatus{
				{Object: "ingress/a/there", Pod: "second"}, {Object: "ingress/a/moving", Pod: "second"}, {Object: "ingress/a/lost", Pod: "third"},
			},
		}
	}}}
	status := s.Status(t.Context())
	got := []string{fmt.Sprint(status.Pods)}
	for _, n := range status.Nodes {
		got = append(got, fmt.Sprint(n.Object, " ", n.Pod, " ", n.Ready))
	}
	for _, p := range status.Problems {
		got = append(got, fmt.Sprint(p.Reason, " ", p.Origin))
	}
	for _, app := range status.Apps {
		got = append(got, fmt.Sprint(app.App, " ", app.State))
	}
	want := []string{
		"[{first true false} {second true true} {third false false}]",
		"ingress/a/here first true", "ingress/a/lost third false", "ingress/a/moving second false", "ingress/a/there second true",
		"NotAllowed ingress/a/refused", "APIUnreachable pod second", "PodUnreachable pod third",
		"NodeMoving ingress/a/moving", "PodUnreachable ingress/a/lost", "ingress/a/lost no-holder",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}
