package dataplane

import (
	"testing"
	"time"
)

// download plays round trips on a path that only the buffer limits. The stack wakes a
// writer when half is free, so each carries three quarters of it.
func download(w *window, rtt time.Duration, trips int) (size int) {
	for range trips {
		w.written = (initialSendBuffer + w.grown) * 3 / 4
		size = w.resize(w.since+rtt, rtt)
	}
	return size
}

func TestWindowFollowsAPathThatGrowsLonger(t *testing.T) {
	for _, path := range [][2]int{{30, 110}, {1, 55}, {10, 300}} {
		before, after := time.Duration(path[0])*time.Millisecond, time.Duration(path[1])*time.Millisecond
		w := &window{all: new(traffic), rtt: before}
		download(w, before, 50)
		if size := download(w, after, 50); size != maxSendBuffer {
			t.Errorf("from %v to %v: the buffer ends at %d bytes", before, after, size)
		}
	}
}

func TestPausedReadersLeaveOthersTheirWindow(t *testing.T) {
	const rtt = 80 * time.Millisecond
	all := new(traffic)
	for range 200 {
		paused := &window{all: all, written: initialSendBuffer}
		paused.resize(time.Second, time.Millisecond)
		paused.begin()
	}
	if size := download(&window{all: all, rtt: rtt, since: time.Second}, rtt, 50); size != maxSendBuffer {
		t.Errorf("the buffer ends at %d bytes", size)
	}
}

func TestReadersThatPauseAtSpeedHoldABoundedSum(t *testing.T) {
	const rtt = 80 * time.Millisecond
	all, held := new(traffic), 0
	for i := range 200 {
		w := &window{all: all, rtt: rtt, since: time.Duration(i) * time.Minute}
		held += download(w, rtt, 50) - initialSendBuffer
		w.begin()
	}
	if held != mostHeld {
		t.Errorf("their buffers grew by %d bytes in all, want %d", held, mostHeld)
	}
}
