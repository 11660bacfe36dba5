package podnet

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	maxKernelFlows = 1 << 16
	// An idle flow is remembered for about as long as conntrack would.
	openFor, closingFor = 5 * 24 * time.Hour, 2 * time.Minute
)

type kernelFlow struct {
	protocol    exposure.Protocol
	local, peer netip.AddrPort
}

// kernelFlows are those that the host's programs have on a reserved port, which with a
// destination is every port. The zero value is ready to use.
type kernelFlows struct {
	mu    sync.Mutex
	flows map[kernelFlow]*flowState
	swept time.Time
}

type flowState struct {
	seen    time.Time
	closing bool
}

func (s *flowState) isOver(now time.Time) bool {
	return now.Sub(s.seen) > openFor || s.closing && now.Sub(s.seen) > closingFor
}

func (s *flowState) see(protocol exposure.Protocol, flags header.TCPFlags) {
	s.seen = time.Now()
	s.closing = s.closing && !opens(flags) || protocol == exposure.UDP || flags.Intersects(header.TCPFlagFin|header.TCPFlagRst)
}

func opens(flags header.TCPFlags) bool {
	return flags&(header.TCPFlagSyn|header.TCPFlagAck) == header.TCPFlagSyn
}

// note takes a packet from the kernel, and reports whether there is room for its flow.
func (k *kernelFlows) note(flow kernelFlow, flags header.TCPFlags) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.flows[flow] == nil {
		k.sweepLocked()
		if len(k.flows) >= maxKernelFlows {
			return false
		}
		k.flows[flow] = new(flowState)
	}
	k.flows[flow].see(flow.protocol, flags)
	return true
}

func (k *kernelFlows) sweepLocked() {
	now := time.Now()
	if k.flows == nil {
		k.flows = map[kernelFlow]*flowState{}
	}
	if now.Sub(k.swept) > 10*time.Second {
		k.swept = now
		maps.DeleteFunc(k.flows, func(_ kernelFlow, s *flowState) bool { return s.isOver(now) })
	}
}

// answers reports whether a packet from a peer belongs to one of the flows.
func (k *kernelFlows) answers(flow kernelFlow, flags header.TCPFlags) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	state := k.flows[flow]
	if state == nil || state.isOver(time.Now()) || opens(flags) {
		delete(k.flows, flow)
		return false
	}
	state.see(flow.protocol, flags)
	return true
}
