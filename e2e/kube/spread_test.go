//go:build linux

package kube

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const loadInterval = 100 * time.Millisecond

func TestARolloutHandsTheAppsOverAndTheBusyOneLast(t *testing.T) {
	onBothControls(t, func(t *testing.T, s *spreadSite) {
		s.addApps(t, 3)
		webs := slices.Clone(s.apps)
		s.addService(t, "db", 5432, ourBalancer)
		s.annotateService(t, "db", "tailscale.com/hostname: db")
		s.apps = append(s.apps, "db")
		old := s.startPods(t, 1, "--drain-timeout=1h")[0]
		s.join(t, old)
		s.waitShows(t, "app0", s.addrs["app0"])
		s.waitService(t, "db")
		session := s.client.Dial(t, "tcp", at(s.addrs["db"], 5432))
		isStatus := func(r request) bool { return r.ObjectRef.Subresource == "status" }
		lab.WaitFor(t, "every status", func() error { return differs(len(s.asked(t, isStatus)) >= len(s.apps), true) })
		statuses := len(s.asked(t, isStatus))

		// The old pod is told to go before there is another, as by `kubectl delete pod`.
		stop := s.startLoad(t, loadInterval, webs...)
		old.Signal(t, syscall.SIGTERM)
		old.WaitProblem(t, exposure.Draining)
		next := s.startPods(t, 1)[0]
		lab.WaitFor(t, "the idle apps to move", func() error { return differs(runsIn(t, next), webs) })
		s.waitOnlyIn(t, old, next)
		s.call(s.addrs["db"], 5432).want(t, "db")
		wantText(t, "the status", printedStatus(t, next), old.Name, next.Name, "POD")
		_, page := next.GetAdmin(t, "/")
		wantText(t, "the page", page, "in the pod "+old.Name, "in the pod "+next.Name, "db.", "app2.")

		lab.Must(t, "end the session", session.Close())
		old.WantExit(t, 0)
		s.waitOnlyIn(t, next)
		s.call(s.addrs["db"], 5432).want(t, "db")
		wantNoFailure(t, stop())
		lab.Must(t, "the nodes", differs(fmt.Sprint(next.WaitNodes(t, s.apps...)), fmt.Sprint(s.addrs)))
		lab.Must(t, "the writes of status", differs(len(s.asked(t, isStatus)), statuses))
		lab.WaitFor(t, "an Event for each pod", func() error { return differs(len(s.eventsOf(t, "app1", "Placed")), 2) })
	})
}

func TestAppsAreAddedAndForgottenThroughAnyPod(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	pods := s.startPods(t, 2, "--handover-delay=0")
	s.addApps(t, 4)
	s.join(t, pods[0])
	s.waitOnlyIn(t, pods...)
	for _, app := range s.apps {
		s.waitShows(t, app, s.addrs[app])
	}
	follower := pods[slices.IndexFunc(pods, func(a *lab.Appliance) bool { return !a.Status(t).Pods[0].Leads })]
	own := runsIn(t, follower)

	// What is wrong with an object reaches it once, whichever pod has it.
	s.patch(t, ingresses, own[0], "metadata: {annotations: {tailscale.com/tags: tag:other}}")
	s.waitEvent(t, own[0], exposure.TagsDiffer)
	s.waitNoAddress(t, own[0])
	s.patch(t, ingresses, own[0], "metadata: {annotations: {tailscale.com/tags: null}}")
	s.waitShows(t, own[0], s.addrs[own[0]])

	// Another object takes the name and the node of one that has gone.
	s.delete(t, ingresses, own[0])
	s.call(s.addrs[own[0]], 80).waitNoAnswer(t)
	s.apply(t, annotated(ingress("heir", "", "web", "ingressClassName: tsappliance"), "tailscale.com/hostname: "+own[0]))
	s.waitShows(t, "heir", s.addrs[own[0]])
	s.waitServed(t)

	follower.Exec(t, "tsappliance", "forget", own[1]).WantExit(t, 1)
	secrets := len(s.secretNames(t))
	s.delete(t, ingresses, own[1])
	lab.WaitFor(t, "the node to be forgotten", func() error {
		return differs(follower.Exec(t, "tsappliance", "forget", own[1]).Wait(t), 0)
	})
	lab.Must(t, "the number of Secrets", differs(len(s.secretNames(t)), secrets-1))

	// The port of the pods answers nobody else.
	if code, body, err := s.backend.Get(t.Context(), "http://"+at(follower.IPv4, 9003).String()+"/status"); err == nil && code == http.StatusOK {
		t.Errorf("a stranger got %s", body)
	}

	pods[0].Kill(t)
	pods[1].Stop(t)
	launch(t, s.podOf(t, "Job"), "cleanup").WantExit(t, 0)
	lab.Must(t, "what is left", differs(s.labelled(t, coordinationv1.SchemeGroupVersion.WithResource("leases")), nil))
	lab.Must(t, "the Secrets", differs(s.secretNames(t), nil))
	lab.Must(t, "the status", differs(s.ingressStatus(t, "heir"), nil))
	lab.Must(t, "the requests that were forbidden", differs(s.asked(t, func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden }), nil))
}

// twoPods returns them with two apps each. The first leads.
func (s *spreadSite) twoPods(t *testing.T, args ...string) (first, second *lab.Appliance) {
	pods := s.startPods(t, 2, args...)
	s.addApps(t, 4)
	s.join(t, pods[0])
	s.waitOnlyIn(t, pods...)
	if pods[1].Status(t).Pods[0].Leads {
		return pods[1], pods[0]
	}
	return pods[0], pods[1]
}

func TestAKilledPodsAppsGoToAnotherAndANewPodIsFilled(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	lead, other := s.twoPods(t)
	stop := s.startLoad(t, loadInterval, runsIn(t, other)...)
	lead.Kill(t)
	other.WaitProblem(t, exposure.PodUnreachable)
	s.waitOnlyIn(t, other)
	s.waitServed(t)
	wantNoFailure(t, stop())

	stop = s.startLoad(t, loadInterval, s.apps[1:]...)
	busy := s.call(s.addrs["app0"], 80)
	held := s.client.Dial(t, "tcp", busy.to)
	_, err := fmt.Fprint(held, "POST / HTTP/1.1\r\nHost: app0\r\nContent-Length: 2\r\n\r\n1") // a request that is under way
	lab.Must(t, "begin a request", err)
	next := s.startPods(t, 1)[0]
	lab.WaitWithin(t, 2*lab.Patience, "half of the apps to move", func() error { return differs(len(runsIn(t, next)), 2) })
	s.waitOnlyIn(t, other, next)
	if !slices.Contains(runsIn(t, other), "app0") {
		t.Error("the busy app has moved")
	}
	wantNoFailure(t, stop())
}

func TestAPodThatAloneLosesTheAPIServerStopsBeforeAnotherStarts(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	cut, other := s.twoPods(t)
	stop := s.startLoad(t, loadInterval, runsIn(t, other)...)
	s.stalls[cut.Pod].Store(true)
	lab.WaitFor(t, "the apps to move", func() error {
		taken := runsIn(t, other)
		if kept := runsIn(t, cut); slices.ContainsFunc(kept, func(app string) bool { return slices.Contains(taken, app) }) {
			t.Fatalf("one pod runs %v, and the other still %v", taken, kept)
		}
		return differs(taken, s.apps)
	})
	s.waitServed(t)
	s.stalls[cut.Pod].Store(false)
	other.WaitStatus(t, "the pod to join again", func(status exposure.Status) bool { return len(status.Pods) == 2 && status.Pods[1].Ready })
	lab.Must(t, "the apps of the pod that is back", differs(runsIn(t, cut), nil))
	wantNoFailure(t, stop())
}

func TestAPodThatNoOtherCanTellLearnsFromControl(t *testing.T) {
	onBothControls(t, func(t *testing.T, s *spreadSite) {
		cut, other := s.twoPods(t)
		cut.Mute(t, other.IPv4)
		s.stalls[cut.Pod].Store(true)
		lab.WaitFor(t, "the apps to move", func() error { return differs(runsIn(t, other), s.apps) })
		lab.WaitFor(t, "the former pod to stop them", func() error { return differs(runsIn(t, cut), nil) })
		s.waitServed(t)
	})
}

func TestAPodThatWakesRunsNothingThatItHasLost(t *testing.T) {
	onBothControls(t, func(t *testing.T, s *spreadSite) {
		sleeper, other := s.twoPods(t)
		sleeper.Signal(t, syscall.SIGSTOP)
		defer sleeper.Signal(t, syscall.SIGCONT)
		s.waitOnlyIn(t, other)
		s.waitServed(t)
		stop := s.startLoad(t, loadInterval, s.apps...)
		sleeper.Signal(t, syscall.SIGCONT)
		lab.WaitFor(t, "the former pod to stop its nodes", func() error { return differs(runsIn(t, sleeper), nil) })
		// It is given apps again only once it has been back for a while, which its former nodes must not disturb.
		s.waitOnlyIn(t, other, sleeper)
		wantNoFailure(t, stop())
	})
}

// The client still takes the sleeper's word for a path, since control has not told it of the other pod.
func TestAPodThatWakesDrawsNoClientBack(t *testing.T) {
	c := sharedCluster(t)
	t.Parallel()
	s := spreadSiteOnHeadscale(t, c)
	sleeper, other := s.twoPods(t)
	lost := runsIn(t, sleeper)
	s.headscale.StopTelling(t, s.client)
	sleeper.Signal(t, syscall.SIGSTOP)
	defer sleeper.Signal(t, syscall.SIGCONT)
	s.waitOnlyIn(t, other)
	s.waitServed(t) // which leaves the client's probes waiting in the sleeper's sockets
	sleeper.Signal(t, syscall.SIGCONT)
	lab.WaitFor(t, "the former pod to stop its nodes", func() error { return differs(runsIn(t, sleeper), nil) })
	for _, app := range lost {
		if path := s.client.PeerAt(t, s.addrs[app]).CurAddr; path != "" {
			t.Errorf("the client sends to %s at %s, though only the relay leads to its new pod", app, path)
		}
	}
	s.waitServed(t)
}

func TestAllPodsServeOnWhileTheAPIServerIsAway(t *testing.T) {
	s := newSpreadSite(t, privateCluster)
	first, second := s.twoPods(t)
	before := [][]string{runsIn(t, first), runsIn(t, second)}
	stop := s.startLoad(t, loadInterval, s.apps...)
	s.server.kill()
	first.WaitProblem(t, exposure.APIUnreachable)
	time.Sleep(2 * placement.LostAfter) // the length of the outage
	wantReadyz(t, second, http.StatusOK)
	lab.Must(t, "the apps that the status shows", differs(len(second.WaitNodes(t, s.apps...)), len(s.apps)))
	s.startServer(t)
	waitCured(t, first, exposure.APIUnreachable)
	waitCured(t, second, exposure.APIUnreachable)
	wantNoFailure(t, stop())
	lab.Must(t, "where the apps run", differs([][]string{runsIn(t, first), runsIn(t, second)}, before))
	if logs := first.Stderr.String() + second.Stderr.String(); strings.Contains(logs, "gone silent") {
		t.Errorf("a pod took another for lost:\n%s", logs)
	}
}

func TestALonePodAndPodsThatShareTakeOverFromEachOther(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	s.addApps(t, 2)
	lone := alone(s.podOf(t, "Deployment")).Run(t)
	s.join(t, lone)
	sharing := s.startPods(t, 1)[0]
	lab.WaitFor(t, "the apps to move", func() error {
		taken := runsIn(t, sharing)
		if len(taken) > 0 && !lone.Exited() {
			t.Fatal("the lone pod still runs")
		}
		return differs(taken, s.apps)
	})
	lab.Must(t, "the nodes", differs(fmt.Sprint(sharing.WaitNodes(t, s.apps...)), fmt.Sprint(s.addrs)))
	s.waitServed(t)

	lone = alone(s.podOf(t, "Deployment")).Run(t)
	sharing.WantExit(t, 1)
	lab.Must(t, "the nodes", differs(fmt.Sprint(lone.WaitNodes(t, s.apps...)), fmt.Sprint(s.addrs)))
	launch(t, sharing.Pod, "run").WantExit(t, 1) // its container is started again
	s.waitServed(t)

	// Pods with another Lease are outsiders too, the lead or not.
	pods := s.startPods(t, 2)
	pods[0].WaitNodes(t, s.apps...)
	s.grant(t, release, "another", `{apiGroups: [""], resources: [secrets], resourceNames: [another-placement], verbs: [list, watch]}`)
	s.startPods(t, 1, "--lease=another")[0].WaitNodes(t, s.apps...)
	for _, a := range pods {
		a.WantExit(t, 1)
		launch(t, a.Pod, "run").WantExit(t, 1)
	}
	s.waitServed(t)
}

func TestABrokenVersionGoesUnreadyAndIsGivenNoMore(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	s.addApps(t, 4)
	old := s.startPods(t, 1, "--drain-timeout=1h")[0]
	s.join(t, old)
	broken := s.startPods(t, 1, "--control-url=http://127.0.0.1:9")[0]
	session := s.client.Dial(t, "tcp", at(s.addrs["app3"], 80))
	_, err := fmt.Fprint(session, "POST / HTTP/1.1\r\nHost: app3\r\nContent-Length: 2\r\n\r\n1") // a request that is under way
	lab.Must(t, "begin a request", err)
	old.Signal(t, syscall.SIGTERM)
	broken.WaitProblem(t, exposure.NothingServed)
	lab.WaitFor(t, "the pod to say so", func() error { return differs(broken.Status(t).Ready, false) })
	lab.Must(t, "end the request", session.Close())
	for range 30 {
		s.call(s.addrs["app3"], 80).want(t, "web")
		time.Sleep(loadInterval)
	}
	lab.Must(t, "the apps that have stayed", differs(runsIn(t, old), []string{"app3"}))
}

func printedStatus(t *testing.T, a *lab.Appliance) string {
	p := a.Exec(t, "tsappliance", "status")
	p.WantExit(t, 0)
	return p.Stdout.String()
}
