package dataplane

import (
	"cmp"
	"errors"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// MinPeerTimeout is the least value of Limits.PeerTimeout.
const MinPeerTimeout = 2 * time.Second

// Limits bound what the engine holds. Every field must be positive.
type Limits struct {
	// Flows bounds TCP connections, from their first packet to their last.
	Flows, FlowsPerPeer int
	// UDPSessions bounds the pairs of UDP source and destination.
	UDPSessions, UDPSessionsPerPeer int
	// PendingDials bounds the flows that wait for a backend or for the end of
	// the client's handshake.
	PendingDials, PendingDialsPerPeer int

	// DialTimeout bounds each of those two waits.
	DialTimeout time.Duration
	// UDPIdleTimeout ends a session that carries nothing in either direction.
	UDPIdleTimeout time.Duration
	// PeerTimeout is about how long a client or backend may leave keep-alive
	// probes unanswered. A connection that is only idle stays open.
	PeerTimeout time.Duration
	// SleepTimeout, if it is longer, replaces PeerTimeout for a client, whose machine may
	// only be asleep. Past PeerTimeout its flows count as silent: they give way to new
	// ones, and a drain does not wait for them. It may be zero.
	SleepTimeout time.Duration
}

// DefaultLimits returns limits that let one peer take at most a quarter of each table.
func DefaultLimits() Limits {
	return Limits{
		Flows: 65536, FlowsPerPeer: 16384,
		UDPSessions: 16384, UDPSessionsPerPeer: 2048,
		PendingDials: 4096, PendingDialsPerPeer: 1024,
		DialTimeout: 10 * time.Second, UDPIdleTimeout: 2 * time.Minute, PeerTimeout: 2 * time.Minute,
	}
}

func (l Limits) validate() error {
	if min(l.Flows, l.FlowsPerPeer, l.UDPSessions, l.UDPSessionsPerPeer, l.PendingDials, l.PendingDialsPerPeer) <= 0 ||
		min(l.DialTimeout, l.UDPIdleTimeout) <= 0 || l.PeerTimeout < MinPeerTimeout {
		return errors.New("dataplane: every limit must be positive, and PeerTimeout at least MinPeerTimeout; start from DefaultLimits")
	}
	return nil
}

type quotas struct{ flows, dials, sessions, probes room }

func newQuotas(l Limits, shared *limit.Quotas) quotas {
	return quotas{
		flows:    newRoom(shared.Of(limit.Flows, l.Flows, l.FlowsPerPeer), refusedFlowLimit, refusedPeerFlowLimit),
		dials:    newRoom(shared.Of(limit.Dials, l.PendingDials, l.PendingDialsPerPeer), refusedDialLimit, refusedPeerDialLimit),
		sessions: newRoom(shared.Of(limit.Sessions, l.UDPSessions, l.UDPSessionsPerPeer), refusedSessionLimit, refusedPeerSessionLimit),
		probes:   newRoom(shared.Of(limit.Pings, maxProbes, maxProbesPerPeer), refusedDialLimit, refusedPeerDialLimit),
	}
}

// room is a quota, and the refusals for when it is full.
type room struct {
	quota    *limit.Quota
	refusals [3]refusal
}

func newRoom(q *limit.Quota, full, peerFull refusal) room {
	return room{q, [...]refusal{limit.Taken: admitted, limit.Full: full, limit.ShareFull: peerFull}}
}

func (r *room) take(h *limit.Hold, owner limit.Owner, holder limit.Holder) refusal {
	return r.refusals[r.quota.Take(h, owner, holder)]
}

// place is what a flow or a session has of its table and of the memory budget.
type place struct {
	slot   limit.Hold
	memory limit.Charge
}

// takeWith also takes cost from memory, or takes neither.
func (r *room) takeWith(p *place, owner limit.Owner, holder limit.Holder, memory *limit.Budget, cost int) refusal {
	why := r.take(&p.slot, owner, holder)
	if why == admitted && !memory.Admit(&p.memory, owner, holder, cost) {
		p.slot.Release()
		return refusedMemory
	}
	return why
}

func (p *place) release() {
	p.slot.Release()
	p.memory.Release()
}

// appOf returns the app of a flow that a verdict admits. A connection to an HTTP listener learns its own from its requests.
func (e *Engine) appOf(v exposure.Verdict) string {
	if v.Stream == nil {
		return e.app
	}
	return cmp.Or(e.app, v.Stream.Origin.Namespace())
}
