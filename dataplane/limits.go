package dataplane

import (
	"errors"
	"net/netip"
	"time"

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

func (r *room) take(peer netip.Addr) refusal { return r.refusals[r.quota.Take(peer)] }
func (r *room) release(peer netip.Addr)      { r.quota.Release(peer) }

// takeWith also takes cost from memory, or takes neither.
func (r *room) takeWith(peer netip.Addr, memory *limit.Budget, cost int) refusal {
	why := r.take(peer)
	if why == admitted && !memory.Admit(cost) {
		r.release(peer)
		return refusedMemory
	}
	return why
}
