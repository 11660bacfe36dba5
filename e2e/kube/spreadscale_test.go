//go:build linux

package kube

import (
	"fmt"
	"maps"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// scaleInterval keeps the load on 60 apps within what two cores leave over.
const scaleInterval = 200 * time.Millisecond

func measuringOnBothControls(t *testing.T, test func(*testing.T, *spreadSite)) {
	measuring(t)
	onBothControls(t, func(t *testing.T, s *spreadSite) {
		s.Tailnet.KeepApart("app")
		test(t, s)
	})
}

func silencesOf(loads map[string]*appLoad) (silences []time.Duration, sent, failed int) {
	for _, load := range loads {
		silences = append(silences, load.silence.Round(10*time.Millisecond))
		sent += load.sent
		failed += len(load.failures)
	}
	slices.Sort(silences)
	return silences, sent, failed
}

func TestScaleOfARollout(t *testing.T) {
	measuringOnBothControls(t, func(t *testing.T, s *spreadSite) {
		s.addApps(t, 60)
		old := s.startPods(t, 1)[0]
		s.join(t, old)
		stop := s.startLoad(t, scaleInterval, s.apps...)
		next := s.startPods(t, 1)[0]
		began := time.Now()
		old.Signal(t, syscall.SIGTERM)
		lab.WaitWithin(t, time.Minute, "the old pod to exit", func() error { return differs(old.Exited(), true) })
		took := time.Since(began)
		s.waitOnlyIn(t, next)
		s.waitServed(t)
		loads := stop()
		silences, sent, failed := silencesOf(loads)
		t.Logf("60 apps moved in %v; %d of %d requests failed; an app was silent for %v in the median, and at most %v; the longest: %v",
			took.Round(100*time.Millisecond), failed, sent, silences[len(silences)/2], slices.Max(silences), silences[len(silences)-8:])
		wantNoFailure(t, loads)
		if slices.Max(silences) > 2*time.Second {
			t.Error("the limit is 2 s")
		}
	})
}

func TestScaleOfALostPod(t *testing.T) {
	measuringOnBothControls(t, func(t *testing.T, s *spreadSite) {
		pods := s.startPods(t, 3)
		s.addApps(t, 60)
		s.join(t, pods[0])
		s.waitOnlyIn(t, pods...)
		lead := slices.IndexFunc(pods, func(a *lab.Appliance) bool { return a.Status(t).Pods[0].Leads })
		lost := runsIn(t, pods[lead])
		stop := s.startLoad(t, scaleInterval, s.apps...)
		time.Sleep(10 * time.Second) // the clients have been there for a while
		pods[lead].Kill(t)
		s.waitOnlyIn(t, slices.Delete(pods, lead, lead+1)...)
		s.waitServed(t)
		others := stop()
		moved := maps.Clone(others)
		maps.DeleteFunc(moved, func(app string, _ *appLoad) bool { return !slices.Contains(lost, app) })
		maps.DeleteFunc(others, func(app string, _ *appLoad) bool { return slices.Contains(lost, app) })
		silences, _, _ := silencesOf(moved)
		_, sent, failed := silencesOf(others)
		t.Logf("the %d apps of the killed pod served after %v in the median, and at most %v; %d of %d requests to the others failed",
			len(lost), silences[len(silences)/2], slices.Max(silences), failed, sent)
		wantNoFailure(t, others)
		if slices.Max(silences) > 15*time.Second {
			t.Error("the limit is 15 s")
		}
	})
}

// idleCost is that of the costliest pod.
type idleCost struct {
	megabytes     int
	percentOfCore float64
}

func TestScaleOfIdlePods(t *testing.T) {
	measuring(t)
	var costs []idleCost
	for _, count := range []int{1, 3} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			s := spreadSiteOnHeadscale(t, sharedCluster(t))
			pods, began := s.startPods(t, count), time.Now()
			for range 10 * count { // headscale falls behind if all join at once
				s.addApps(t, 10)
				lab.WaitWithin(t, time.Minute, "the new apps", func() error {
					time.Sleep(time.Second) // asking hundreds of nodes would slow them
					return s.allReady(t, pods[0])
				})
				t.Logf("%d apps have joined after %v", len(s.apps), time.Since(began).Round(time.Second))
			}
			s.join(t, pods[0])
			const settle, watch = 45 * time.Second, time.Minute
			time.Sleep(settle)
			writes, used := len(s.asked(t, request.isWrite)), map[*lab.Appliance]time.Duration{}
			for _, a := range pods {
				used[a] = cpuTime(t, a.Process)
			}
			time.Sleep(watch)
			var cost idleCost
			for _, a := range pods {
				cost.percentOfCore = max(cost.percentOfCore, 100*float64(cpuTime(t, a.Process)-used[a])/float64(watch))
				cost.megabytes = max(cost.megabytes, a.ResidentMemory(t)/1e6)
			}
			byResource := map[string]int{}
			for _, r := range s.asked(t, request.isWrite)[writes:] {
				byResource[r.ObjectRef.Resource]++
			}
			t.Logf("%d apps on %d pods: at most %d MB and %.1f%% of a core each; writes in a minute: %v", len(s.apps), count, cost.megabytes, cost.percentOfCore, byResource)
			costs = append(costs, cost)
			if len(byResource) != 1 {
				t.Error("idle pods are to write only their Leases")
			}
		})
	}
	if len(costs) == 2 && (float64(costs[1].megabytes) > 1.2*float64(costs[0].megabytes) || costs[1].percentOfCore > 1.2*costs[0].percentOfCore) {
		t.Error("the limit is 1.2 times the cost of one pod")
	}
}
