package httpclient

import (
	"bytes"
	"io"
	"net"
	"testing"
)

func TestAGathererKeepsTheOrderOfSmallAndLargeWrites(t *testing.T) {
	near, far := net.Pipe()
	g := &gatherer{Conn: near}
	var want []byte
	var pieces [][]byte
	for i, size := range []int{9, 100, mostGathered, 1, 3 * mostGathered, 9, 5000, 5000, 9} {
		pieces = append(pieces, bytes.Repeat([]byte{byte(i)}, size))
		want = append(want, pieces[i]...)
	}
	go func() {
		for _, piece := range pieces {
			_, _ = g.Write(piece) // a failure shows in what is read
		}
	}()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(far, got); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the bytes differ: %v", err)
	}
}
