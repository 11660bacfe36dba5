package placement

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/retry"
)

var errNoAnswer = errors.New("no answer")

// world is an API server and some pods, in the simulated time of testing/synctest.
type world struct {
	t       *testing.T
	running sync.WaitGroup

	mu     sync.Mutex
	random *rand.Rand
	apps   []string
	pods   []*simPod
	isAway bool
	// lossRate is the share of writes whose answers are lost.
	lossRate float64
	leases   map[PodID]Member
	table    []byte
	// versions counts all writes. tableVersion is that of the last to the Table.
	versions, tableVersion int
	tableWrites            int
	starts, stops          map[string]int
}

func newWorld(t *testing.T, seed uint64, apps int) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), leases: map[PodID]Member{}, starts: map[string]int{}, stops: map[string]int{}}
	for i := range apps {
		w.apps = append(w.apps, fmt.Sprint("app", i))
	}
	t.Cleanup(func() {
		for _, p := range w.living() {
			p.kill()
		}
		w.running.Wait()
	})
	return w
}

func (w *world) do(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *world) upTo(limit time.Duration) (d time.Duration) {
	w.do(func() { d = time.Duration(w.random.Int64N(int64(limit))) })
	return d
}

func (w *world) living() (pods []*simPod) {
	w.do(func() { pods = slices.DeleteFunc(slices.Clone(w.pods), func(p *simPod) bool { return p.isDead }) })
	return pods
}

// runnersOf returns the pods in which an app runs. The lock must be held.
func (w *world) runnersOf(app string) []*simPod {
	return slices.DeleteFunc(slices.Clone(w.pods), func(p *simPod) bool { return p.isDead || p.runs[app] == nil })
}

// simPod does with a Pod what the appliance does, and is its Store.
type simPod struct {
	*Pod
	world *world
	wake  chan struct{}
	stop  context.CancelFunc

	// The world's lock guards the rest.
	runs                   map[string]*Tenure
	began                  map[string]time.Time
	isDead, isLeaving      bool
	isFailing, watchStalls bool
	lacksAPI, lacksPods    bool
	frozenUntil            time.Time
	// deafAt is the last time at which another pod could not tell this one.
	deafAt time.Time
	// What its watch shows.
	members []Member
	version string
	synced  bool
}

// start begins a process. One with the ID of a dead one is that pod's container again.
func (w *world) start(id PodID) *simPod {
	ctx, stop := context.WithCancel(context.Background())
	p := &simPod{world: w, wake: make(chan struct{}, 1), stop: stop, runs: map[string]*Tenure{}, began: map[string]time.Time{}}
	p.Pod = New(Contact{Pod: id, Addr: string(id)}, p, p.tellOther, zap.NewNop())
	w.do(func() { w.pods = append(w.pods, p) })
	w.running.Go(func() {
		p.Run(ctx, func() { retry.Wake(p.wake) })
		p.kill()
	})
	w.running.Go(func() { p.runApps(ctx) })
	return p
}

func (p *simPod) kill() {
	p.world.do(func() { p.isDead = true })
	p.stop()
}

func (p *simPod) leave() { p.world.do(func() { p.isLeaving = true }) }

// thaw returns once the process may run.
func (p *simPod) thaw() {
	var left time.Duration
	p.world.do(func() { left = time.Until(p.frozenUntil) })
	time.Sleep(left)
}

// request makes one that takes a while each way. A pod that is cut off waits in vain.
func (p *simPod) request(ctx context.Context, serve func() error) (err error) {
	w := p.world
	p.thaw()
	time.Sleep(w.upTo(20 * time.Millisecond))
	isServed := false
	w.do(func() {
		if isServed = !w.isAway && !p.lacksAPI && !p.isDead; isServed {
			err = serve()
			isServed = w.random.Float64() >= w.lossRate
		}
	})
	time.Sleep(w.upTo(20 * time.Millisecond))
	if !isServed {
		retry.Sleep(ctx, w.upTo(2*requestLimit), nil)
		err = errNoAnswer
	}
	p.thaw()
	return err
}

func (p *simPod) Watch(ctx context.Context, changed func()) {
	for retry.Sleep(ctx, p.world.upTo(400*time.Millisecond), nil) {
		_ = p.request(ctx, func() error { // a watch that fails shows what it last did
			if p.watchStalls {
				return nil
			}
			p.members, p.version, p.synced = slices.Collect(maps.Values(p.world.leases)), fmt.Sprint(p.world.tableVersion), true
			return nil
		})
		changed()
	}
}

func (p *simPod) Seen() (members []Member, version string, synced bool) {
	p.world.do(func() { members, version, synced = p.members, p.version, p.synced })
	return members, version, synced
}

func (p *simPod) Member(ctx context.Context, id PodID) (m Member, err error) {
	err = p.request(ctx, func() error {
		m = p.world.leases[id]
		return nil
	})
	return m, err
}

func (p *simPod) Renew(ctx context.Context, m Member) error {
	return p.request(ctx, func() error {
		p.world.versions++
		m.Version = fmt.Sprint(p.world.versions)
		p.world.leases[m.Pod] = m
		return nil
	})
}

func (p *simPod) Remove(ctx context.Context, id PodID) error {
	return p.request(ctx, func() error {
		delete(p.world.leases, id)
		return nil
	})
}

func (p *simPod) Read(ctx context.Context) (table Table, version string, err error) {
	err = p.request(ctx, func() error {
		version = fmt.Sprint(p.world.tableVersion)
		_ = json.Unmarshal(p.world.table, &table) // at first there is none
		return nil
	})
	return table, version, err
}

func (p *simPod) Write(ctx context.Context, table Table, version string) (next string, err error) {
	w := p.world
	err = p.request(ctx, func() (err error) {
		if version != fmt.Sprint(w.tableVersion) {
			return ErrChanged
		}
		w.versions++
		w.tableWrites++
		w.tableVersion, next = w.versions, fmt.Sprint(w.versions)
		w.table, err = json.Marshal(table)
		return err
	})
	return next, err
}

func (p *simPod) tellOther(ctx context.Context, to Contact, in Term) error {
	p.thaw()
	for _, other := range p.world.living() {
		if other.ID() != to.Pod {
			continue
		}
		isDeaf := false
		p.world.do(func() {
			if isDeaf = to.Addr == "" || p.lacksPods || other.lacksPods || time.Now().Before(other.frozenUntil); isDeaf {
				other.deafAt = time.Now()
			}
		})
		if !isDeaf {
			err := other.Dismiss(ctx, to.Pod, in)
			p.world.do(func() {
				if err != nil && time.Now().Before(other.frozenUntil) {
					other.deafAt = time.Now()
				}
			})
			return err
		}
		<-ctx.Done()
	}
	return errNoAnswer
}

func (p *simPod) runApps(ctx context.Context) {
	w := p.world
	var leftAt time.Time
	for retry.Sleep(ctx, 200*time.Millisecond, p.wake) {
		p.thaw()
		var apps []string
		var runs map[string]*Tenure
		isLeaving := false
		w.do(func() { apps, runs, isLeaving = slices.Clone(w.apps), maps.Clone(p.runs), p.isLeaving })
		p.Want(apps)
		mood := Taking
		w.do(func() {
			if p.isFailing {
				mood = Failing
			}
		})
		p.SetMood(mood)
		if isLeaving && leftAt.IsZero() {
			leftAt = time.Now()
			p.SetMood(Leaving)
		}
		for _, id := range append(apps, Lead) {
			if tenure := p.Begin(id); tenure != nil {
				p.begin(id, tenure)
			}
		}
		for id, tenure := range runs {
			p.follow(id, tenure, isLeaving && (p.HasTaker() || time.Since(leftAt) > 20*time.Second))
		}
		if surplus := p.Surplus(); len(surplus) > 0 {
			p.Give(surplus[0])
		}
		if isLeaving && len(runs) == 0 {
			p.stop()
		}
	}
}

// begin checks that the app runs nowhere else, but in a pod that could not be told.
func (p *simPod) begin(id string, tenure *Tenure) {
	w := p.world
	w.do(func() {
		for _, other := range w.runnersOf(id) {
			wasFrozen := !p.frozenUntil.IsZero() && time.Since(p.frozenUntil) < requestLimit
			if other.deafAt.Before(other.began[id]) && !wasFrozen && !p.isDead {
				w.t.Errorf("%q starts in %s while it runs in %s", id, p.ID(), other.ID())
			}
		}
		p.runs[id], p.began[id] = tenure, time.Now()
		w.starts[id]++
	})
	tenure.Report(Standing{FQDN: id + ".example", Cost: 4 << 20, HasJoined: true})
}

// follow stops an app that must. Control shows a rival to a node whose pod is unsure.
func (p *simPod) follow(id string, tenure *Tenure, mustGo bool) {
	w := p.world
	hasRival := false
	w.do(func() { hasRival = len(w.runnersOf(id)) > 1 })
	if hasRival && tenure.IsUnsure() {
		tenure.NoteRival()
	}
	if mustGo {
		p.Give(id)
	}
	if !tenure.IsEnding() {
		return
	}
	time.Sleep(w.upTo(20 * time.Millisecond))
	w.do(func() {
		delete(p.runs, id)
		w.stops[id]++
	})
	tenure.End()
}

// misplaced says why the apps are not each in one pod.
func (w *world) misplaced() (err error) {
	w.do(func() {
		for _, id := range append(slices.Clone(w.apps), Lead) {
			if count := len(w.runnersOf(id)); count != 1 {
				err = fmt.Errorf("%q runs in %d pods; the Table is %s", id, count, w.table)
			}
		}
	})
	return err
}

func (w *world) wantPlacedWithin(limit time.Duration, when string) {
	w.t.Helper()
	for deadline := time.Now().Add(limit); w.misplaced() != nil; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatalf("%v after %s, %v", limit, when, w.misplaced())
		}
	}
}

// counts returns how many apps each living pod runs, the fewest first.
func (w *world) counts() (counts []int) {
	for _, p := range w.living() {
		w.do(func() {
			count := len(p.runs)
			if p.runs[Lead] != nil {
				count--
			}
			counts = append(counts, count)
		})
	}
	slices.Sort(counts)
	return counts
}

func (w *world) total(of map[string]int) (sum int) {
	w.do(func() {
		for id, count := range of {
			if id != Lead {
				sum += count
			}
		}
	})
	return sum
}
