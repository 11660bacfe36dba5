package dataplane

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/icmp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

const nicID tcpip.NICID = 1

// handshakeBuffers are the receive buffers that a SYN-ACK can stand for. It offers half of
// one, and never more than twenty segments.
var handshakeBuffers = [...]int{48 << 10, 24 << 10, leastReceiveBuffer}

func (e *Engine) startStack() error {
	e.stack = stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, ipv6.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol, icmp.NewProtocol4, icmp.NewProtocol6},
	})
	if err := e.configureStack(); err != nil {
		e.stack.Destroy()
		return fmt.Errorf("configure the network stack: %s", err)
	}
	return nil
}

func (e *Engine) configureStack() tcpip.Error {
	for _, option := range []tcpip.SettableTransportProtocolOption{
		new(tcpip.TCPSACKEnabled(true)),
		// The largest buffer sets the scale of the window.
		&tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: usualReceiveBuffer, Max: maxReceiveBuffer},
	} {
		if err := e.stack.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return err
		}
	}
	// onSYN bounds the requests in flight, for each peer as well as overall.
	for i, size := range handshakeBuffers {
		e.forwarders[i] = tcp.NewForwarder(e.stack, size, math.MaxInt, e.serveTCP)
	}
	e.stack.SetTransportProtocolHandler(tcp.ProtocolNumber, e.onStrayTCP)
	e.stack.SetTransportProtocolHandler(udp.ProtocolNumber, e.onUDP)
	e.stack.SetTransportProtocolHandler(icmp.ProtocolNumber4, e.onICMPv4)
	e.stack.SetRouteTable([]tcpip.Route{
		{Destination: header.IPv4EmptySubnet, NIC: nicID},
		{Destination: header.IPv6EmptySubnet, NIC: nicID},
	})
	if err := e.stack.CreateNIC(nicID, e.link); err != nil {
		return err
	}
	// The stack owns no address. It takes and answers for whatever the Plan admits.
	if err := e.stack.SetPromiscuousMode(nicID, true); err != nil {
		return err
	}
	return e.stack.SetSpoofing(nicID, true)
}

// forwarderFor returns the one whose SYN-ACK offers no more than a buffer of this size can take.
func (e *Engine) forwarderFor(receiveBuffer int) *tcp.Forwarder {
	return e.forwarders[slices.IndexFunc(handshakeBuffers[:], func(size int) bool { return size <= receiveBuffer })]
}

func tupleOf(id stack.TransportEndpointID) tuple {
	return tuple{
		src: netip.AddrPortFrom(netipAddr(id.RemoteAddress), id.RemotePort),
		dst: netip.AddrPortFrom(netipAddr(id.LocalAddress), id.LocalPort),
	}
}

func tupleIn(p *packets.IP) tuple {
	src, dst := p.Ends()
	return tuple{src, dst}
}

func (t tuple) id() stack.TransportEndpointID {
	return stack.TransportEndpointID{
		RemoteAddress: stackAddr(t.src.Addr()), RemotePort: t.src.Port(),
		LocalAddress: stackAddr(t.dst.Addr()), LocalPort: t.dst.Port(),
	}
}

func (t tuple) network() tcpip.NetworkProtocolNumber {
	if t.dst.Addr().Is4() {
		return header.IPv4ProtocolNumber
	}
	return header.IPv6ProtocolNumber
}

func netipAddr(a tcpip.Address) netip.Addr {
	if a.Len() == header.IPv4AddressSize {
		return netip.AddrFrom4(a.As4())
	}
	return netip.AddrFrom16(a.As16())
}

func stackAddr(a netip.Addr) tcpip.Address {
	if a.Is4() {
		return tcpip.AddrFrom4(a.As4())
	}
	return tcpip.AddrFrom16(a.As16())
}

// routeTo returns the route back to t's client. It must be released.
func (e *Engine) routeTo(t tuple) (*stack.Route, bool) {
	route, err := e.stack.FindRoute(nicID, stackAddr(t.dst.Addr()), stackAddr(t.src.Addr()), t.network(), false)
	return route, err == nil
}

// send hands a whole transport message to the stack, which fragments it if it must.
func send(route *stack.Route, proto tcpip.TransportProtocolNumber, message []byte) bool {
	pkt := newPacket(message, int(route.MaxHeaderLength()))
	defer pkt.DecRef()
	pkt.TransportProtocolNumber = proto
	return route.WritePacket(stack.NetworkHeaderParams{Protocol: proto, TTL: route.DefaultTTL()}, pkt) == nil
}
