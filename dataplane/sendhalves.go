package dataplane

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// sendHalves finds a connection from its packets.
type sendHalves struct {
	schedule *schedule
	// lingering counts those whose flows have ended.
	lingering     atomic.Int64
	mostLingering int64

	mu      sync.RWMutex
	byTuple map[tuple]*sendHalf
}

func newSendHalves() *sendHalves {
	return &sendHalves{schedule: newSchedule(), byTuple: map[tuple]*sendHalf{}}
}

// fitTo keeps the lingering connections to a small part of a budget, which does not count them.
func (all *sendHalves) fitTo(memory *limit.Budget) {
	const eachTakes, share, most = 1 << 10, 32, 1 << 15
	all.mostLingering = min(memory.Size()/share/eachTakes, most)
}

func (all *sendHalves) find(t tuple) *sendHalf {
	all.mu.RLock()
	defer all.mu.RUnlock()
	return all.byTuple[t]
}

// add takes the place of any earlier connection with the same tuple.
func (all *sendHalves) add(h *sendHalf) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.byTuple[h.tuple] = h
}

func (all *sendHalves) remove(h *sendHalf) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byTuple[h.tuple] == h {
		delete(all.byTuple, h.tuple)
	}
}

// absorb shows one of the stack's packets to its connection, and reports whether that has taken it.
func (all *sendHalves) absorb(pkt *stack.PacketBuffer) bool {
	t := header.TCP(pkt.TransportHeader().Slice())
	if pkt.TransportProtocolNumber != header.TCPProtocolNumber || len(t) < header.TCPMinimumSize {
		return false
	}
	ours, theirs := packets.Addrs(pkt.NetworkHeader().Slice())
	h := all.find(tuple{src: netip.AddrPortFrom(theirs, t.DestinationPort()), dst: netip.AddrPortFrom(ours, t.SourcePort())})
	if h == nil {
		return false
	}
	absorbed := h.fromStack(clock(), t)
	if !absorbed && t.Flags().Contains(header.TCPFlagSyn) {
		packets.SetTCPChecksum(pkt.NetworkHeader().Slice(), t)
	}
	return absorbed
}
