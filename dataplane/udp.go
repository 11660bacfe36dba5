package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// onUDP gets every datagram, reassembled. A session has no endpoint in the
// stack: its datagrams go from here straight to the backend's socket.
func (e *Engine) onUDP(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	t := tupleOf(id)
	buf := takeBuffer()
	defer copyBuffers.Put(buf)
	payload, ok := udpPayload(pkt, buf)
	if !ok {
		e.refuse(labelUDP, t, refusedMalformed, nil)
		return true
	}
	s, why, err := e.sessionFor(t)
	if why != admitted {
		e.refuse(labelUDP, t, why, err)
		if !why.silent() {
			e.sendPortUnreachable(t)
		}
		return true
	}
	if err := s.write(payload); err != nil {
		e.refuse(labelUDP, t, refusedSendFailed, err)
		return true
	}
	e.metrics.udp.toBackend.Add(float64(len(payload)))
	return true
}

// udpPayload copies the datagram into buf and verifies it.
func udpPayload(pkt *stack.PacketBuffer, buf *copyBuffer) ([]byte, bool) {
	h := header.UDP(pkt.TransportHeader().Slice())
	size := int(h.Length())
	if size < header.UDPMinimumSize || size > header.UDPMinimumSize+pkt.Data().Size() {
		return nil, false
	}
	datagram := buf[:size]
	copy(datagram, h)
	payload := payloadOf(pkt)
	payload.copyTo(datagram[header.UDPMinimumSize:])
	unsummed := h.Checksum() == 0 && pkt.NetworkProtocolNumber == header.IPv4ProtocolNumber
	return datagram[header.UDPMinimumSize:],
		unsummed || transportSum(pkt.NetworkHeader().Slice(), header.UDPProtocolNumber, datagram) == 0xffff
}

func (e *Engine) sessionFor(t tuple) (*session, refusal, error) {
	e.mu.Lock()
	s := e.sessions[t]
	if s != nil {
		s.touch() // under the lock, so that it cannot expire before the write
	}
	e.mu.Unlock()
	if s != nil {
		return s, admitted, nil
	}
	peer := e.peerOf(t.src.Addr())
	e.mu.Lock()
	defer e.mu.Unlock()
	if s := e.sessions[t]; s != nil {
		return s, admitted, nil
	}
	return e.startSessionLocked(t, peer)
}

func (e *Engine) startSessionLocked(t tuple, peer netip.Addr) (*session, refusal, error) {
	_, backends, why := e.admit(exposure.UDP, t.dst)
	if why == admitted {
		if why = e.quotas.sessions.take(peer); why != admitted && e.evictLocked() {
			why = e.quotas.sessions.take(peer)
		}
	}
	if why != admitted {
		return nil, why, nil
	}
	s := newSession(t, peer, e.dialer.Order(backends))
	if err := s.connectNext(); err != nil {
		e.quotas.sessions.release(peer)
		return nil, dialRefusal(err), err
	}
	e.sessions[t] = s
	e.metrics.udp.total.Inc()
	e.metrics.udp.open.Inc()
	e.wg.Go(func() { e.serveSession(s) })
	return s, admitted, nil
}

// evictLocked makes room by ending the sessions that were one question and its
// answer. A DNS client takes a new port for each, and would otherwise fill its
// share at a few queries a second. It reports whether it looked.
func (e *Engine) evictLocked() bool {
	if time.Since(e.lastEviction) < evictionInterval {
		return false
	}
	e.lastEviction = time.Now()
	for _, s := range e.sessions {
		if s.isSpent() {
			e.endSessionLocked(s)
		}
	}
	return true
}

func (e *Engine) endSessionLocked(s *session) {
	if e.sessions[s.tuple] != s {
		return
	}
	delete(e.sessions, s.tuple)
	e.quotas.sessions.release(s.peer)
	e.metrics.udp.open.Dec()
	s.close()
}

// serveSession carries the backend's datagrams to the client until s ends.
func (e *Engine) serveSession(s *session) {
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.endSessionLocked(s)
	}()
	route, ok := e.routeTo(s.tuple)
	if !ok {
		return
	}
	defer route.Release()
	for {
		buf, n, err := s.read(e.limits.UDPIdleTimeout)
		switch {
		case err == nil:
			e.sendUDP(route, s.tuple, buf[:header.UDPMinimumSize+n])
			copyBuffers.Put(buf)
		case errors.Is(err, os.ErrDeadlineExceeded):
			if e.expire(s) {
				return
			}
		case errors.Is(err, net.ErrClosed):
			return
		case !e.failOver(s, err):
			return
		}
	}
}

func (e *Engine) expire(s *session) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if s.idleFor() < e.limits.UDPIdleTimeout {
		return false
	}
	e.endSessionLocked(s)
	return true
}

// failOver moves s off a backend that answered with an ICMP error. With no
// other backend left, the client gets the error.
func (e *Engine) failOver(s *session, cause error) bool {
	e.dialer.Failed(s.backend())
	e.mu.Lock()
	_, allowed, _ := e.admit(exposure.UDP, s.dst)
	moved := s.moveWithin(allowed)
	if !moved {
		e.endSessionLocked(s)
	}
	e.mu.Unlock()
	if !moved {
		e.refuse(labelUDP, s.tuple, dialRefusal(cause), cause)
		e.sendPortUnreachable(s.tuple)
	}
	return moved
}

// sendUDP fills in the header at the start of datagram and sends it to the client.
func (e *Engine) sendUDP(route *stack.Route, t tuple, datagram []byte) {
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
	e.metrics.udp.toClient.Add(float64(len(datagram) - header.UDPMinimumSize))
}

// routeSum sums a transport message and the pseudo-header that route gives it.
func routeSum(route *stack.Route, proto tcpip.TransportProtocolNumber, message []byte) uint16 {
	return tun.Checksum(message, route.PseudoHeaderChecksum(proto, uint16(len(message))))
}
