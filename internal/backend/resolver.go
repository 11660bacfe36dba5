package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	lookupTimeout = 10 * time.Second
	// minInterval spaces the lookups of a name that fails or whose address does.
	minInterval = time.Second
	maxLookups  = 16
)

// LookupFunc returns the addresses of a name.
type LookupFunc func(ctx context.Context, name string) ([]netip.Addr, error)

// SystemLookup asks the system's resolver.
func SystemLookup(ctx context.Context, name string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

// Resolver keeps a set of names resolved. Each name has its own goroutine, so
// one that times out delays no other.
type Resolver struct {
	lookup   LookupFunc
	interval time.Duration
	changed  func()
	slots    chan struct{}
	wg       sync.WaitGroup

	mu    sync.Mutex
	names map[string]*watch
}

type watch struct {
	stop   context.CancelFunc
	again  chan struct{}
	answer *exposure.Answer // guarded by Resolver.mu; nil before the first lookup ends
}

// NewResolver returns a Resolver that repeats each lookup every interval and
// calls changed, which must not block, when an answer differs from the last.
func NewResolver(lookup LookupFunc, interval time.Duration, changed func()) *Resolver {
	return &Resolver{
		lookup: lookup, interval: interval, changed: changed,
		slots: make(chan struct{}, maxLookups), names: map[string]*watch{},
	}
}

// Answers makes the sorted names the watched set, and returns what is known of
// them so far.
func (r *Resolver) Answers(names []string) map[string]exposure.Answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, w := range r.names {
		if _, wanted := slices.BinarySearch(names, name); !wanted {
			w.stop()
			delete(r.names, name)
		}
	}
	answers := map[string]exposure.Answer{}
	for _, name := range names {
		switch w := r.names[name]; {
		case w == nil:
			ctx, stop := context.WithCancel(context.Background())
			w = &watch{stop: stop, again: make(chan struct{}, 1)}
			r.names[name] = w
			r.wg.Go(func() { r.follow(ctx, name, w) })
		case w.answer != nil:
			answers[name] = *w.answer
		}
	}
	return answers
}

// Suspect looks up again, soon, the names that gave addr.
func (r *Resolver) Suspect(addr netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range r.names {
		if w.answer != nil && slices.Contains(w.answer.Addrs, addr.Addr()) {
			retry.Wake(w.again)
		}
	}
}

// Close stops every lookup and waits for them.
func (r *Resolver) Close() {
	r.Answers(nil)
	r.wg.Wait()
}

func (r *Resolver) follow(ctx context.Context, name string, w *watch) {
	soon := min(minInterval, r.interval)
	backoff := retry.Backoff{Min: soon, Max: r.interval}
	var last *exposure.Answer
	for {
		answer := r.resolve(ctx, name, last)
		if ctx.Err() != nil {
			return
		}
		if last == nil || last.Err != answer.Err || !slices.Equal(last.Addrs, answer.Addrs) {
			last = answer
			r.mu.Lock()
			w.answer = answer
			r.mu.Unlock()
			r.changed()
		}
		wait := r.interval
		if answer.Err == "" {
			backoff.Reset()
		} else {
			wait = backoff.Next()
		}
		if !retry.Sleep(ctx, soon, nil) || !retry.Sleep(ctx, wait-soon, w.again) {
			return
		}
	}
}

// resolve keeps the last addresses while DNS is merely failing. A name that is
// gone loses them, because they may be given to something else.
func (r *Resolver) resolve(ctx context.Context, name string, last *exposure.Answer) *exposure.Answer {
	select {
	case r.slots <- struct{}{}:
		defer func() { <-r.slots }()
	case <-ctx.Done():
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addrs, err := r.lookup(ctx, name)
	if err == nil {
		for i := range addrs {
			addrs[i] = addrs[i].Unmap()
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		return &exposure.Answer{Addrs: slices.Compact(addrs)}
	}
	// The resolver's own text holds a source port, which would make each
	// failure look like a new one.
	answer := &exposure.Answer{Err: "the DNS server gave no usable answer"}
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok && dnsErr.IsNotFound {
		answer.Err = "no such host"
	} else if last != nil {
		answer.Addrs = last.Addrs
	}
	return answer
}
