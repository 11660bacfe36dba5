package dataplane

import (
	"errors"
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// onUDP gets every datagram, reassembled. A session has no endpoint in the
// stack: its datagrams go from here straight to its mapping's socket.
func (e *Engine) onUDP(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	t := tupleOf(id)
	buf := takeBuffer()
	defer copyBuffers.Put(buf)
	payload, ok := udpPayload(pkt, buf)
	if !ok {
		e.refuse(labelUDP, t, refusedMalformed, nil)
		return true
	}
	if c := e.findCall(t); c != nil {
		c.receive(payload)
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
	if err := e.toBackend(s, payload); err != nil {
		e.refuse(labelUDP, t, refusedSendFailed, err)
		return true
	}
	e.metrics.udp.toBackend.Add(float64(len(payload)))
	s.tally.Carried(len(payload), 0)
	return true
}

func (e *Engine) toBackend(s *session, datagram []byte) (err error) {
	m, own, followed := s.noteSent(datagram)
	if followed.IsValid() {
		err = e.sendThrough(m, datagram, followed)
	}
	if own.IsValid() {
		err = e.sendThrough(m, datagram, own)
	}
	return err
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
		unsummed || packets.TransportSum(pkt.NetworkHeader().Slice(), header.UDPProtocolNumber, datagram) == 0xffff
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
	verdict, backends, why := e.admit(exposure.UDP, t)
	if why != admitted {
		return nil, why, nil
	}
	backends = e.dialer.Order(verdict.Pool, backends, t.src.Addr())
	e.mappings.preferKnownHosts(t.src, backends)
	s := &session{udpFlow: udpFlow{tuple: t, engine: e, owner: limit.Owner{App: e.appOf(verdict), Peer: peer}}}
	why, err := e.placeLocked(s, backends)
	if why == refusedNoSocket && e.evictLocked() {
		why, err = e.placeLocked(s, backends)
	}
	if why != admitted {
		return nil, why, err
	}
	e.sessions[t] = s
	e.tally.Open(&s.tally, verdict.Stream.App(), exposure.UDP, t.flow())
	s.openLocked(s)
	return s, admitted, nil
}

// placeLocked takes all that a new session needs, or nothing.
func (e *Engine) placeLocked(s *session, backends []netip.AddrPort) (refusal, error) {
	if why := s.takeLocked(s); why == refusedNoRoute {
		return refusedMalformed, nil // its source cannot be answered
	} else if why != admitted {
		return why, nil
	}
	err := e.attachLocked(s, backends)
	if err == nil {
		return admitted, nil
	}
	s.vacateLocked()
	if errors.Is(err, errNoMemory) {
		return refusedMemory, nil
	}
	return dialRefusal(err), err
}

// evictLocked ends the sessions that are spent or were refused, for their sockets and ports. It reports whether it looked.
func (e *Engine) evictLocked() bool {
	if !e.evictions.Due() {
		return false
	}
	for _, s := range e.sessions {
		if s.IsSpent() {
			s.endLocked()
		}
	}
	for _, c := range e.calls {
		if c.IsSpent() {
			c.endLocked()
		}
	}
	return true
}

func (s *session) endLocked() {
	if s.isOpenLocked() {
		delete(s.engine.sessions, s.tuple)
		s.engine.detachLocked(s)
		s.closeLocked()
	}
}
