package tally

import (
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestWhatRequestsSayOfAnApp(t *testing.T) {
	now := time.Now()
	thrice := func(outcome Outcome, latency time.Duration) func(*App) {
		return func(a *App) {
			for range 3 {
				a.Ended(outcome, latency)
			}
		}
	}
	answered := func(latency time.Duration, isError bool) func(*App) {
		return func(a *App) { a.Heard(now.Add(-latency), latency, isError) }
	}
	for name, c := range map[string]struct {
		before []func(*App)
		// later is when it is asked. With waits, a request has waited since now.
		later time.Duration
		waits bool
		want  exposure.State
	}{
		"a request that waits":         {nil, 11 * time.Second, true, exposure.Hanging},
		"a second long poll":           {[]func(*App){answered(time.Minute, false)}, 90 * time.Second, true, exposure.Serving},
		"a long poll that is overdue":  {[]func(*App){answered(time.Minute, false)}, 3 * time.Minute, true, exposure.Hanging},
		"clients that give up":         {[]func(*App){thrice(Abandoned, time.Second)}, time.Minute, false, exposure.Hanging},
		"the same, long ago":           {[]func(*App){thrice(Abandoned, time.Second)}, time.Hour, false, exposure.Serving},
		"the same, and then an answer": {[]func(*App){thrice(Abandoned, time.Second), answered(0, false)}, 0, false, exposure.Serving},
		"clients that leave at once":   {[]func(*App){thrice(Abandoned, time.Millisecond)}, 0, false, exposure.Serving},
		"uploads that are broken off":  {[]func(*App){thrice(BrokenOff, time.Minute)}, 0, false, exposure.Serving},
		"an error, long ago":           {[]func(*App){answered(0, true)}, time.Hour, false, exposure.Failing},
		"an error, and then an answer": {[]func(*App){answered(0, true), answered(0, false)}, 0, false, exposure.Serving},
	} {
		var book Book
		for _, step := range c.before {
			step(book.Of("app"))
		}
		var waiting Waiting
		if c.waits {
			waiting.Since = now
		}
		if got := book.Fill(&exposure.AppStatus{App: "app"}, waiting, now.Add(c.later)); got != c.want {
			t.Errorf("%s: %s, want %s", name, got, c.want)
		}
	}
}

func TestAnAppIsDroppedOnceItIsMissedTwice(t *testing.T) {
	var book Book
	app := book.Of("app")
	book.Keep(nil)
	book.Keep(map[string]bool{"app": true})
	book.Keep(nil)
	if book.find("app") != app {
		t.Error("it is dropped too soon")
	}
	book.Keep(nil)
	if book.find("app") != nil {
		t.Error("it is kept")
	}
}
