package absence

import (
	"testing"
	"time"
)

func TestOnlyCertainRunningTimeCounts(t *testing.T) {
	const limit = 24 * time.Hour
	now, ledger := time.Now(), New(limit, nil)
	missing, doubted := map[string]bool{"a": true}, map[string]bool{"a": false}
	run := func(span time.Duration, view map[string]bool) {
		ledger.Review(now, view)
		for range span / time.Minute {
			now = now.Add(time.Minute)
			ledger.Review(now, view)
		}
	}
	want := func(after string, left time.Duration, due bool) {
		t.Helper()
		if ledger.Left("a") != left || ledger.Due("a") != due {
			t.Fatalf("after %s, %v is left and due is %t; want %v and %t", after, ledger.Left("a"), ledger.Due("a"), left, due)
		}
	}
	run(time.Hour, missing)
	want("an hour", 23*time.Hour, false)
	run(2*limit, doubted)
	want("days of doubt", 23*time.Hour, false)
	now, ledger = now.Add(2*limit), New(limit, ledger.Saved())
	run(0, missing)
	want("a long stop", 23*time.Hour, false)
	now = now.Add(-2 * limit)
	run(0, missing)
	want("the clock is set back", 23*time.Hour, false)
	now = now.Add(10 * limit)
	run(0, missing)
	want("a long freeze", 23*time.Hour-2*time.Minute, false)
	run(0, nil)
	run(limit-time.Minute, missing)
	want("a short return", time.Minute, false)
	run(time.Minute, missing)
	want("the whole time", 0, true)
	run(0, doubted)
	want("a doubt at the end", 0, false)
}
