package memory

import (
	"testing"
	"time"
)

func TestGarbageFollowsWhatIsResident(t *testing.T) {
	const mb = 1 << 20
	for _, c := range []struct {
		gogc          int
		live, buffers int64
		want          int
	}{{100, 0, 0, 100}, {100, 1050 * mb, 1000 * mb, 4}, {200, 1050 * mb, 1000 * mb, 9}, {100, 9000 * mb, 8990 * mb, 1}, {100, 2000 * mb, 1000 * mb, 25}} {
		if got := percentFor(c.gogc, c.live, c.buffers, 0); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
	for grown, want := range map[int64]int{-80 * mb: 4, 80 * mb: 19, 1000 * mb: 42} {
		if got := percentFor(100, 1050*mb, 1000*mb, grown); got != want {
			t.Errorf("with %d MB of new buffers: got %d, want %d", grown/mb, got, want)
		}
	}
}

func TestOneNodesGarbageGrowsWithHalfItsHeap(t *testing.T) {
	const mb = 1 << 20
	for live, want := range map[int64]int{0: 100, 40 * mb: 100, 80 * mb: 50, 1040 * mb: 48} {
		if got := percentAlone(100, live, 40*mb); got != want {
			t.Errorf("%d MB: %d%%, want %d%%", live/mb, got, want)
		}
	}
}

func TestOnlyAnIdleProcessGivesItsGarbageBack(t *testing.T) {
	const mb = 1 << 20
	for _, c := range []struct {
		name                string
		perSecond, resident int64
		want                int
	}{
		{"asleep", 0, 20 * mb, 0},
		{"idle", mb / 4, 20 * mb, 5},
		{"idle, with a large heap", mb / 4, 100 * mb, 1},
		{"busy", 10 * mb, 20 * mb, 0},
	} {
		var i idleness
		began, got := time.Now(), 0
		for second := range int64(101) {
			if i.isTimeToGiveBack(began.Add(time.Duration(second)*time.Second), second*c.perSecond, c.resident) {
				got++
			}
		}
		if got != c.want {
			t.Errorf("%s: %d times in 100 s, want %d", c.name, got, c.want)
		}
	}
}
