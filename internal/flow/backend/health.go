package backend

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// avoidFor is how long an endpoint that failed is tried after the others.
	avoidFor = 10 * time.Second
	// downFor is how long it counts as down, if nothing is heard of it again.
	downFor = time.Minute
	// maxDown bounds the table of such endpoints.
	maxDown = 4096
	// newsInterval spaces the news of changes, so that a backend which flaps cannot flood the log.
	newsInterval = time.Second
)

// ErrSilent is the failure of an endpoint that takes connections and answers nothing.
var ErrSilent = errors.New("it takes connections, but answers no request")

// Health remembers the endpoints that have failed. The zero value is ready to use.
type Health struct {
	// count spares the lock while all is well.
	count atomic.Int32

	mu   sync.Mutex
	down map[netip.AddrPort]failure
}

type failure struct {
	cause string
	at    time.Time
}

// Failed records why addr did not take a flow.
func (h *Health) Failed(addr netip.AddrPort, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.down == nil || len(h.down) >= maxDown {
		h.down = map[netip.AddrPort]failure{}
	}
	h.down[addr] = failure{causeOf(err), time.Now()}
	h.count.Store(int32(len(h.down)))
}

// causeOf leaves out whatever differs from one failure to the next, such as a source port.
func causeOf(err error) string {
	if os.IsTimeout(err) || errors.Is(err, context.DeadlineExceeded) {
		return "timed out"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return "its certificate has expired, or is not valid yet"
	}
	return fmt.Sprintf("%.200s", err)
}

// Answered undoes Failed.
func (h *Health) Answered(addr netip.AddrPort) {
	if h.count.Load() == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.down, addr)
	h.count.Store(int32(len(h.down)))
}

// Avoided reports whether addr has failed lately.
func (h *Health) Avoided(addr netip.AddrPort) bool {
	if h.count.Load() == 0 {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	last, failed := h.down[addr]
	return failed && time.Since(last.at) < avoidFor
}

// Follow calls changed with the cause for each endpoint that is down, whenever those
// differ, until ctx ends.
func (h *Health) Follow(ctx context.Context, changed func(map[netip.AddrPort]string)) {
	var last map[netip.AddrPort]string
	for retry.Sleep(ctx, newsInterval, nil) {
		now := h.causes()
		if !maps.Equal(now, last) {
			changed(now)
		}
		last = now
	}
}

func (h *Health) causes() map[netip.AddrPort]string {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.down, func(_ netip.AddrPort, f failure) bool { return time.Since(f.at) > downFor })
	h.count.Store(int32(len(h.down)))
	causes := make(map[netip.AddrPort]string, len(h.down))
	for addr, f := range h.down {
		causes[addr] = f.cause
	}
	return causes
}
