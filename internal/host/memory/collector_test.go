package memory

import (
	"testing"
)

func TestGarbageFollowsWhatIsResident(t *testing.T) {
	const mb = 1 << 20
	for _, c := range []struct {
		gogc          int
		live, buffers int64
		want          int
	}{{100, 0, 0, 100}, {100, 1050 * mb, 1000 * mb, 4}, {200, 1050 * mb, 1000 * mb, 9}, {100, 9000 * mb, 8990 * mb, 1}, {100, 2000 * mb, 1000 * mb, 25}} {
		if got := percentFor(c.gogc, c.live, c.buffers); got != c.want {
			t.Errorf("%+v: got %d", c, got)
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
