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
	"syscall"
	"time"

	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// avoidFor is how long an endpoint that failed is tried after the others.
	avoidFor = 10 * time.Second
	// downFor is how long an address that is no backend's, such as a routed one, counts as down. upFor is the same for one that has answered.
	downFor, upFor = time.Minute, 5 * time.Second
	// maxOthers bounds each table of such addresses.
	maxOthers = 4096
	// newsInterval spaces the news of changes, so that a backend which flaps cannot flood the log.
	newsInterval = time.Second
)

// ErrSilent is the failure of an endpoint that takes connections and answers nothing.
var ErrSilent = errors.New("it takes connections, but answers no request")

// Health remembers what was last heard of each backend's address. A failure stands until a success. The zero value is ready to use.
type Health struct {
	mu       sync.RWMutex
	down     map[netip.AddrPort]failure
	answered map[netip.AddrPort]time.Time
	// backends are those of the Plans. One with port 0 stands for a host of which every port is forwarded.
	backends map[netip.AddrPort]bool
}

type failure struct {
	cause string
	at    time.Time
}

func wholeHost(addr netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(addr.Addr(), 0) }

// hasRoomLocked always finds some for a backend.
func (h *Health) hasRoomLocked(addr netip.AddrPort, taken int) bool {
	return h.backends[addr] || taken < len(h.backends)+maxOthers
}

// Failed records why addr did not take a flow.
func (h *Health) Failed(addr netip.AddrPort, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	failed := failure{causeOf(err), time.Now()}
	if h.hasRoomLocked(addr, len(h.down)) {
		mak.Set(&h.down, addr, failed)
	}
	if h.backends[wholeHost(addr)] && errors.Is(err, syscall.EHOSTUNREACH) { // anything less may be of one port only
		mak.Set(&h.down, wholeHost(addr), failed)
	}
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
	if h.isKnownToBeUp(addr) {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, addr := range []netip.AddrPort{addr, wholeHost(addr)} {
		delete(h.down, addr)
		if h.hasRoomLocked(addr, len(h.answered)) {
			mak.Set(&h.answered, addr, time.Now())
		}
	}
}

func (h *Health) isKnownToBeUp(addr netip.AddrPort) bool {
	h.mu.RLock()
	defer h.mu.RUnlock()
	_, hasAnswered := h.answered[addr]
	return hasAnswered && (len(h.down) == 0 || h.down[addr].cause == "" && h.down[wholeHost(addr)].cause == "")
}

// Avoided reports whether addr has failed lately.
func (h *Health) Avoided(addr netip.AddrPort) bool {
	h.mu.RLock()
	defer h.mu.RUnlock()
	last, failed := h.down[addr]
	return failed && time.Since(last.at) < avoidFor
}

// HaveAnswered returns the addresses that have ever taken a flow or a request.
func (h *Health) HaveAnswered() map[netip.AddrPort]bool {
	h.mu.RLock()
	defer h.mu.RUnlock()
	answered := make(map[netip.AddrPort]bool, len(h.answered))
	for addr := range h.answered {
		answered[addr] = true
	}
	return answered
}

// Follow calls changed with the cause for each endpoint that is down, whenever those
// differ, until ctx ends. backends returns the addresses of the Plans.
func (h *Health) Follow(ctx context.Context, backends func() map[netip.AddrPort]bool, changed func(map[netip.AddrPort]string)) {
	var last map[netip.AddrPort]string
	for retry.Sleep(ctx, newsInterval, nil) {
		now := h.review(backends(), time.Now())
		if !maps.Equal(now, last) {
			changed(now)
		}
		last = now
	}
}

// review forgets at once an address that is a backend's no longer, since another may be given it. It returns the causes.
func (h *Health) review(backends map[netip.AddrPort]bool, now time.Time) map[netip.AddrPort]string {
	h.mu.Lock()
	defer h.mu.Unlock()
	isSpent := func(addr netip.AddrPort, age, longest time.Duration) bool {
		return !backends[addr] && (h.backends[addr] || age > longest)
	}
	maps.DeleteFunc(h.down, func(addr netip.AddrPort, f failure) bool { return isSpent(addr, now.Sub(f.at), downFor) })
	maps.DeleteFunc(h.answered, func(addr netip.AddrPort, at time.Time) bool { return isSpent(addr, now.Sub(at), upFor) })
	h.backends = backends
	causes := make(map[netip.AddrPort]string, len(h.down))
	for addr, f := range h.down {
		causes[addr] = f.cause
	}
	return causes
}
