package podnet

import (
	"net/netip"
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// The engine is the inner device.
const toKernel, toEngine = netdev.ToKernel, netdev.ToInner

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
	var last kernelFlow
	var lastWay netdev.Way
	return netdev.Divide(bufs, offset, func(raw []byte) netdev.Way {
		p := packets.Parse(raw)
		peer, local := p.Ends()
		flow := kernelFlow{protocolOf(&p), local, peer}
		// The packets of a batch are mostly one flow's.
		if flow != last || flagsOf(&p)&^header.TCPFlagPsh != header.TCPFlagAck || lastWay == 0 {
			last, lastWay = flow, n.wayOf(plan, &p, flow)
		}
		return lastWay
	})
}

func (n *Network) wayOf(plan *exposure.Plan, p *packets.IP, flow kernelFlow) netdev.Way {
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
	return netdev.Keep(bufs, sizes, offset, func(raw []byte) bool {
		p := packets.Parse(raw)
		local, peer := p.Ends()
		flow := kernelFlow{protocolOf(&p), local, peer}
		if peer.Addr() == tsaddr.TailscaleServiceIP() && !p.IsEchoRequest() {
			n.reflect(&p, flow)
			return false
		}
		needsNote := p.HasPorts() && isReserved(plan, flow.protocol, local.Port()) && slices.Contains(plan.Addrs, local.Addr())
		return !needsNote || n.opened.note(flow, flagsOf(&p))
	})
}

// isReserved reports whether peers are kept from opening flows to a port of the kernel. Shields
// take every port, so that they hold before tsnet has raised its own.
func isReserved(plan *exposure.Plan, protocol exposure.Protocol, port uint16) bool {
	return plan.Outbound.ShieldsUp || plan.TakesPort(protocol, port)
}

// isClosedToPeers also keeps from peers the host's sockets that are only for its own programs.
func (n *Network) isClosedToPeers(plan *exposure.Plan, protocol exposure.Protocol, to netip.AddrPort) bool {
	dns := n.dns.Load()
	return isReserved(plan, protocol, to.Port()) || n.parts.Guard.Forbids(protocol, to) || dns != nil && dns.port(protocol) == to.Port()
}
