package dataplane

import (
	"net/netip"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// udpFlow is the room and the idle time of a session, whichever side has opened it.
type udpFlow struct {
	tuple
	engine *Engine
	peer   netip.Addr   // whose limits it counts against
	route  *stack.Route // to the tuple's source
	active atomic.Int64 // when it last carried a datagram, by the clock
	expiry *time.Timer  // nil unless it is open; guarded by Engine.mu
}

func (f *udpFlow) isOpenLocked() bool     { return f.expiry != nil }
func (f *udpFlow) touch()                 { f.active.Store(int64(clock())) }
func (f *udpFlow) idleFor() time.Duration { return clock() - time.Duration(f.active.Load()) }

// takeLocked takes room and a route, or neither.
func (f *udpFlow) takeLocked() refusal {
	e := f.engine
	if why := e.quotas.sessions.takeWith(f.peer, e.memory, sessionCost); why != admitted {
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
	f.engine.memory.Leave(sessionCost)
	f.engine.quotas.sessions.release(f.peer)
}

// openLocked counts the flow, and has its owner end it once it is idle.
func (f *udpFlow) openLocked(owner interface{ endLocked() }) {
	e := f.engine
	e.metrics.udp.total.Inc()
	e.metrics.udp.open.Inc()
	f.touch()
	f.expiry = time.AfterFunc(e.limits.UDPIdleTimeout, contain.Func(func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if left := e.limits.UDPIdleTimeout - f.idleFor(); left > 0 && f.isOpenLocked() {
			f.expiry.Reset(left)
			return
		}
		owner.endLocked()
	}, nil))
}

// closeLocked undoes openLocked and takeLocked.
func (f *udpFlow) closeLocked() {
	f.expiry.Stop()
	f.expiry = nil
	f.engine.metrics.udp.open.Dec()
	f.vacateLocked()
}
