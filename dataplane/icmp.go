package dataplane

import (
	"bytes"
	"context"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

const (
	icmpErrorsPerSecond = 1000
	// These bound the pings that wait to hear from a routed host.
	maxProbes, maxProbesPerPeer = 256, 64
)

// screenICMP lets through errors, which the stack matches to its connections,
// and the echo requests that deserve an answer.
func (e *Engine) screenICMP(p packets.IP) bool {
	t := tupleIn(&p)
	verdict := e.plan.Load().LookupPing(t.dst.Addr())
	why := refusalOf(verdict)
	message := p.Transport()
	switch {
	case why != admitted:
	case p.Later:
		return true // it is of no use without the first fragment
	case len(message) < header.ICMPv4MinimumSize:
		why = refusedMalformed
	case p.Is4() && header.ICMPv4(message).Type() == header.ICMPv4DstUnreachable,
		!p.Is4() && header.ICMPv6(message).Type().IsErrorType():
		e.noteTooLarge(p)
		return true
	case !p.IsEchoRequest():
		why = refusedNotExposed
	case verdict.Action == exposure.Pass:
		why = e.probe(p, verdict)
		if why == admitted {
			return false
		}
	default:
		return true
	}
	e.refuse(labelICMP, t, why, nil)
	return false
}

// noteTooLarge follows a router behind the client that cannot pass our segments whole. IPv6
// promises our MTU everywhere.
func (e *Engine) noteTooLarge(p packets.IP) {
	quote := p.Quoted()
	if !p.Is4() || !p.IsTooBig() || !quote.IsTCP() {
		return
	}
	ours, theirs := quote.Ends()
	if h := e.link.sendHalves.find(tuple{src: theirs, dst: ours}); h != nil {
		h.narrow(quote.TCP().SequenceNumber(), int(header.ICMPv4(p.Transport()).MTU()))
	}
}

// probe holds an echo request for a routed host until that host shows life.
// Answering at once would make every address in the route look alive.
func (e *Engine) probe(p packets.IP, verdict exposure.Verdict) refusal {
	t := tupleIn(&p)
	peer := e.peerOf(t.src.Addr())
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return refusedDraining
	}
	ctx, cancel := context.WithTimeout(e.ctx, 3*time.Second)
	slot := new(limit.Hold)
	if why := e.quotas.probes.take(slot, limit.Owner{App: e.app, Peer: peer}, limit.Ender(cancel)); why != admitted {
		cancel()
		return why
	}
	request := bytes.Clone(p.Data)
	e.wg.Go(func() {
		defer cancel()
		defer slot.Release()
		defer contain.Connection(nil)
		if err := backend.Ping(ctx, verdict.Dst); err != nil {
			e.refuse(labelICMP, t, refusedUnreachable, err)
		} else {
			e.link.deliver(t.network(), newPacket(request, 0))
		}
	})
	return admitted
}

// onICMPv4 answers echo requests. gVisor answers those of IPv6 itself, but over
// IPv4 only for addresses that it owns.
func (e *Engine) onICMPv4(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	view := stack.PayloadSince(pkt.TransportHeader())
	defer view.Release()
	message := header.ICMPv4(view.ToSlice())
	if message.Type() != header.ICMPv4Echo || tun.Checksum(message, 0) != 0xffff {
		return true
	}
	message.SetType(header.ICMPv4EchoReply)
	e.sendICMP(tupleOf(id), message)
	return true
}

// sendPortUnreachable tells a client that its datagram found nobody.
func (e *Engine) sendPortUnreachable(t tuple) {
	if !e.icmpLimit.Allow() {
		return
	}
	// The message quotes the datagram's headers, which the client matches to a socket.
	message := make([]byte, header.ICMPv4MinimumSize+t.ipHeaderLen()+header.UDPMinimumSize)
	if t.dst.Addr().Is4() {
		header.ICMPv4(message).SetType(header.ICMPv4DstUnreachable)
		header.ICMPv4(message).SetCode(header.ICMPv4PortUnreachable)
	} else {
		header.ICMPv6(message).SetType(header.ICMPv6DstUnreachable)
		header.ICMPv6(message).SetCode(header.ICMPv6PortUnreachable)
	}
	quote := message[header.ICMPv4MinimumSize:]
	ipLen := packets.WriteHeader(quote, header.UDPProtocolNumber, t.src.Addr(), t.dst.Addr())
	packets.SetLength(quote)
	header.UDP(quote[ipLen:]).Encode(&header.UDPFields{
		SrcPort: t.src.Port(), DstPort: t.dst.Port(), Length: header.UDPMinimumSize,
	})
	e.sendICMP(t, message)
}

// sendICMP sums a message of t's IP version and sends it to t's client. Like
// any ICMP message, it may be lost.
func (e *Engine) sendICMP(t tuple, message header.ICMPv4) {
	if e.link.full() {
		return
	}
	route, ok := e.routeTo(t)
	if !ok {
		return
	}
	defer route.Release()
	message.SetChecksum(0) // the field is in the same place in both versions
	if t.dst.Addr().Is4() {
		message.SetChecksum(^tun.Checksum(message, 0))
		send(route, header.ICMPv4ProtocolNumber, message)
		return
	}
	message.SetChecksum(^routeSum(route, header.ICMPv6ProtocolNumber, message))
	send(route, header.ICMPv6ProtocolNumber, message)
}
