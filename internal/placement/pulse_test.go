package placement

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAStandstillShowsAtOnceAndForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p pulse
		if p.hasJustResumed() {
			t.Error("a start counts as a standstill")
		}
		time.Sleep(LostAfter - RenewEvery)
		if !p.hasJustResumed() {
			t.Error("a standstill that can lose the apps does not show")
		}
		go p.run(t.Context())
		time.Sleep(wakingTakes)
		if p.hasJustResumed() {
			t.Error("it shows for too long")
		}
	})
}

func TestAPodThatOnlyLacksTheAPIServerIsNotWaking(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := settled(t, 3, 2, 1)
		var tenure *Tenure
		pod := w.living()[0]
		w.do(func() { tenure, w.isAway = pod.runs["app0"], true })
		time.Sleep(time.Minute)
		if !tenure.IsUnsure() || tenure.IsWaking() {
			t.Errorf("unsure: %t, waking: %t", tenure.IsUnsure(), tenure.IsWaking())
		}
	})
}
