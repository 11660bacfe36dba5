package dataplane

import (
	"fmt"
	"math"
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/icmp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
)

const (
	nicID tcpip.NICID = 1

	// Buffers start small, so that stalled connections cost little, and grow
	// with the rate that a connection proves.
	initialSendBuffer    = 256 << 10
	initialReceiveBuffer = 512 << 10
	maxSendBuffer        = 8 << 20
	maxReceiveBuffer     = 4 << 20

	// timeWait only has to outlast a retransmitted FIN. The usual minute guards
	// against duplicated packets, which WireGuard discards.
	timeWait = 5 * time.Second
)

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
		// gVisor's RACK takes WireGuard's batching for loss and retransmits needlessly.
		new(tcpip.TCPRecovery(0)),
		&tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: initialSendBuffer, Max: maxSendBuffer},
		&tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: initialReceiveBuffer, Max: maxReceiveBuffer},
		new(tcpip.TCPTimeWaitTimeoutOption(timeWait)),
		new(tcpip.TCPLingerTimeoutOption(timeWait)),
		// With gVisor's 15 retries, this gives up on unacknowledged data after
		// about PeerTimeout. TCP_USER_TIMEOUT would also end a live connection
		// whose reader has paused.
		new(tcpip.TCPMaxRTOOption(e.limits.PeerTimeout / 10)),
	} {
		if err := e.stack.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return err
		}
	}
	// onSYN bounds the requests in flight, for each peer as well as overall.
	e.forwarder = tcp.NewForwarder(e.stack, initialReceiveBuffer, math.MaxInt, e.serveTCP)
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

func tupleOf(id stack.TransportEndpointID) tuple {
	return tuple{
		src: netip.AddrPortFrom(netipAddr(id.RemoteAddress), id.RemotePort),
		dst: netip.AddrPortFrom(netipAddr(id.LocalAddress), id.LocalPort),
	}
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

// routeTo returns the route back to t's client. The caller releases it.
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
