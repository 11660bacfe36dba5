package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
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
	// staleFor is how long addresses outlast their last good answer.
	staleFor = 5 * time.Minute
)

// LookupFunc returns the addresses that a name has in one family, "ip4" or "ip6".
type LookupFunc func(ctx context.Context, family, name string) ([]netip.Addr, error)

// SystemLookup asks the system's resolver. It is strict, so that a server that
// fails for one search domain is not taken to have said "no such host".
func SystemLookup(ctx context.Context, family, name string) ([]netip.Addr, error) {
	return (&net.Resolver{StrictErrors: true}).LookupNetIP(ctx, family, name)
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

// Follow makes the sorted names the watched set.
func (r *Resolver) Follow(names []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, w := range r.names {
		if _, wanted := slices.BinarySearch(names, name); !wanted {
			w.stop()
			delete(r.names, name)
		}
	}
	for _, name := range names {
		if r.names[name] == nil {
			ctx, stop := context.WithCancel(context.Background())
			w := &watch{stop: stop, again: make(chan struct{}, 1)}
			r.names[name] = w
			r.wg.Go(func() { r.follow(ctx, name, w) })
		}
	}
}

// Answers returns what is known so far of those among names that are watched.
func (r *Resolver) Answers(names []string) map[string]exposure.Answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	answers := map[string]exposure.Answer{}
	for _, name := range names {
		if w := r.names[name]; w != nil && w.answer != nil {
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

// Reload looks up every name again, soon.
func (r *Resolver) Reload() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range r.names {
		retry.Wake(w.again)
	}
}

// Close stops every lookup and waits for them.
func (r *Resolver) Close() {
	r.Follow(nil)
	r.wg.Wait()
}

func (r *Resolver) follow(ctx context.Context, name string, w *watch) {
	soon := min(minInterval, r.interval)
	backoff := retry.Backoff{Min: soon, Max: r.interval}
	var last *exposure.Answer
	v4, v6 := family{network: "ip4"}, family{network: "ip6"}
	for {
		answer := r.resolve(ctx, name, &v4, &v6)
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

// resolve asks for both families, and returns nil if ctx ends first.
func (r *Resolver) resolve(ctx context.Context, name string, v4, v6 *family) *exposure.Answer {
	select {
	case r.slots <- struct{}{}:
		defer func() { <-r.slots }()
	case <-ctx.Done():
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	// Asked together, a failure of one family would hide behind the other's answer.
	var other sync.WaitGroup
	other.Go(func() { v6.refresh(ctx, r.lookup, name) })
	v4.refresh(ctx, r.lookup, name)
	other.Wait()

	answer := &exposure.Answer{Addrs: slices.Concat(v4.addrs, v6.addrs)}
	slices.SortFunc(answer.Addrs, netip.Addr.Compare)
	answer.Addrs = slices.Compact(answer.Addrs)
	// The resolver's own text holds a source port, which would make each failure
	// look like a new one. Some servers fail for every AAAA query; that is no news.
	if v4.stale() || v6.stale() || len(answer.Addrs) == 0 && (v4.failed || v6.failed) {
		answer.Err = "the DNS server gave no usable answer"
	} else if len(answer.Addrs) == 0 {
		answer.Err = "no such host"
	}
	return answer
}

// family is what is known of a name's addresses of one kind.
type family struct {
	network  string
	addrs    []netip.Addr
	answered time.Time
	failed   bool
}

func (f *family) stale() bool { return f.failed && len(f.addrs) > 0 }

// refresh keeps the last addresses for a while if DNS is merely failing. A name that may be
// gone loses them, because they may be given to something else.
func (f *family) refresh(ctx context.Context, lookup LookupFunc, name string) {
	addrs, err := lookup(ctx, f.network, name)
	dnsErr, ok := errors.AsType[*net.DNSError](err)
	f.failed = ok && !dnsErr.IsNotFound
	if f.failed {
		if time.Since(f.answered) >= staleFor || isOneLabel(name) && isAnswer(dnsErr) {
			f.addrs = nil
		}
		return
	}
	f.addrs, f.answered = nil, time.Now()
	for _, addr := range addrs {
		if addr.Unmap().Is4() == (f.network == "ip4") {
			f.addrs = append(f.addrs, addr.Unmap())
		}
	}
}

// isOneLabel is true of a container's name. Docker passes on the query for one that has
// stopped, and answers with whatever failure that meets.
func isOneLabel(name string) bool { return !strings.Contains(strings.TrimSuffix(name, "."), ".") }

// isAnswer tells a server's SERVFAIL, REFUSED or referral from a server that was not reached.
// Package net has only the text for that.
func isAnswer(err *net.DNSError) bool {
	return err.Err == "server misbehaving" || err.Err == "lame referral"
}
