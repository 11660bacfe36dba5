package dataplane

import (
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// udpFlow is the room and the idle time of a session, whichever side has opened it.
type udpFlow struct {
	tuple
	engine *Engine
	owner  limit.Owner
	place  place
	began  time.Time
	tally  tally.Flow
	route  *stack.Route // to the tuple's source
	active atomic.Int64 // when it last carried a datagram, by the clock
	expiry *time.Timer  // nil unless it is open; guarded by Engine.mu
}

func (f *udpFlow) isOpenLocked() bool     { return f.expiry != nil }
func (f *udpFlow) touch()                 { f.active.Store(int64(clock())) }
func (f *udpFlow) idleFor() time.Duration { return clock() - time.Duration(f.active.Load()) }

// takeLocked takes room and a route, or neither.
func (f *udpFlow) takeLocked(holder limit.Holder) refusal {
	e := f.engine
	if why := e.quotas.sessions.takeWith(&f.place, f.owner, holder, e.memory, sessionCost); why != admitted {
		return why
	}
	var routed bool
	f.route, routed = e.routeTo(f.tuple)
	if !routed {
		f.vacateLocked()
		return refusedNoRoute
	}
	return admitted
}

// vacateLocked undoes takeLocked.
func (f *udpFlow) vacateLocked() {
	if f.route != nil {
		f.route.Release()
	}
	f.place.release()
}

// openLocked counts the flow, and has its session end it once it is idle.
func (f *udpFlow) openLocked(s ender) {
	e := f.engine
	e.metrics.udp.total.Inc()
	e.metrics.udp.open.Inc()
	f.began = time.Now()
	f.touch()
	f.expiry = time.AfterFunc(e.limits.UDPIdleTimeout, contain.Func(func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if left := e.limits.UDPIdleTimeout - f.idleFor(); left > 0 && f.isOpenLocked() {
			f.expiry.Reset(left)
			return
		}
		s.endLocked()
	}, nil))
}

// ender is the session that has a udpFlow.
type ender interface{ endLocked() }

// giveWay ends s. It counts as a refusal unless s was spent.
func (f *udpFlow) giveWay(s ender, spent bool) {
	e := f.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if f.isOpenLocked() && !spent {
		e.refuse(labelUDP, f.tuple, refusedGaveWay, nil)
	}
	s.endLocked()
}

// closeLocked undoes openLocked and takeLocked.
func (f *udpFlow) closeLocked() {
	f.expiry.Stop()
	f.expiry = nil
	f.engine.metrics.udp.open.Dec()
	f.tally.Close()
	f.vacateLocked()
}
