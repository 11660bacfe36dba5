package dnat

import (
	"context"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// linger is how long a TCP flow that is over may still repeat its last packets.
	linger = 3 * time.Second
	// prolongAfter is well within the 30 s for which conntrack keeps a short UDP exchange.
	prolongAfter = 15 * time.Second
)

// visit calls do for each flow, and then sends what that has forged.
func (t *table) visit(do func(*flow) []segment) (sent bool) {
	var out []segment
	t.lock()
	for _, f := range t.flows {
		contain.Run(func() { out = append(out, do(f)...) }, func() { t.remove(f, nil) })
	}
	t.unlock()
	t.send(out)
	return len(out) > 0
}

// send may wait for the tunnel, so the lock must not be held.
func (t *table) send(segments []segment) {
	for _, s := range segments {
		if s.to == server {
			_, _ = t.device.Kernel.Write([][]byte{s.data}, netdev.Headroom) // like any packet, it may be lost
		}
	}
	for _, s := range segments {
		if s.to == client {
			t.device.ToPeer(s.data[netdev.Headroom:])
		}
	}
}

func (t *table) reset(f *flow, failure error) (out []segment) {
	if !f.udp && f.ticket != nil {
		out = f.resets()
	}
	t.remove(f, failure)
	return out
}

func (t *table) end(f *flow) {
	var out []segment
	t.lock()
	contain.Run(func() { out = t.reset(f, nil) }, func() { t.remove(f, nil) })
	t.unlock()
	t.send(out)
}

// endAll reports whether there was anything to reset. No flow opens after it.
func (t *table) endAll() bool {
	t.mu.Lock()
	t.ended = true
	t.mu.Unlock()
	return t.visit(func(f *flow) []segment { return t.reset(f, nil) })
}

// review ends the UDP sessions that are no longer the kernel's.
func (t *table) review() {
	t.visit(func(f *flow) []segment {
		if f.udp && len(t.route(func(p *exposure.Plan) exposure.Verdict { return p.Lookup(exposure.UDP, f.Flow) }, f.Flow).targets) == 0 {
			t.remove(f, nil)
		}
		return nil
	})
}

func (t *table) activeSessions() (work []exposure.Work) {
	t.visit(func(f *flow) []segment {
		if f.udp && f.idleFor(t.now) < exposure.DatagramsRest {
			work = append(work, exposure.Work{Kind: exposure.Datagrams, Began: t.epoch.Add(f.since)})
		}
		return nil
	})
	return work
}

func (t *table) keepSwept(ctx context.Context) {
	o := t.opts
	interval := min(time.Second, o.PeerTimeout/10, o.DialTimeout/2, o.UDPIdleTimeout/2)
	for probed := time.Now(); retry.Sleep(ctx, interval, nil); {
		probing := time.Since(probed) >= o.PeerTimeout/10
		if probing {
			probed = time.Now()
		}
		t.visit(func(f *flow) []segment { return t.sweep(f, probing) })
		if t.sawDatagrams() {
			t.prolongQuietSessions()
		}
	}
}

// sweep applies the relay's timeouts.
func (t *table) sweep(f *flow, probing bool) (out []segment) {
	switch {
	case f.udp && f.idleFor(t.now) >= t.opts.UDPIdleTimeout, f.ticket == nil && t.now-f.since >= linger:
		t.remove(f, nil)
	case f.dialling() && t.now-f.since >= t.opts.DialTimeout:
		t.opts.OnDialFailure(f.target)
		return t.reset(f, os.ErrDeadlineExceeded)
	case f.udp || f.ticket == nil || f.dialling():
	default:
		if probing {
			out = t.probeSides(f)
		}
		if len(out) == 0 && f.ticket != nil && t.draining.Load() {
			out = t.hurry(f)
		}
	}
	return out
}

// prolongQuietSessions has conntrack keep each UDP session for as long as the table does.
// Each datagram sets the entry's timer back to the host's own, which may be shorter.
func (t *table) prolongQuietSessions() {
	left := map[exposure.Flow]time.Duration{}
	t.visit(func(f *flow) []segment {
		if f.udp && !f.prolonged && f.idleFor(t.now) >= min(prolongAfter, t.opts.UDPIdleTimeout/8) {
			f.prolonged = true
			left[f.Flow] = t.opts.UDPIdleTimeout - f.idleFor(t.now)
		}
		return nil
	})
	if err := prolongSessions(left); err != nil {
		t.opts.Logger.Debug("conntrack may forget quiet UDP sessions early", zap.Error(err))
	}
}
