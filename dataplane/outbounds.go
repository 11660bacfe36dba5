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

// outbounds finds a connection from its packets.
type outbounds struct {
	schedule *schedule
	// lingering counts those whose flows have ended.
	lingering     atomic.Int64
	mostLingering int64

	mu      sync.RWMutex
	byTuple map[tuple]*outbound
}

func newOutbounds() *outbounds {
	return &outbounds{schedule: newSchedule(), byTuple: map[tuple]*outbound{}}
}

// fitTo keeps the lingering connections to a small part of a budget, which does not count them.
func (all *outbounds) fitTo(memory *limit.Budget) {
	const eachTakes, share, most = 1 << 10, 32, 1 << 15
	all.mostLingering = min(memory.Size()/share/eachTakes, most)
}

func (all *outbounds) find(t tuple) *outbound {
	all.mu.RLock()
	defer all.mu.RUnlock()
	return all.byTuple[t]
}

// add takes the place of any earlier connection with the same tuple.
func (all *outbounds) add(o *outbound) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.byTuple[o.tuple] = o
}

func (all *outbounds) remove(o *outbound) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byTuple[o.tuple] == o {
		delete(all.byTuple, o.tuple)
	}
}

// absorb shows one of the stack's packets to its connection, and reports whether that has taken it.
func (all *outbounds) absorb(pkt *stack.PacketBuffer) bool {
	t := header.TCP(pkt.TransportHeader().Slice())
	if pkt.TransportProtocolNumber != header.TCPProtocolNumber || len(t) < header.TCPMinimumSize {
		return false
	}
	ours, theirs := packets.Addrs(pkt.NetworkHeader().Slice())
	o := all.find(tuple{src: netip.AddrPortFrom(theirs, t.DestinationPort()), dst: netip.AddrPortFrom(ours, t.SourcePort())})
	if o == nil {
		return false
	}
	absorbed := o.fromStack(clock(), t)
	if !absorbed && t.Flags().Contains(header.TCPFlagSyn) {
		packets.SetTCPChecksum(pkt.NetworkHeader().Slice(), t)
	}
	return absorbed
}
