// Package tally counts what each app carries, for all the nodes of a process. It starts no goroutine.
package tally

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	// An app hangs once a request has waited for hangsAfter and no other has been answered meanwhile,
	// or once mostStalls in a row were given up after stallsAfter or more.
	hangsAfter, stallsAfter = 10 * time.Second, 500 * time.Millisecond
	mostStalls              = 3
	// smoothing is about how many requests the latency is an average of.
	smoothing = 8
)

// Book has an App for each name in the Plans. The zero value is ready to use.
type Book struct {
	mu   sync.RWMutex
	apps map[string]*App
	// missed has those that the last Keep lacked.
	missed map[string]bool
}

// App is the counts of one. A nil App counts nothing.
type App struct {
	requests, errors, abandoned atomic.Int64
	openFlows, flows            atomic.Int64
	toBackend, toClient         atomic.Int64
	// latency is in nanoseconds, and answeredAt in those since epoch.
	latency, answeredAt atomic.Int64
	stalls              atomic.Int64
	isFailing           atomic.Bool

	mu       sync.Mutex
	refusals map[string]int64
}

var epoch = time.Now()

// Of returns nil for no name, or no Book.
func (b *Book) Of(name string) *App {
	if b == nil || name == "" {
		return nil
	}
	if app := b.find(name); app != nil {
		return app
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.apps == nil {
		b.apps = map[string]*App{}
	}
	if b.apps[name] == nil {
		b.apps[name] = new(App)
	}
	return b.apps[name]
}

func (b *Book) find(name string) *App {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.apps[name]
}

// Keep drops an App that two calls in a row do not name. One call may not know of a new one yet.
func (b *Book) Keep(names map[string]bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.apps, func(name string, _ *App) bool { return !names[name] && b.missed[name] })
	b.missed = map[string]bool{}
	for name := range b.apps {
		if !names[name] {
			b.missed[name] = true
		}
	}
}

// Outcome is how a request has ended.
type Outcome int

const (
	// Unfailed is for anything but the other two.
	Unfailed Outcome = iota
	// Failed is for a 5xx.
	Failed
	// Abandoned is for one whose client left before an answer.
	Abandoned
)

// Ended counts a request, which took latency to have its Outcome.
func (a *App) Ended(outcome Outcome, latency time.Duration) {
	if a == nil {
		return
	}
	a.requests.Add(1)
	switch outcome {
	case Abandoned:
		a.abandoned.Add(1)
		if latency >= stallsAfter {
			a.stalls.Add(1)
		}
	case Failed:
		a.errors.Add(1)
		a.isFailing.Store(true)
	}
}

// Heard is called as the header of an answer is passed on, which for a stream is long before its end.
func (a *App) Heard(began time.Time, latency time.Duration, isError bool) {
	if a == nil {
		return
	}
	a.answeredAt.Store(int64(began.Sub(epoch) + latency))
	if average := a.latency.Load(); average != 0 { // a race loses one sample
		latency = time.Duration(average) + (latency-time.Duration(average))/smoothing
	}
	a.latency.Store(int64(latency))
	if a.stalls.Load() != 0 {
		a.stalls.Store(0)
	}
	if a.isFailing.Load() != isError {
		a.isFailing.Store(isError)
	}
}

// Carried adds payload bytes.
func (a *App) Carried(toBackend, toClient int64) {
	if a != nil && toBackend > 0 {
		a.toBackend.Add(toBackend)
	}
	if a != nil && toClient > 0 {
		a.toClient.Add(toClient)
	}
}

// Refuse takes one of a fixed set of reasons.
func (a *App) Refuse(reason string) {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.refusals == nil {
		a.refusals = map[string]int64{}
	}
	a.refusals[reason]++
}

// Waiting is an app's requests that are with a backend.
type Waiting struct {
	InFlight int
	// Since is when the oldest that has no answer yet came, or zero.
	Since time.Time
}

// Fill adds the counts to an app's status, and returns what its requests say of it: Hanging, Failing or Serving.
func (b *Book) Fill(s *exposure.AppStatus, waiting Waiting, now time.Time) exposure.State {
	a := b.find(s.App)
	if a == nil {
		a = new(App)
	}
	s.Requests, s.Errors, s.Abandoned, s.InFlight = a.requests.Load(), a.errors.Load(), a.abandoned.Load(), waiting.InFlight
	s.OpenFlows, s.Flows, s.BytesToBackend, s.BytesToClient = a.openFlows.Load(), a.flows.Load(), a.toBackend.Load(), a.toClient.Load()
	s.LatencySeconds = time.Duration(a.latency.Load()).Seconds()
	a.mu.Lock()
	s.Refusals = maps.Clone(a.refusals)
	a.mu.Unlock()
	var silence time.Duration
	if !waiting.Since.IsZero() {
		s.WaitSeconds = now.Sub(waiting.Since).Seconds()
		silence = min(now.Sub(waiting.Since), now.Sub(epoch)-time.Duration(a.answeredAt.Load()))
	}
	switch {
	case silence >= hangsAfter || a.stalls.Load() >= mostStalls:
		return exposure.Hanging
	case a.isFailing.Load():
		return exposure.Failing
	}
	return exposure.Serving
}
