package dataplane

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"
)

func TestPagesMatchASlice(t *testing.T) {
	stream := randomBytes(4 << 20)
	rapid.Check(t, func(t *rapid.T) {
		var p pages
		released := 0
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				size := rapid.SampledFrom([]int{0, 1, 16, pageSize - 1, pageSize, 3*pageSize + 7}).Draw(t, "size")
				p.add(stream[p.end:][:size])
			},
			"release": func(t *rapid.T) {
				released = rapid.IntRange(released, int(p.end)).Draw(t, "offset")
				p.release(int64(released))
			},
			"": func(t *rapid.T) {
				got := make([]byte, int(p.end)-released)
				p.copyTo(got, int64(released))
				if !bytes.Equal(got, stream[released:p.end]) || p.memory() >= len(got)+2*pageSize {
					t.Fatalf("%d bytes are wrong, or take %d", len(got), p.memory())
				}
			},
		})
	})
}
