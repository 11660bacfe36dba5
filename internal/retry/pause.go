package retry

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"
)

// calmAfter is how long after a pause a refusal no longer counts as one more in a row.
const calmAfter = 2 * time.Minute

// Limits say how long a server's refusals may hold its callers back.
type Limits struct {
	// Server names it in an error.
	Server string
	// Default stands in for a Retry-After that is missing, unreadable or in the past.
	Default time.Duration
	// Growth bounds the pause that refusals in a row build up, whatever they ask for. Max bounds every pause.
	Growth, Max time.Duration
}

// Pause holds back every caller of one server, once that has answered 429 or 503.
type Pause struct {
	limits Limits

	mu     sync.Mutex
	status int
	until  time.Time
	least  Backoff
}

// NewPause returns one that holds nobody back yet.
func NewPause(limits Limits) *Pause {
	return &Pause{limits: limits, least: Backoff{Min: time.Second, Max: limits.Growth}}
}

// PausedError says that a server is not to be asked for now.
type PausedError struct {
	Server string
	Status int
	Until  time.Time
	// Left is how long that was, when the error was made.
	Left time.Duration
}

func (e PausedError) Error() string {
	return fmt.Sprintf("%s answered %d %s, and is left alone until %s", e.Server, e.Status, http.StatusText(e.Status), e.End())
}

// End is the first whole second after the pause, as users are shown it.
func (e PausedError) End() string { return e.Until.Add(time.Second - 1).UTC().Format(time.RFC3339) }

// Current returns the pause that is in force, if there is one.
func (p *Pause) Current() (_ PausedError, paused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	return p.asError(now), now.Before(p.until)
}

// Note begins or extends the pause if resp asks for one. It never shortens it.
func (p *Pause) Note(resp *http.Response) (_ PausedError, refused bool) {
	if resp.StatusCode != http.StatusTooManyRequests && resp.StatusCode != http.StatusServiceUnavailable {
		return PausedError{}, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	wait := p.limits.asked(resp.Header, now)
	if now.Sub(p.until) > calmAfter {
		p.least.Reset()
	}
	if !now.Before(p.until) { // otherwise its request was under way when the pause began
		wait = max(wait, p.least.Next())
	}
	if until := now.Add(wait); until.After(p.until) {
		p.status, p.until = resp.StatusCode, until
	}
	return p.asError(now), true
}

// WaitOut repeats call after each pause that it meets, for up to half a minute in all. It is for
// work that nothing else would repeat.
func WaitOut(ctx context.Context, call func() error) error {
	deadline := time.Now().Add(30 * time.Second)
	for {
		err := call()
		pause, paused := errors.AsType[PausedError](err)
		if !paused || pause.Until.After(deadline) || !Sleep(ctx, pause.Left, nil) {
			return err
		}
	}
}

func (p *Pause) asError(now time.Time) PausedError {
	return PausedError{Server: p.limits.Server, Status: p.status, Until: p.until, Left: p.until.Sub(now)}
}

// asked reads Retry-After. A date counts from the answer's own Date, since the two clocks may differ.
func (l Limits) asked(header http.Header, now time.Time) time.Duration {
	text := strings.TrimSpace(header.Get("Retry-After"))
	var wait time.Duration
	if seconds, err := strconv.ParseUint(text, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		wait = time.Duration(seconds) * time.Second
	} else if at, err := http.ParseTime(text); err == nil {
		if sent, err := http.ParseTime(header.Get("Date")); err == nil {
			now = sent
		}
		wait = at.Sub(now)
	}
	if wait <= 0 {
		return l.Default
	}
	return min(wait, l.Max)
}
