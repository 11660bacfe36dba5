package retry

import (
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

var limits = Limits{Server: "the server", Default: 5 * time.Second, Growth: time.Minute, Max: time.Hour}

func answer(status int, retryAfter string) http.Response {
	return http.Response{StatusCode: status, Header: http.Header{"Retry-After": {retryAfter}}}
}

func TestAPauseLastsAsLongAsAskedWithinItsBounds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in := func(d time.Duration) string { return time.Now().Add(d).UTC().Format(http.TimeFormat) }
		for header, want := range map[string]time.Duration{
			"90": 90 * time.Second, " 90 ": 90 * time.Second, in(time.Minute): time.Minute,
			"": limits.Default, "0": limits.Default, "-3": limits.Default, "1.5": limits.Default, "soon": limits.Default,
			in(-time.Hour): limits.Default, "86400": limits.Max, strings.Repeat("9", 40): limits.Max,
			"Fri, 31 Dec 9999 23:59:59 GMT": limits.Max,
		} {
			for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
				if got, refused := NewPause(limits).Note(new(answer(status, header))); !refused || got.Left != want {
					t.Errorf("%d with %q pauses for %v, want %v", status, header, got.Left, want)
				}
			}
		}
		skewed := answer(http.StatusTooManyRequests, in(-time.Hour))
		skewed.Header.Set("Date", in(-time.Hour-time.Minute))
		if got, _ := NewPause(limits).Note(&skewed); got.Left != time.Minute {
			t.Errorf("a server whose clock is behind pauses for %v", got.Left)
		}
		if _, refused := NewPause(limits).Note(new(answer(http.StatusOK, "90"))); refused {
			t.Error("a success begins a pause")
		}
	})
}

func TestAPauseIsNeverShortenedAndGrowsWithRefusalsInARow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPause(limits)
		_, _ = p.Note(new(answer(http.StatusTooManyRequests, "90")))
		last, _ := p.Note(new(answer(http.StatusServiceUnavailable, "1")))
		if want := "the server answered 429 Too Many Requests, and is left alone until 2000-01-01T00:01:30Z"; last.Error() != want {
			t.Errorf("got %q, want %q", last, want)
		}
		for range 10 {
			time.Sleep(last.Left)
			if _, paused := p.Current(); paused {
				t.Fatal("the pause outlasts its end")
			}
			last, _ = p.Note(new(answer(http.StatusTooManyRequests, "1")))
		}
		if last.Left < limits.Growth/2 || last.Left > limits.Growth {
			t.Errorf("ten refusals in a row pause for %v", last.Left)
		}
		time.Sleep(time.Hour)
		if got, _ := p.Note(new(answer(http.StatusTooManyRequests, "1"))); got.Left != time.Second {
			t.Errorf("after a calm hour, one refusal pauses for %v", got.Left)
		}
	})
}

func TestOnlyShortPausesAreWaitedOut(t *testing.T) {
	for header, wantCalls := range map[string]int{"20": 2, "40": 1} {
		synctest.Test(t, func(t *testing.T) {
			p, calls := NewPause(limits), 0
			err := WaitOut(t.Context(), func() error {
				if _, paused := p.Current(); paused {
					t.Error("a call came during the pause")
				}
				calls++
				pause, _ := p.Note(new(answer(http.StatusTooManyRequests, header)))
				return pause
			})
			if err == nil || calls != wantCalls {
				t.Errorf("with pauses of %s s there were %d calls, want %d: %v", header, calls, wantCalls, err)
			}
		})
	}
}
