package upstream

import (
	"slices"
	"sync"
	"sync/atomic"
)

// stock serves all nodes of the process.
var stock bufferStock

// bufferStock makes packet buffers, and keeps those that WireGuard's pools have dropped.
type bufferStock struct {
	// count is how many exist, in use or not.
	count atomic.Int64

	mu   sync.Mutex
	free []*packetBuffer
}

// BufferMemory returns how many bytes of the heap are packet buffers. The collector counts
// them in full, though only the pages that a packet has touched are resident.
func BufferMemory() int64 { return stock.count.Load() * int64(len(packetBuffer{})) }

func (s *bufferStock) take() *packetBuffer {
	buf := s.takeFree()
	if buf == nil {
		buf = new(packetBuffer)
		releasePages(buf[:])
		s.count.Add(1)
	}
	return buf
}

func (s *bufferStock) takeFree() (buf *packetBuffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.free) - 1; last >= 0 {
		buf = s.free[last]
		s.free = slices.Delete(s.free, last, last+1)
	}
	return buf
}

// keep leaves buf to the collector if there are most already.
func (s *bufferStock) keep(buf *packetBuffer, most int) (kept bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.free) >= most {
		s.count.Add(-1)
		return false
	}
	s.free = append(s.free, buf)
	return true
}
