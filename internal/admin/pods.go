package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/admin/page"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// podTimeout bounds the wait for the other pods.
const podTimeout = 1500 * time.Millisecond

// ForPods returns what the other pods may ask of this one. The caller must let nobody else through.
func (s *Server) ForPods() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, r *http.Request) {
		writeStatus(w, s.ownStatus(r.Context(), s.now()))
	})
	mux.HandleFunc("GET /page", func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewEncoder(w).Encode(s.ownPage(r.Context(), s.now()).Part()) // fails only if the caller has gone
	})
	mux.HandleFunc("DELETE /nodes", s.forget)
	return mux
}

// answer is what one of the other pods has said, or why it has not.
type answer[T exposure.Status | page.Part] struct {
	exposure.PodStatus
	said T
	err  error
}

func askOtherPods[T exposure.Status | page.Part](ctx context.Context, now Snapshot, path string) []answer[T] {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), podTimeout)
	defer cancel()
	answers := make([]answer[T], len(now.Pods)-1)
	var asking sync.WaitGroup
	for i, pod := range now.Pods[1:] {
		asking.Go(func() {
			a := answer[T]{PodStatus: pod.PodStatus}
			body, err := pod.Ask(ctx, path)
			a.err = cmp.Or(err, json.Unmarshal(body, &a.said))
			answers[i] = a
		})
	}
	asking.Wait()
	return answers
}

// survey joins the Problems of all pods, and finds the apps that none has shown.
type survey struct {
	problems []exposure.Problem
	has      map[exposure.Problem]bool
	// shown is by object, and silent by pod.
	shown, silent map[string]bool
}

func newSurvey(own []exposure.Problem) *survey {
	s := &survey{problems: slices.Clip(own), has: map[exposure.Problem]bool{}, shown: map[string]bool{}, silent: map[string]bool{}}
	for _, p := range own {
		s.has[p] = true
	}
	return s
}

// add leaves out what this pod has found too. A Problem of another pod as a whole gets its name.
func (s *survey) add(pod string, problems []exposure.Problem, err error) {
	if err != nil {
		s.silent[pod] = true
		problems = []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.PodUnreachable,
			fmt.Sprintf("it does not answer: %v", err), "if it has not just stopped, let the pods reach each other's --replica-addr").AsWarning()}
	}
	for _, p := range problems {
		if s.has[p] {
			continue
		}
		if p.Origin == (exposure.Origin{}) {
			p.Field = "pod " + pod
		}
		s.has[p] = true
		s.problems = append(s.problems, p)
	}
}

// missing returns the apps that no pod has shown, and gives each a Problem.
func (s *survey) missing(apps []exposure.NodeStatus) (nodes []exposure.NodeStatus) {
	hasFault := map[string]bool{}
	for _, p := range s.problems {
		hasFault[p.Object] = hasFault[p.Object] || !p.Warning
	}
	for _, app := range apps {
		if s.shown[app.Object] {
			continue
		}
		nodes = append(nodes, app)
		origin := exposure.Origin{Object: app.Object}
		if s.silent[app.Pod] {
			s.problems = append(s.problems, exposure.NewProblem(origin, exposure.PodUnreachable,
				"its pod does not answer, so it may not be served", "wait: if that pod is lost, another takes the app"))
		} else if !hasFault[app.Object] {
			s.problems = append(s.problems, exposure.NewProblem(origin, exposure.NodeMoving, "no pod runs it yet", "wait, or mend the pods' Problems"))
		}
	}
	return nodes
}

func addOtherPods(ctx context.Context, status *exposure.Status, now Snapshot) {
	self := now.Pods[0].PodStatus
	self.Ready = now.Ready
	status.Pods = []exposure.PodStatus{self}
	all := newSurvey(status.Problems)
	for _, a := range askOtherPods[exposure.Status](ctx, now, "/status") {
		all.add(a.Name, a.said.Problems, a.err)
		a.Ready = a.said.Ready
		status.Pods = append(status.Pods, a.PodStatus)
		status.Nodes = append(status.Nodes, a.said.Nodes...)
		status.VIPs = append(status.VIPs, a.said.VIPs...)
		status.Apps = append(status.Apps, a.said.Apps...)
		status.Exposures = append(status.Exposures, a.said.Exposures...)
		if a.said.Hostname != "" {
			status.Hostname, status.FQDN, status.Addresses, status.Peers = a.said.Hostname, a.said.FQDN, a.said.Addresses, a.said.Peers
		}
	}
	for _, n := range status.Nodes {
		all.shown[n.Object] = all.shown[n.Object] || n.Pod != ""
	}
	status.Nodes = append(status.Nodes, all.missing(now.Elsewhere)...)
	slices.SortStableFunc(status.Nodes, func(a, b exposure.NodeStatus) int { return cmp.Compare(a.Object, b.Object) })
	status.Problems = all.problems
}

func drawOtherPods(ctx context.Context, shown *page.Snapshot, now Snapshot) {
	all := newSurvey(shown.Problems)
	for _, a := range askOtherPods[page.Part](ctx, now, "/page") {
		all.add(a.Name, a.said.Problems, a.err)
		shown.Others = append(shown.Others, a.said)
		for _, object := range a.said.Running() {
			all.shown[object] = true
		}
	}
	for _, app := range all.missing(now.Elsewhere) {
		shown.Nodes = append(shown.Nodes, page.Node{NodeStatus: app})
	}
	shown.Problems = all.problems
}
