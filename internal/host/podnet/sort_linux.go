package podnet

import (
	"net/netip"
	"slices"

	"tailscale.com/net/packet"
	"tailscale.com/net/tsaddr"
	"tailscale.com/types/ipproto"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

// way is where a packet from a peer goes.
type way uint8

const (
	toKernel way = 1 << iota
	toEngine
)

func protocolOf(p *packet.Parsed) (_ exposure.Protocol, hasPorts bool) {
	if p.IPProto == ipproto.UDP {
		return exposure.UDP, true
	}
	return exposure.TCP, p.IPProto == ipproto.TCP
}

// Sort divides packets from peers. The kernel gets none but those for the node's own addresses.
func (n *Network) Sort(bufs [][]byte, offset int) (kernel, engine [][]byte) {
	plan := n.plan.Load()
	kernel = bufs[:0]
	var p packet.Parsed
	var last kernelFlow
	var lastWay way
	for _, buf := range bufs {
		p.Decode(buf[offset:])
		flow := kernelFlow{p.IPProto, p.Dst, p.Src}
		// The packets of a batch are mostly one flow's.
		if flow != last || p.IPProto != ipproto.TCP || p.TCPFlags&^packet.TCPPsh != packet.TCPAck || lastWay == 0 {
			last, lastWay = flow, n.wayOf(plan, &p)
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

func (n *Network) wayOf(plan *exposure.Plan, p *packet.Parsed) way {
	protocol, hasPorts := protocolOf(p)
	switch {
	case p.Src.Addr() == tsaddr.TailscaleServiceIP():
		return 0 // an exit node could pass for the host's own DNS questions
	case !slices.Contains(plan.Addrs, p.Dst.Addr()):
		return toEngine
	case p.IPProto == ipproto.Fragment, p.IsError():
		return toKernel | toEngine // only the one that has the rest of it can use it
	case !hasPorts && p.IPProto != ipproto.ICMPv4 && p.IPProto != ipproto.ICMPv6 && plan.Whole() != nil:
		return toEngine
	case !hasPorts:
		return toKernel
	case p.Dst.Port() >= dial.FirstPortOnDevice && protocol == exposure.TCP && n.parts.Stack.Owns(exposure.Flow{Src: p.Src, Dst: p.Dst}):
		return toEngine
	case !n.isClaimed(plan, protocol, p.Dst), n.opened.answers(p):
		return toKernel
	}
	return toEngine
}

// Screen takes the host's DNS questions out of what the kernel sends, and notes the flows
// whose answers would otherwise be the engine's.
func (n *Network) Screen(bufs [][]byte, sizes []int, offset int, _ *[][]byte) (kept int) {
	plan := n.plan.Load()
	var p packet.Parsed
	for i, size := range sizes {
		buf := bufs[i][:offset+size]
		p.Decode(buf[offset:])
		protocol, hasPorts := protocolOf(&p)
		if p.Dst.Addr() == tsaddr.TailscaleServiceIP() && !p.IsEchoRequest() {
			n.reflect(buf[offset:], &p)
			continue
		}
		if hasPorts && claims(plan, protocol, p.Src.Port()) && slices.Contains(plan.Addrs, p.Src.Addr()) && !n.opened.note(&p) {
			continue
		}
		if kept < i {
			sizes[kept] = copy(bufs[kept][offset:], buf[offset:])
		}
		kept++
	}
	return kept
}

// claims reports whether peers are kept from opening flows to a port of the kernel. Shields
// take every port, so that they hold before tsnet has raised its own.
func claims(plan *exposure.Plan, protocol exposure.Protocol, port uint16) bool {
	return plan.Outbound.ShieldsUp || plan.Claims(protocol, port)
}

// isClaimed also keeps from peers the host's sockets that are only for its own programs.
func (n *Network) isClaimed(plan *exposure.Plan, protocol exposure.Protocol, to netip.AddrPort) bool {
	dns := n.dns.Load()
	return claims(plan, protocol, to.Port()) || n.parts.Guard.Forbids(protocol, to) || dns != nil && dns.port(protocol) == to.Port()
}
