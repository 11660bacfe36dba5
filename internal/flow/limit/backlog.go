package limit

import (
	"io"
	"sync"
)

// Backlog is a queue that someone else keeps, such as an HTTP/2 window. It is empty while
// its readers wait for data, so it is charged only while one of them is busy elsewhere.
type Backlog struct {
	mu     sync.Mutex
	size   int
	busy   int
	charge Allowance
}

// Backlog returns one that is not charged yet.
func (b *Budget) Backlog(size int) *Backlog {
	return &Backlog{size: size, charge: b.Open(0, 0)}
}

// Add counts readers that have become busy, or with a negative number, free again.
func (b *Backlog) Add(readers int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.busy += readers
	b.charge.Set(min(b.busy, 1) * b.size)
}

// BacklogReader reads from a Backlog. A sender is taken to fill that only once it has sent some.
type BacklogReader struct {
	io.ReadCloser
	backlog *Backlog

	mu         sync.Mutex
	total      int64
	busy, over bool
}

func (r *BacklogReader) Read(p []byte) (int, error) {
	r.mark(0, false)
	n, err := r.ReadCloser.Read(p)
	r.mark(n, err == nil)
	return n, err
}

func (r *BacklogReader) mark(read int, busy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.total += int64(read)
	busy = busy && !r.over && r.total >= SmallBuffer
	if busy && !r.busy {
		r.backlog.Add(1)
	} else if r.busy && !busy {
		r.backlog.Add(-1)
	}
	r.busy = busy
}

// Release ends the charge, and leaves the source open.
func (r *BacklogReader) Release() {
	r.mu.Lock()
	r.over = true
	r.mu.Unlock()
	r.mark(0, false)
}

func (r *BacklogReader) Close() error {
	r.Release()
	return r.ReadCloser.Close()
}

// Reader returns source, as a reader of the Backlog.
func (b *Backlog) Reader(source io.ReadCloser) *BacklogReader {
	return &BacklogReader{ReadCloser: source, backlog: b}
}
