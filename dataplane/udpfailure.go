package dataplane

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

// maxSendTries allows for the ICMP errors about earlier datagrams, each of which fails
// one send, whatever that send's address.
const maxSendTries = 3

// sendThrough sends one datagram, and acts on the errors that the socket gives instead.
func (e *Engine) sendThrough(m *mapping, datagram []byte, to netip.AddrPort) (err error) {
	if e.guard.Forbids(exposure.UDP, to) { // the socket is younger than the session
		return dial.ErrForbidden
	}
	for range maxSendTries {
		err = m.socket.send(datagram, to)
		if err == nil || errors.Is(err, syscall.EAGAIN) || errors.Is(err, net.ErrClosed) {
			return err
		}
		e.onSocketError(m, err)
	}
	if hasNoRoute(err) {
		e.onUndelivered(m, undelivered{to: to, cause: err})
		return nil // it has gone to another address, or been counted as refused
	}
	return err
}

// hasNoRoute includes the errors of blackhole and prohibit routes.
func hasNoRoute(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return slices.Contains([]syscall.Errno{
		syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.EADDRNOTAVAIL, syscall.EINVAL, syscall.EACCES,
	}, errno)
}

func (e *Engine) onSocketError(m *mapping, err error) {
	for _, u := range m.socket.takeErrors(err) {
		e.onUndelivered(m, u)
	}
}

func (e *Engine) onUndelivered(m *mapping, u undelivered) {
	if s := m.sessionOf(u.to); s != nil {
		e.failOver(s, u)
		return
	}
	s, _ := m.likeliestSession(u.to, nil)
	if s == nil || u.transient {
		return
	}
	datagram, resend := s.unfollow(u.to)
	if resend {
		_ = e.toBackend(s, datagram) // if it is lost, the client sends it again
	}
}

// failOver moves s off a backend that cannot be reached, and repeats the datagram that was
// refused. With no other backend left, the client gets the error.
func (e *Engine) failOver(s *session, u undelivered) {
	e.mu.Lock()
	s.mu.Lock()
	// A conversation outlasts a bad moment of its path.
	ignored := e.sessions[s.tuple] != s || s.backend != u.to || u.transient && s.replied
	s.mu.Unlock()
	moved := !ignored && e.moveLocked(s)
	e.mu.Unlock()
	if ignored {
		return
	}
	e.dialer.RefusedDatagram(u.to, u.cause)
	if !moved {
		e.refuse(labelUDP, s.tuple, dialRefusal(u.cause), u.cause)
		e.sendPortUnreachable(s.tuple)
		return
	}
	s.mu.Lock()
	datagram, resend := s.takeLastLocked()
	s.mu.Unlock()
	if resend {
		_ = e.toBackend(s, datagram) // if it is lost, the client sends it again
	}
}

// moveLocked changes to an untried backend that is still allowed. With none, the session
// stays, so that the client keeps its outside port, and its next datagram tries them all again.
func (e *Engine) moveLocked(s *session) bool {
	_, allowed, why := e.admit(exposure.UDP, s.tuple)
	if why != admitted {
		s.endLocked()
		return false
	}
	others := slices.DeleteFunc(allowed, func(addr netip.AddrPort) bool { return addr == s.backend })
	untried := slices.DeleteFunc(slices.Clone(s.untried), func(addr netip.AddrPort) bool { return !slices.Contains(others, addr) })
	if e.attachLocked(s, untried) == nil {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.untried, s.refused, s.replied, s.resend = others, true, false, false
	return false
}
