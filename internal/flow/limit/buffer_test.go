package limit

import (
	"bufio"
	"bytes"
	"testing"
)

// A bufio.Reader of the small buffer's size keeps a few bytes back from a read that is a little shorter.
func TestACopyBufferGrowsBehindABufferedReader(t *testing.T) {
	const size, framing = 1 << 20, 10
	source := bufio.NewReaderSize(bytes.NewReader(make([]byte, size)), SmallBuffer)
	buf := Unlimited().CopyBuffer()
	defer buf.Close()
	reads := 0
	for n := 1; n > 0; reads++ {
		n, _ = source.Read(buf.Bytes()[framing:]) // its only error is the end
		buf.Follow(n)
	}
	if most := size/largeBuffer + 5; reads > most {
		t.Errorf("it took %d reads, want at most %d", reads, most)
	}
	buf.Follow(1)
	if len(buf.Bytes()) != SmallBuffer {
		t.Errorf("a quiet stream keeps %d bytes", len(buf.Bytes()))
	}
}
