package limit

import (
	"sync"
	"time"
)

// AbandonAfter is how long a request may stand still once its client has finished or gone.
const AbandonAfter = 30 * time.Second

// Standstill times a request whose client has sent its FIN, and so may either wait for the
// answer or have gone. The zero value is ready to use.
type Standstill struct {
	mu       sync.Mutex
	since    time.Time
	progress int64
}

// Observe returns for how long progress has not changed. While the client holds the answer up, that is 0.
func (s *Standstill) Observe(now time.Time, progress int64, heldUp bool) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.since.IsZero() || progress != s.progress || heldUp {
		s.since, s.progress = now, progress
	}
	return now.Sub(s.since)
}
