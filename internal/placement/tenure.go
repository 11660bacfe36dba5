package placement

import (
	"context"
	"errors"
	"reflect"
	"sync/atomic"

	"github.com/tsappliance/tsappliance/internal/retry"
)

// Tenure is the right to run one app, from Begin to End.
type Tenure struct {
	pod  *Pod
	id   string
	term Term
	// ending is set once the app must stop. Then given says that it goes to another pod, and lost that one may be running it already.
	ending, given, lost atomic.Bool
	ended               chan struct{}
	standing            Standing // guarded by the Pod's lock
}

// Begin returns nil unless the app is this pod's, and no other can still be running it.
func (p *Pod) Begin(id string) *Tenure {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.table.Apps[id]
	if !p.holdsLocked(id) || r.Dropped || p.mood == Leaving || p.tenures[id] != nil || p.given[id] == r.Since || p.overtaken[id] >= r.Since || len(p.untoldLocked(r)) > 0 {
		return nil
	}
	t := &Tenure{pod: p, id: id, term: Term{p.table.ID, r.Since}, ended: make(chan struct{}), standing: r.Standing}
	p.tenures[id] = t
	return t
}

func (p *Pod) holdsLocked(id string) bool {
	return p.table.Apps[id].Pod == p.self.Pod && !p.isVoid && !p.rivalled[id]
}

// reviewTenuresLocked ends those that the pod no longer has.
func (p *Pod) reviewTenuresLocked() {
	for id, t := range p.tenures {
		r := p.table.Apps[id]
		if !p.holdsLocked(id) || t.term != (Term{p.table.ID, r.Since}) {
			t.lost.Store(true)
			t.ending.Store(true)
		} else if r.Dropped {
			t.ending.Store(true)
		}
	}
}

// IsEnding reports whether the app must stop now. A nil Tenure, which a lone process has, never ends.
func (t *Tenure) IsEnding() bool { return t != nil && t.ending.Load() }

// IsLost reports whether another pod may be running the app already.
func (t *Tenure) IsLost() bool { return t != nil && t.lost.Load() }

// IsMoving reports whether the app has been given, and another pod will start it.
func (t *Tenure) IsMoving() bool { return t != nil && t.given.Load() && !t.lost.Load() }

// IsUnsure reports whether the pod may have lost the app without having heard of it.
func (t *Tenure) IsUnsure() bool { return t != nil && (t.lost.Load() || !t.pod.isSure()) }

// IsWaking reports whether the pod is unsure, and has just stood still for long enough to have lost the app.
func (t *Tenure) IsWaking() bool { return t != nil && t.pod.pulse.hasJustResumed() && t.IsUnsure() }

// NoteRival says that another process runs the app. It then stops here, until the Table has been read again.
func (t *Tenure) NoteRival() {
	if t != nil {
		t.pod.doubt(func() { t.pod.rivalled[t.id] = true })
	}
}

// NoteFailure takes the error of the app's node or state. If a later Term has had that state, the app stops until the Table has been
// read again. Should the app then still be this pod's, it gets a Term that is later yet.
func (t *Tenure) NoteFailure(err error) {
	if later, is := errors.AsType[OvertakenError](err); is && t != nil {
		t.pod.doubt(func() { t.pod.rivalled[t.id], t.pod.overtaken[t.id] = true, later.By.Seq })
	}
}

// Report says how the app stands. A small change of its cost is left out, so that an idle pod writes nothing.
func (t *Tenure) Report(s Standing) {
	t.pod.mu.Lock()
	defer t.pod.mu.Unlock()
	last := t.standing
	if !s.HasJoined {
		s = last
		s.HasJoined = false
	} else if 4*max(s.Cost-last.Cost, last.Cost-s.Cost) < last.Cost {
		s.Cost = last.Cost
	}
	if !reflect.DeepEqual(s, last) {
		t.standing = s
		retry.Wake(t.pod.wake)
	}
}

// End says that the app has stopped, and that its state is saved. Call it once.
func (t *Tenure) End() {
	if t == nil {
		return
	}
	t.pod.mu.Lock()
	defer t.pod.mu.Unlock()
	delete(t.pod.tenures, t.id)
	close(t.ended)
	retry.Wake(t.pod.wake)
}

// Give makes an app's Tenure end, after which the app goes to another pod.
func (p *Pod) Give(id string) {
	p.mu.Lock()
	if r := p.table.Apps[id]; r.Pod == p.self.Pod {
		p.given[id] = r.Since
	}
	if t := p.tenures[id]; t != nil {
		t.given.Store(true)
		t.ending.Store(true)
	}
	p.mu.Unlock()
	retry.Wake(p.wake)
	p.announce()
}

// Term returns the one under which the pod may write an app's state now.
func (p *Pod) Term(id string) Term {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t := p.tenures[id]; t != nil {
		return t.term
	}
	return Term{p.table.ID, p.table.Seq}
}

// Dismiss is another pod's word that it has taken this one's apps in a Term. It returns once they have stopped.
func (p *Pod) Dismiss(ctx context.Context, pod PodID, in Term) error {
	if pod != p.self.Pod {
		return nil // the address has gone to another pod, so that one is no more
	}
	p.doubt(func() { p.isVoid = p.isVoid || p.table.ID != in.Table || p.table.Seq < in.Seq })
	for _, t := range p.lostTenures() {
		select {
		case <-t.ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// doubt makes a change that only a later reading of the Table undoes.
func (p *Pod) doubt(change func()) {
	p.mu.Lock()
	change()
	p.doubts++
	p.reviewTenuresLocked()
	p.mu.Unlock()
	retry.Wake(p.wake)
	p.announce()
}

func (p *Pod) lostTenures() (lost []*Tenure) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.tenures {
		if t.IsLost() {
			lost = append(lost, t)
		}
	}
	return lost
}
