package dataplane

import (
	"container/heap"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/sender"
	"github.com/tsappliance/tsappliance/internal/retry"
)

var epoch = time.Now()

// clock is the time of every connection.
func clock() time.Duration { return time.Since(epoch) }

// schedule orders the connections by when they next have something to send, or a timer to
// look at. The goroutine that reads the device serves them.
type schedule struct {
	wake chan struct{}

	mu    sync.Mutex
	turns turns
	// asleepUntil is 0 while the reader is at work.
	asleepUntil time.Duration
}

// turn is a connection's place in the schedule, whose lock guards it.
type turn struct {
	at    time.Duration
	index int // from 1; 0 if it has none
}

func newSchedule() *schedule { return &schedule{wake: make(chan struct{}, 1)} }

// place gives h its one turn.
func (s *schedule) place(h *sendHalf, at time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h.turn.at = at
	if h.turn.index == 0 {
		heap.Push(&s.turns, h)
	} else {
		heap.Fix(&s.turns, h.turn.index-1)
	}
	if at < s.asleepUntil {
		s.asleepUntil = 0
		retry.Wake(s.wake)
	}
}

// take returns the connection that has been due for longest, or nil.
func (s *schedule) take(now time.Duration) *sendHalf {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asleepUntil = 0
	if s.turns.first() > now {
		return nil
	}
	return heap.Pop(&s.turns).(*sendHalf)
}

// sleep returns when the next turn is. wake tells of any earlier one that is placed from now on.
func (s *schedule) sleep() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asleepUntil = s.turns.first()
	return s.asleepUntil
}

func (s *schedule) isDue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.turns.first() <= clock()
}

// turns is a heap.
type turns []*sendHalf

func (t turns) first() time.Duration {
	if len(t) == 0 {
		return sender.Never
	}
	return t[0].turn.at
}

func (t turns) Len() int           { return len(t) }
func (t turns) Less(i, j int) bool { return t[i].turn.at < t[j].turn.at }

func (t turns) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].turn.index, t[j].turn.index = i+1, j+1
}

func (t *turns) Push(x any) {
	h := x.(*sendHalf)
	*t = append(*t, h)
	h.turn.index = len(*t)
}

func (t *turns) Pop() any {
	last := len(*t) - 1
	h := (*t)[last]
	(*t)[last] = nil
	*t = (*t)[:last]
	h.turn.index = 0
	return h
}
