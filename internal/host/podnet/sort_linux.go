package podnet

import (
	"net/netip"
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// way is where a packet from a peer goes.
type way uint8

const (
	toKernel way = 1 << iota
	toEngine
)

func protocolOf(p *packets.IP) exposure.Protocol {
	if p.IsUDP() {
		return exposure.UDP
	}
	return exposure.TCP
}

// flagsOf returns none unless the packet begins a TCP segment.
func flagsOf(p *packets.IP) header.TCPFlags {
	if !p.IsTCP() || !p.HasPorts() {
		return 0
	}
	return p.TCP().Flags()
}

// Sort divides packets from peers. The kernel gets none but those for the node's own addresses.
func (n *Network) Sort(bufs [][]byte, offset int) (kernel, engine [][]byte) {
	plan := n.plan.Load()
	kernel = bufs[:0]
	var last kernelFlow
	var lastWay way
	for _, buf := range bufs {
		p := packets.Parse(buf[offset:])
		peer, local := p.Ends()
		flow := kernelFlow{protocolOf(&p), local, peer}
		// The packets of a batch are mostly one flow's.
		if flow != last || flagsOf(&p)&^header.TCPFlagPsh != header.TCPFlagAck || lastWay == 0 {
			last, lastWay = flow, n.wayOf(plan, &p, flow)
		}
		if lastWay&toEngine != 0 {
			engine = append(engine, buf)
		}
		if lastWay&toKernel != 0 {
			kernel = append(kernel, buf)
		}
	}
	return kernel, engine
}

func (n *Network) wayOf(plan *exposure.Plan, p *packets.IP, flow kernelFlow) way {
	switch {
	case flow.peer.Addr() == tsaddr.TailscaleServiceIP():
		return 0 // an exit node could pass for the host's own DNS questions
	case !slices.Contains(plan.Addrs, flow.local.Addr()):
		return toEngine
	case p.Later, p.IsError():
		return toKernel | toEngine // only the one that has the rest of it can use it
	case !p.HasPorts() && !p.IsICMP() && plan.Whole() != nil:
		return toEngine
	case !p.HasPorts():
		return toKernel
	case flow.local.Port() >= dial.FirstPortOnDevice && p.IsTCP() && n.parts.Stack.Owns(exposure.Flow{Src: flow.peer, Dst: flow.local}):
		return toEngine
	case !n.isClosedToPeers(plan, flow.protocol, flow.local), n.opened.answers(flow, flagsOf(p)):
		return toKernel
	}
	return toEngine
}

// Screen takes the host's DNS questions out of what the kernel sends, and notes the flows
// whose answers would otherwise be the engine's.
func (n *Network) Screen(bufs [][]byte, sizes []int, offset int, _ *[][]byte) (kept int) {
	plan := n.plan.Load()
	for i, size := range sizes {
		buf := bufs[i][:offset+size]
		p := packets.Parse(buf[offset:])
		local, peer := p.Ends()
		flow := kernelFlow{protocolOf(&p), local, peer}
		if peer.Addr() == tsaddr.TailscaleServiceIP() && !p.IsEchoRequest() {
			n.reflect(&p, flow)
			continue
		}
		needsNote := p.HasPorts() && isReserved(plan, flow.protocol, local.Port()) && slices.Contains(plan.Addrs, local.Addr())
		if needsNote && !n.opened.note(flow, flagsOf(&p)) {
			continue
		}
		if kept < i {
			sizes[kept] = copy(bufs[kept][offset:], buf[offset:])
		}
		kept++
	}
	return kept
}

// isReserved reports whether peers are kept from opening flows to a port of the kernel. Shields
// take every port, so that they hold before tsnet has raised its own.
func isReserved(plan *exposure.Plan, protocol exposure.Protocol, port uint16) bool {
	return plan.Outbound.ShieldsUp || plan.Claims(protocol, port)
}

// isClosedToPeers also keeps from peers the host's sockets that are only for its own programs.
func (n *Network) isClosedToPeers(plan *exposure.Plan, protocol exposure.Protocol, to netip.AddrPort) bool {
	dns := n.dns.Load()
	return isReserved(plan, protocol, to.Port()) || n.parts.Guard.Forbids(protocol, to) || dns != nil && dns.port(protocol) == to.Port()
}
