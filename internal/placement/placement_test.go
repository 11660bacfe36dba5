package placement

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

var seeds = flag.Uint64("seeds", 40, "how many worlds TestRandomFaults tries")

// settled returns a world whose pods have shared the apps.
func settled(t *testing.T, seed uint64, apps, pods int) *world {
	w := newWorld(t, seed, apps)
	for i := range pods {
		w.start(PodID(fmt.Sprint("old", i, ".1")))
	}
	time.Sleep(time.Minute)
	w.wantPlacedWithin(0, "the start")
	return w
}

func TestANewPodIsFilledAndAnIdleOneWritesOnlyItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := settled(t, 1, 60, 2)
		starts := w.total(w.starts)
		w.start("new.1")
		time.Sleep(time.Minute)
		w.wantPlacedWithin(0, "a scale-up")
		counts := w.counts()
		if moved := w.total(w.starts) - starts; counts[0] < 18 || moved != counts[0] {
			t.Errorf("the pods have %v apps, after %d moves", counts, moved)
		}
		var before, after int
		w.do(func() { before = w.tableWrites })
		time.Sleep(10 * time.Minute)
		w.do(func() { after = w.tableWrites })
		if after != before {
			t.Errorf("idle pods wrote the Table %d times", after-before)
		}
	})
}

func TestARolloutMovesEachAppOnce(t *testing.T) {
	for _, pods := range []int{1, 3} {
		synctest.Test(t, func(t *testing.T) {
			w := settled(t, 2, 60, pods)
			starts := w.total(w.starts)
			for i, old := range w.living() {
				w.start(PodID(fmt.Sprint("new", i, ".1")))
				time.Sleep(8 * time.Second)
				old.leave()
			}
			time.Sleep(time.Minute)
			w.wantPlacedWithin(0, "a rollout")
			if moved := w.total(w.starts) - starts; moved > 63 || len(w.living()) != pods {
				t.Errorf("%d pods moved 60 apps %d times, and %d are left", pods, moved, len(w.living()))
			}
		})
	}
}

func TestALostPodsAppsGoToTheOthers(t *testing.T) {
	for name, fault := range map[string]func(*simPod){
		"killed":             (*simPod).kill,
		"without the API":    func(p *simPod) { p.world.do(func() { p.lacksAPI = true }) },
		"cut off altogether": func(p *simPod) { p.world.do(func() { p.lacksAPI, p.lacksPods = true, true }) },
	} {
		for victim := range 3 { // one of them leads
			synctest.Test(t, func(t *testing.T) {
				w := settled(t, 3, 30, 3)
				lost, stops := w.living()[victim], w.total(w.stops)
				fault(lost)
				time.Sleep(LostAfter + tellLimit + 3*time.Second)
				w.wantPlacedWithin(0, "a pod was "+name)
				left := 0
				w.do(func() { left = len(lost.runs) })
				if stopped := w.total(w.stops) - stops; name != "killed" && left > 0 || stopped > 11 {
					t.Errorf("a pod that is %s still runs %d apps, and %d have stopped", name, left, stopped)
				}
			})
		}
	}
}

func TestTheLastPodTakesAllEvenIfItFailsOrItsWatchHasStalled(t *testing.T) {
	for name, ail := range map[string]func(*simPod){
		"fails":             func(p *simPod) { p.isFailing = true },
		"no longer watches": func(p *simPod) { p.watchStalls = true },
	} {
		for survivor := range 2 {
			synctest.Test(t, func(t *testing.T) {
				w := settled(t, 6, 10, 2)
				pods, stops := w.living(), w.total(w.stops)
				w.do(func() { ail(pods[survivor]) })
				time.Sleep(time.Minute)
				if w.total(w.stops) != stops {
					t.Errorf("apps have moved since a pod %s", name)
				}
				pods[1-survivor].kill()
				w.wantPlacedWithin(3*LostAfter, "a kill, beside a pod that "+name)
			})
		}
	}
}

func TestATableFromABackupCatchesUpWithTheAppsState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := settled(t, 7, 2, 1)
		p := w.living()[0]
		later := Term{p.Term("app0").Table, 1000}
		var tenure *Tenure
		w.do(func() { tenure = p.runs["app0"] })
		tenure.NoteFailure(OvertakenError{later})
		time.Sleep(2 * time.Second)
		w.wantPlacedWithin(0, "a later Term was met")
		if now := p.Term("app0"); !later.IsBefore(now) || w.total(w.stops) != 1 {
			t.Errorf("the Term is %v, after %d stops", now, w.total(w.stops))
		}
	})
}

func TestAPodThatWakesStopsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := settled(t, 4, 30, 3)
		sleeper := w.living()[0]
		w.do(func() { sleeper.frozenUntil = time.Now().Add(30 * time.Second) })
		time.Sleep(30 * time.Second)
		w.wantPlacedWithin(time.Second, "a pod woke")
		time.Sleep(time.Minute)
		if counts := w.counts(); counts[0] < 9 {
			t.Errorf("the pods have %v apps", counts)
		}
	})
}

func TestARestartedContainerKeepsItsApps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := settled(t, 5, 30, 3)
		crashed, counts := w.living()[0], w.counts()
		crashed.kill()
		w.start(crashed.ID())
		w.wantPlacedWithin(time.Second, "a restart")
		if !slices.Equal(w.counts(), counts) {
			t.Errorf("the pods had %v apps, and have %v", counts, w.counts())
		}
	})
}

func TestNothingStopsWhileTheAPIServerIsAwayOrLosesItsObjects(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			w := settled(t, seed, 30, 3)
			stops := w.total(w.stops)
			w.do(func() { w.isAway = true })
			time.Sleep(5*time.Minute + w.upTo(time.Minute))
			w.do(func() { w.isAway = false })
			time.Sleep(time.Minute)
			w.do(func() {
				w.versions++
				w.table, w.tableVersion = nil, w.versions
				clear(w.leases)
			})
			time.Sleep(time.Minute)
			w.wantPlacedWithin(0, "the API server came back")
			if stopped := w.total(w.stops) - stops; stopped > 0 {
				t.Errorf("with the seed %d, %d apps have stopped", seed, stopped)
			}
		})
	}
}

// Each start checks that no pod which could be told still runs the app. One that could not must stop soon after it can run.
func TestRandomFaults(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				w := settled(t, seed, 12, 3)
				w.do(func() { w.lossRate = 0.01 })
				doubled := map[string]time.Time{}
				for step := range 30 {
					w.strike(step)
					for end := time.Now().Add(w.upTo(20 * time.Second)); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
						w.wantNoLastingRival(doubled)
					}
				}
				w.heal()
				time.Sleep(2 * time.Minute)
				w.wantPlacedWithin(0, "the last fault")
				if counts := w.counts(); counts[len(counts)-1]-counts[0] > 2 {
					t.Errorf("in the end the pods have %v apps", counts)
				}
			})
		})
	}
}

// strike does one thing at random.
func (w *world) strike(step int) {
	pods := w.living()
	if len(pods) < 2 {
		w.start(PodID(fmt.Sprint("pod", step, ".1")))
		return
	}
	p := pods[w.upTo(time.Duration(len(pods)))]
	switch w.upTo(10) {
	case 0:
		p.kill()
	case 1:
		p.kill()
		w.start(p.ID())
	case 2:
		p.leave()
	case 3:
		w.start(PodID(fmt.Sprint("pod", step, ".1")))
	case 4:
		until := time.Now().Add(w.upTo(30 * time.Second))
		w.do(func() {
			if until.After(p.frozenUntil) {
				p.frozenUntil = until
			}
		})
	case 5:
		w.do(func() { p.lacksAPI = !p.lacksAPI })
	case 6:
		w.do(func() { p.lacksAPI, p.lacksPods = !p.lacksPods, !p.lacksPods })
	case 7:
		w.do(func() { w.isAway = !w.isAway })
	case 8:
		w.do(func() { w.apps = append(slices.Clone(w.apps[1:]), fmt.Sprint("later", step)) })
	default:
		w.heal()
	}
}

func (w *world) heal() {
	w.do(func() {
		w.isAway = false
		for _, p := range w.pods {
			p.lacksAPI, p.lacksPods = false, false
		}
	})
	if !slices.ContainsFunc(w.living(), func(p *simPod) (stays bool) { w.do(func() { stays = !p.isLeaving }); return stays }) {
		w.start(PodID(fmt.Sprint("spare", time.Now().UnixNano(), ".1")))
	}
}

// wantNoLastingRival keeps in since when each app began to run in two pods that are awake.
func (w *world) wantNoLastingRival(since map[string]time.Time) {
	w.do(func() {
		for _, id := range append(slices.Clone(w.apps), Lead) {
			awake := slices.DeleteFunc(w.runnersOf(id), func(p *simPod) bool { return time.Now().Before(p.frozenUntil) })
			if len(awake) < 2 {
				delete(since, id)
			} else if since[id].IsZero() {
				since[id] = time.Now()
			} else if time.Since(since[id]) > time.Second {
				w.t.Fatalf("%q has run in %s and %s for a second", id, awake[0].ID(), awake[1].ID())
			}
		}
	})
}
