package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// serveMapping carries the backends' datagrams to the client until m ends.
func (e *Engine) serveMapping(m *mapping) {
	for {
		buf, n, from, err := m.socket.read()
		if err == nil {
			e.toClient(m, from, buf[:header.UDPMinimumSize+n])
			copyBuffers.Put(buf)
			m.buffer.received()
			continue
		}
		_, fromKernel := errors.AsType[syscall.Errno](err)
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case errors.Is(err, os.ErrDeadlineExceeded):
			m.buffer.review()
		case fromKernel:
			e.onSocketError(m, err)
		default:
			// Go will not wait on a socket that has an error and no room to send, until it has room.
			e.onSocketError(m, err)
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// toClient takes a datagram with room for its header.
func (e *Engine) toClient(m *mapping, from netip.AddrPort, datagram []byte) {
	s, port := e.filterDatagram(m, from, datagram[header.UDPMinimumSize:])
	if s == nil {
		e.refuse(labelUDP, tuple{m.client, from}, refusedUnsolicited, nil)
		return
	}
	s.touch()
	e.dialer.Health().Answered(from)
	s.tally.Carried(0, len(datagram)-header.UDPMinimumSize)
	e.sendUDP(s.route, tuple{s.src, netip.AddrPortFrom(s.dst.Addr(), port)}, datagram, e.metrics.udp.toClient)
}

// filterDatagram returns the session that a datagram belongs to, or
// nil, and the port of the frontend that the client is to see it come from.
func (e *Engine) filterDatagram(m *mapping, from netip.AddrPort, payload []byte) (*session, uint16) {
	s := m.sessionOf(from)
	if s == nil {
		var why evidence
		s, why = m.likeliestSession(from, payload)
		if s == nil || from.Port() == 0 || !why.vetted && !e.vet(s, from) {
			return nil, 0
		}
		// The true port is what a wire would show. TFTP must work without it, since the
		// client's packet filter drops that unless the access rules let this node call it.
		if !why.follows && !why.awaitsTFTP && e.exposesAsItIs(s.tuple, from) {
			return s, from.Port()
		}
	}
	if !s.inbound(from) {
		return nil, 0
	}
	return s, s.dst.Port()
}

// vet reports whether from is not a mapping itself. With a backend on this host, another
// client could otherwise pass for one of its ports.
func (e *Engine) vet(s *session, from netip.AddrPort) bool {
	e.mu.Lock()
	inUse := e.mappings.ports[from.Port()] > 0
	e.mu.Unlock()
	if inUse && reachesThisHost(exposure.Verdict{}, []netip.AddrPort{from}) {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vetted = from.Port()
	return true
}

// exposesAsItIs reports whether a backend can be reached on the same port of a frontend's address.
func (e *Engine) exposesAsItIs(t tuple, backend netip.AddrPort) bool {
	t.dst = netip.AddrPortFrom(t.dst.Addr(), backend.Port())
	switch v := e.plan.Load().Lookup(exposure.UDP, t.flow()); v.Action {
	case exposure.Pass:
		return v.Dst == backend.Addr()
	case exposure.Relay:
		return slices.Contains(v.Pool.Addrs, backend) || slices.Contains(v.Pool.Addrs, netip.AddrPortFrom(backend.Addr(), 0))
	default:
		return false
	}
}

// sendUDP fills in the header at the start of datagram and sends it to the client.
func (e *Engine) sendUDP(route *stack.Route, t tuple, datagram []byte, sent prometheus.Counter) {
	h := header.UDP(datagram)
	h.Encode(&header.UDPFields{SrcPort: t.dst.Port(), DstPort: t.src.Port(), Length: uint16(len(datagram))})
	sum := ^routeSum(route, header.UDPProtocolNumber, datagram)
	if sum == 0 {
		sum = 0xffff // zero means "no checksum"
	}
	h.SetChecksum(sum)
	if !send(route, header.UDPProtocolNumber, datagram) {
		e.refuse(labelUDP, t, refusedSendFailed, nil)
		return
	}
	sent.Add(float64(len(datagram) - header.UDPMinimumSize))
}

// routeSum sums a transport message and the pseudo-header that route gives it.
func routeSum(route *stack.Route, proto tcpip.TransportProtocolNumber, message []byte) uint16 {
	return tun.Checksum(message, route.PseudoHeaderChecksum(proto, uint16(len(message))))
}
