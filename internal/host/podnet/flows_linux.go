package podnet

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"tailscale.com/net/packet"
	"tailscale.com/types/ipproto"
)

const (
	maxKernelFlows = 1 << 16
	// An idle flow is remembered for about as long as conntrack would.
	openFor, closingFor = 5 * 24 * time.Hour, 2 * time.Minute
)

type kernelFlow struct {
	protocol    ipproto.Proto
	local, peer netip.AddrPort
}

// kernelFlows are those that the host's programs have on a port that the Plan claims, as every
// port is with a destination. The zero value is ready to use.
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

func (s *flowState) see(p *packet.Parsed) {
	s.seen = time.Now()
	s.closing = s.closing && !p.IsTCPSyn() || p.IPProto == ipproto.UDP || p.TCPFlags&(packet.TCPFin|packet.TCPRst) != 0
}

// note takes a packet from the kernel, and reports whether there is room for its flow.
func (k *kernelFlows) note(p *packet.Parsed) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	flow := kernelFlow{p.IPProto, p.Src, p.Dst}
	if k.flows[flow] == nil {
		k.sweepLocked()
		if len(k.flows) >= maxKernelFlows {
			return false
		}
		k.flows[flow] = new(flowState)
	}
	k.flows[flow].see(p)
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
func (k *kernelFlows) answers(p *packet.Parsed) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	flow := kernelFlow{p.IPProto, p.Dst, p.Src}
	state := k.flows[flow]
	if state == nil || state.isOver(time.Now()) || p.IPProto == ipproto.TCP && p.IsTCPSyn() {
		delete(k.flows, flow)
		return false
	}
	state.see(p)
	return true
}
