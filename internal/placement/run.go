package placement

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// requestLimit bounds one round, and lastLimit all that a pod does as it exits.
	requestLimit, lastLimit = 5 * time.Second, 3 * time.Second
	// tellLimit is how long an app waits for its former pod to say that it has stopped.
	tellLimit = 2 * time.Second
	// lookEvery is how often a pod looks whether another is overdue.
	lookEvery = RenewEvery / 4
	// rereadEvery covers a watch that has gone silent.
	rereadEvery = time.Minute
)

// ErrChanged is the error of a write that another has come before.
var ErrChanged = errors.New("it has changed since it was read")

// notice is the news, for one pod, that it has lost its apps.
type notice struct {
	to Contact
	in Term
}

type progress uint8

const (
	beingTold progress = iota + 1
	// wasTold is also for a pod that has not answered in time.
	wasTold
)

// session belongs to Run.
type session struct {
	*Pod
	telling sync.WaitGroup
	// renewedAt is when the last renewal began, and inTouch when the first did of those that have come without a gap.
	renewedAt, inTouch time.Time
	renewedAs          Mood
	// version is that of the Pod's table, and watched the last that the watch has shown.
	version, watched string
	// readAt is zero while the Table must be read again.
	readAt time.Time
	// mustWrite is set while the stored Table is missing, or behind the Pod's.
	mustWrite bool
}

// Run takes part until ctx ends, which must not be before every Tenure has. It then gives up
// the pod's apps and its Lease. It calls changed whenever the View or a Tenure may have.
func (p *Pod) Run(ctx context.Context, changed func()) {
	p.changed.Store(&changed)
	s := &session{Pod: p}
	defer s.telling.Wait()
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { p.store.Watch(ctx, func() { retry.Wake(p.wake) }) })
	watching.Go(func() { p.pulse.run(ctx) })
	backoff := retry.Backoff{Min: 10 * time.Millisecond, Max: RenewEvery / 2}
	for ctx.Err() == nil {
		err := s.round(ctx)
		s.noteOutcome(err)
		if err != nil {
			backoff.Wait(ctx)
			continue
		}
		backoff.Reset()
		s.tellFormerPods(ctx)
		retry.Sleep(ctx, min(lookEvery, RenewEvery-time.Since(s.renewedAt)), p.wake)
	}
	s.resign(ctx)
}

func (s *session) noteOutcome(err error) {
	if err != nil {
		s.readAt = time.Time{} // a write may have been made all the same
		s.log.Debug("keep the placement", zap.Error(err))
	}
	if errors.Is(err, ErrChanged) {
		return
	}
	s.mu.Lock()
	isNews := (s.failure == nil) != (err == nil)
	s.failure = err
	s.mu.Unlock()
	if isNews {
		s.announce()
	}
}

// resign leaves the Lease to expire if the apps cannot be given up.
func (s *session) resign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastLimit)
	defer cancel()
	s.SetMood(Leaving)
	err := ErrChanged
	for errors.Is(err, ErrChanged) {
		if err = s.read(ctx); err == nil {
			err = s.write(ctx, nil)
		}
	}
	if err == nil {
		err = s.store.Remove(ctx, s.self.Pod)
	}
	if err != nil {
		s.log.Warn("the other pods could not be told that this one has stopped, and will notice by themselves", zap.Error(err))
	}
}

func (s *session) round(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	if err := s.renew(ctx); err != nil {
		return err
	}
	members, watched, synced := s.store.Seen()
	if s.isOutdated(watched) {
		if err := s.read(ctx); err != nil {
			return err
		}
	}
	s.watched = watched
	if !synced {
		return nil
	}
	lost, err := s.confirmLost(ctx, s.observe(members))
	if err == nil {
		err = s.write(ctx, lost)
	}
	for _, m := range lost {
		if err == nil {
			s.log.Warn("a pod has gone silent, so the others take its apps", zap.String("pod", m.Pod.Name()))
			err = s.store.Remove(ctx, m.Pod)
		}
	}
	return err
}

func (s *session) renew(ctx context.Context) error {
	s.mu.Lock()
	mood := s.mood
	s.mu.Unlock()
	began := time.Now()
	if mood == s.renewedAs && began.Sub(s.renewedAt) < RenewEvery {
		return nil
	}
	if err := s.store.Renew(ctx, Member{Contact: s.self, Mood: mood}); err != nil {
		return err
	}
	if time.Since(s.renewedAt) >= freshFor { // anything may have happened meanwhile
		s.inTouch, s.readAt = time.Now(), time.Time{}
	}
	s.renewedAt, s.renewedAs = began, mood
	return nil
}

func (s *session) isOutdated(watched string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return watched != s.watched && watched != s.version || time.Since(s.readAt) > rereadEvery || s.isVoid || len(s.rivalled) > 0
}

func (s *session) read(ctx context.Context) error {
	s.mu.Lock()
	doubts, last := s.doubts, s.table
	s.mu.Unlock()
	table, version, err := s.store.Read(ctx)
	if err != nil {
		return err
	}
	s.version, s.readAt = version, time.Now()
	s.mustWrite = table.ID == "" || table.ID == last.ID && table.Seq < last.Seq
	if s.mustWrite && last.ID == "" {
		table = Table{ID: rand.Text()}
	} else if s.mustWrite {
		table = last // it was deleted, or put back from a backup
	}
	s.adopt(table, func() {
		if s.doubts == doubts {
			s.isVoid = false
			clear(s.rivalled)
		}
	})
	return nil
}

// adopt calls also under the lock.
func (s *session) adopt(table Table, also func()) {
	s.mu.Lock()
	s.table = table
	also()
	maps.DeleteFunc(s.given, func(id string, since uint64) bool { return table.Apps[id].Since != since })
	maps.DeleteFunc(s.overtaken, func(id string, seq uint64) bool {
		return table.Apps[id].Pod != s.self.Pod || table.Apps[id].Since > seq
	})
	s.reviewTenuresLocked()
	s.mu.Unlock()
	s.announce()
}

// observe returns the pods that seem to be lost.
func (s *session) observe(members []Member) []Member {
	now := time.Now()
	s.mu.Lock()
	lastChange := s.roster.changedAt
	s.roster.observe(now, s.self.Pod, members, s.table)
	isNews := s.announced != s.renewedAs || !s.roster.changedAt.Equal(lastChange)
	s.sureAt, s.announced = s.renewedAt, s.renewedAs
	var overdue []Member
	if s.takesLocked(now) && s.isSureLocked() {
		overdue = s.roster.overdue(now, s.inTouch)
	}
	s.mu.Unlock()
	if isNews {
		s.announce()
	}
	return overdue
}

// confirmLost reads the Leases afresh, since the watch may be what has stopped.
func (s *session) confirmLost(ctx context.Context, overdue []Member) (lost []Member, err error) {
	for _, m := range overdue {
		fresh, err := s.store.Member(ctx, m.Pod)
		if err != nil {
			return nil, err
		}
		if fresh.Version == m.Version {
			lost = append(lost, m)
			continue
		}
		s.mu.Lock()
		s.roster.refute(time.Now(), m.Pod, fresh.Version)
		s.mu.Unlock()
	}
	return lost, nil
}

func (s *session) write(ctx context.Context, lost []Member) error {
	s.mu.Lock()
	last, next := s.table, s.planLocked(time.Now(), lost)
	s.mu.Unlock()
	if next.hasSameApps(last) && !s.mustWrite {
		return nil
	}
	version, err := s.store.Write(ctx, next, s.version)
	if err != nil {
		return err
	}
	s.version, s.mustWrite = version, false
	s.adopt(next, func() {})
	return nil
}

// untoldLocked returns the pods that may still be running an app of this one's.
func (p *Pod) untoldLocked(r Record) (untold []Contact) {
	for _, former := range r.From {
		if p.told[notice{former, Term{p.table.ID, r.Since}}] != wasTold {
			untold = append(untold, former)
		}
	}
	return untold
}

// tellFormerPods begins to tell each that has not been told yet.
func (s *session) tellFormerPods(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	told := map[notice]progress{}
	for _, r := range s.table.Apps {
		for _, former := range r.From {
			n := notice{former, Term{s.table.ID, r.Since}}
			if r.Pod != s.self.Pod || told[n] != 0 {
				continue
			}
			told[n] = max(s.told[n], beingTold)
			if s.told[n] == 0 {
				s.telling.Go(func() { s.tellOne(ctx, n) })
			}
		}
	}
	s.told = told
}

func (p *Pod) tellOne(ctx context.Context, n notice) {
	limited, cancel := context.WithTimeout(ctx, tellLimit)
	defer cancel()
	if err := p.tell(limited, n.to, n.in); err != nil {
		p.log.Info("the pod whose apps this one takes does not answer", zap.String("pod", n.to.Pod.Name()), zap.Error(err))
	}
	p.mu.Lock()
	if ctx.Err() == nil {
		p.told[n] = wasTold
	}
	p.mu.Unlock()
	retry.Wake(p.wake)
	p.announce()
}
