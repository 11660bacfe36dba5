package dataplane

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// mappingCost is what a mapping holds apart from its receive buffer: a goroutine and the kernel's socket.
const mappingCost = 12 << 10

var errNoMemory = errors.New("the memory budget is used up")

// mapping is the outside port of one client address and port, in the sense of RFC 4787.
// All the client's sessions share it, whichever backend they lead to, and it ends with the last.
type mapping struct {
	client netip.AddrPort
	socket *udpSocket
	buffer *receiveBuffer
	memory limit.Charge

	// mu guards the indexes. Changing them takes Engine.mu as well. It is taken before session.mu.
	mu        sync.Mutex
	byBackend map[netip.AddrPort]*session
	byHost    map[netip.Addr][]*session
}

// mappings is guarded by Engine.mu. A client has several for backends of both families, or
// when two frontends lead it to the same backend, whose answers one port could not tell apart.
type mappings struct {
	byClient map[netip.AddrPort][]*mapping
	// ports counts the mappings on each outside port.
	ports map[uint16]int
}

func newMappings() mappings {
	return mappings{byClient: map[netip.AddrPort][]*mapping{}, ports: map[uint16]int{}}
}

// preferKnownHosts puts first the hosts that a client already talks to, so that a
// protocol with several ports finds one host behind all of them.
func (ms *mappings) preferKnownHosts(client netip.AddrPort, backends []netip.AddrPort) {
	known := 0
	for i, addr := range backends {
		if slices.ContainsFunc(ms.byClient[client], func(m *mapping) bool { return len(m.byHost[addr.Addr()]) > 0 }) {
			backends[known], backends[i] = backends[i], backends[known]
			known++
		}
	}
}

// mappingForLocked returns a mapping through which s can reach addr.
func (e *Engine) mappingForLocked(s *session, addr netip.AddrPort) (*mapping, error) {
	client := s.src
	for _, m := range e.mappings.byClient[client] {
		if m.socket.reaches(addr) && m.byBackend[addr] == nil {
			return m, nil
		}
	}
	m := &mapping{client: client, byBackend: map[netip.AddrPort]*session{}, byHost: map[netip.Addr][]*session{}}
	if !e.memory.Admit(&m.memory, s.owner, limit.Ender(func() { e.endMapping(m) }), mappingCost) {
		return nil, errNoMemory
	}
	socket, err := openUDPSocket(addr)
	if err != nil {
		m.memory.Release()
		return nil, err
	}
	m.socket, m.buffer = socket, newReceiveBuffer(socket, m.memory.Budget())
	e.mappings.byClient[client] = append(e.mappings.byClient[client], m)
	e.mappings.ports[socket.port]++
	e.wg.Go(contain.Func(func() { e.serveMapping(m) }, func() { e.endMapping(m) }))
	return m, nil
}

// endMapping ends the sessions that m carries, and so m itself.
func (e *Engine) endMapping(m *mapping) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range m.byBackend {
		s.endLocked()
	}
}

// attachLocked leads s to the first of backends for which there is a socket. If there is
// none, s stays as it is.
func (e *Engine) attachLocked(s *session, backends []netip.AddrPort) error {
	err := backend.ErrNoAddress
	for i, addr := range backends {
		var m *mapping
		m, err = e.mappingForLocked(s, addr)
		if err != nil {
			continue
		}
		m.add(s, addr)
		e.detachLocked(s)
		s.mu.Lock()
		s.mapping, s.backend, s.untried = m, addr, backends[i+1:]
		s.follower, s.vetted, s.replied = follower{}, 0, false
		s.mu.Unlock()
		return nil
	}
	return err
}

// detachLocked takes s out of its mapping, and closes that if s was its last session.
func (e *Engine) detachLocked(s *session) {
	m := s.mapping
	if m == nil {
		return
	}
	m.remove(s, s.backend)
	if len(m.byBackend) > 0 {
		return
	}
	removeFrom(e.mappings.byClient, m.client, m)
	e.mappings.ports[m.socket.port]--
	if e.mappings.ports[m.socket.port] == 0 {
		delete(e.mappings.ports, m.socket.port)
	}
	_ = m.socket.conn.Close() // it holds nothing that could be delivered
	m.buffer.close()
	m.memory.Release()
}

func (m *mapping) add(s *session, addr netip.AddrPort) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.byBackend[addr] = s
	m.byHost[addr.Addr()] = append(m.byHost[addr.Addr()], s)
}

func (m *mapping) remove(s *session, addr netip.AddrPort) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.byBackend, addr)
	removeFrom(m.byHost, addr.Addr(), s)
}

// removeFrom takes one occurrence of value out of a key's list, and deletes a list that is left empty.
func removeFrom[K, V comparable](lists map[K][]V, key K, value V) {
	i := slices.Index(lists[key], value)
	lists[key] = slices.Delete(lists[key], i, i+1)
	if len(lists[key]) == 0 {
		delete(lists, key)
	}
}

// sessionOf returns the session whose backend is addr, or nil.
func (m *mapping) sessionOf(addr netip.AddrPort) *session {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.byBackend[addr]
}

// likeliestSession returns the session that best explains a datagram from a port that is no
// session's backend. It returns nil for a host that the client has not sent to.
func (m *mapping) likeliestSession(from netip.AddrPort, datagram []byte) (best *session, why evidence) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.byHost[from.Addr()] {
		c := s.evidenceFor(from.Port(), packets.IsTFTPAnswer(datagram))
		if best == nil || c.beats(why) {
			best, why = s, c
		}
	}
	return best, why
}
