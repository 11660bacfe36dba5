package placement

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Tell calls Dismiss on another pod.
type Tell func(ctx context.Context, to Contact, in Term) error

// Pod is one process's part in the placement. It is safe for concurrent use, and only Run and Dismiss wait.
type Pod struct {
	self  Contact
	store Store
	tell  Tell
	log   *zap.Logger
	wake  chan struct{}
	// changed is nil until Run.
	changed atomic.Pointer[func()]
	pulse   pulse

	mu     sync.Mutex
	mood   Mood
	wanted []string // nil unless this pod leads, and knows all apps
	// table is as it was last read or written. It is never changed.
	table   Table
	roster  roster
	tenures map[string]*Tenure
	// given has the Since of each Record that is to go to another pod.
	given map[string]uint64
	// told has the pods that have been told of each Seq, or are being told.
	told map[notice]progress
	// isVoid and rivalled take from the pod what the Table gives it. doubts counts the times that they were set.
	isVoid   bool
	rivalled map[string]bool
	doubts   uint64
	// overtaken has the Seq that an app's state shows, where that is later than this pod's.
	overtaken map[string]uint64
	// sureAt is when the last renewal began after which the Table was known. announced is the Mood in it.
	sureAt    time.Time
	announced Mood
	failure   error
}

// New contacts nothing.
func New(self Contact, store Store, tell Tell, log *zap.Logger) *Pod {
	return &Pod{
		self: self, store: store, tell: tell, log: log, wake: make(chan struct{}, 1), mood: Unfit,
		tenures: map[string]*Tenure{}, given: map[string]uint64{}, told: map[notice]progress{}, rivalled: map[string]bool{},
		overtaken: map[string]uint64{},
	}
}

// ID returns this pod's.
func (p *Pod) ID() PodID { return p.self.Pod }

func (p *Pod) announce() {
	if changed := p.changed.Load(); changed != nil {
		(*changed)()
	}
}

// SetMood does nothing once the pod is Leaving.
func (p *Pod) SetMood(mood Mood) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mood != mood && p.mood != Leaving {
		p.mood = mood
		retry.Wake(p.wake)
	}
}

// Want names the apps that are to run, which counts only while this pod has the Lead. Nil says that they are not known.
func (p *Pod) Want(ids []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Equal(p.wanted, ids) || (p.wanted == nil) != (ids == nil) {
		p.wanted = ids
		retry.Wake(p.wake)
	}
}

// View is the placement at one moment. It is never changed.
type View struct {
	Apps map[string]Record
	// Others has the other pods that have a Lease or an app.
	Others []Member
	// Announced is the Mood that the other pods have been told. It is empty until this one has joined them.
	Announced Mood
	// Failure is why the last request failed, or nil.
	Failure error
}

// View returns the latest.
func (p *Pod) View() View {
	p.mu.Lock()
	defer p.mu.Unlock()
	v := View{Apps: p.table.Apps, Announced: p.announced, Failure: p.failure}
	for _, id := range slices.Sorted(maps.Keys(p.roster.sightings)) {
		v.Others = append(v.Others, p.roster.sightings[id].Member)
	}
	return v
}

func (p *Pod) isSure() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.isSureLocked()
}

func (p *Pod) isSureLocked() bool { return time.Since(p.sureAt) < freshFor }

// HasTaker reports whether an app that is given now would get to another pod.
func (p *Pod) HasTaker() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.isSureLocked() && p.failure == nil && len(p.roster.takers(time.Now())) > 0
}

// Surplus returns this pod's apps of which any one should be given, to fill another pod.
func (p *Pod) Surplus() (ids []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if p.mood != Taking || !p.isSureLocked() || p.failure != nil || !p.roster.isSettled(now) || len(p.given) > 0 {
		return nil
	}
	b := newBalance(p.table, p.takersLocked(now))
	for _, id := range slices.Sorted(maps.Keys(p.table.Apps)) {
		if p.holdsLocked(id) && b.isSurplus(id) {
			ids = append(ids, id)
		}
	}
	return ids
}

// takersLocked may include this pod.
func (p *Pod) takersLocked(now time.Time) []PodID {
	pods := p.roster.takers(now)
	if p.takesLocked(now) {
		pods = append(pods, p.self.Pod)
	}
	return pods
}

func (p *Pod) takesLocked(now time.Time) bool {
	return p.mood == Taking || p.mood == Failing && len(p.roster.takers(now)) == 0
}

// planLocked returns the Table as this pod would have it, with the apps of the lost pods given to others.
func (p *Pod) planLocked(now time.Time, lost []Member) Table {
	next := p.table.next()
	for _, seq := range p.overtaken {
		next.Seq = max(next.Seq, seq+1)
	}
	b := newBalance(next, p.takersLocked(now))
	for _, id := range slices.Sorted(maps.Keys(next.Apps)) {
		r := next.Apps[id]
		if i := slices.IndexFunc(lost, func(m Member) bool { return m.Pod == r.Pod }); i >= 0 {
			b.move(id, lost[i].Contact)
		} else if r.Pod == p.self.Pod {
			p.planOwnLocked(b, id)
		}
	}
	if _, isHeld := next.Apps[Lead]; !isHeld && p.takesLocked(now) {
		next.Apps[Lead] = Record{Pod: p.self.Pod, Since: next.Seq}
	}
	if lead := p.tenures[Lead]; lead != nil && !lead.IsEnding() && p.wanted != nil && p.roster.isComplete(now) {
		p.planWantedLocked(b)
	}
	return next
}

func (p *Pod) planOwnLocked(b *balance, id string) {
	r, t := b.table.Apps[id], p.tenures[id]
	r.From = p.untoldLocked(r)
	stays := t != nil || !r.Dropped && p.mood != Leaving && p.given[id] != r.Since
	if t != nil && !t.IsLost() {
		r.Standing = t.standing
	} else if stays {
		r.HasJoined = false
	}
	if p.overtaken[id] >= r.Since && !p.rivalled[id] { // the Table has been put back from an earlier time
		r.Since = b.table.Seq
	}
	b.table.Apps[id] = r
	if stays {
		return
	}
	p.given[id] = r.Since // so that it does not begin while the Table is being written
	if r.Dropped && len(r.From) == 0 {
		delete(b.table.Apps, id)
	} else if !r.Dropped || p.mood == Leaving {
		b.move(id, Contact{})
	}
}

func (p *Pod) planWantedLocked(b *balance) {
	isWanted := map[string]bool{Lead: true}
	for _, id := range p.wanted {
		isWanted[id] = true
		if _, isPlaced := b.table.Apps[id]; !isPlaced {
			b.move(id, Contact{})
		}
	}
	for id, r := range b.table.Apps {
		r.Dropped = !isWanted[id]
		b.table.Apps[id] = r
	}
}
