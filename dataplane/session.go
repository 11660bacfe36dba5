package dataplane

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// maxResent is the largest datagram that is kept for another backend address.
	maxResent = 2048
	// sessionCost is what a session holds apart from its mapping.
	sessionCost = 1<<10 + maxResent
)

// session is one client's UDP traffic to one frontend.
type session struct {
	udpFlow

	// mu guards the rest. Changing the first three takes Engine.mu as well, so either will do to read them.
	mu      sync.Mutex
	mapping *mapping
	backend netip.AddrPort
	untried []netip.AddrPort // the addresses to fall back on

	follower follower
	vetted   uint16 // another port of the backend's host that is known not to be a mapping's
	replied  bool
	refused  bool // no address took the client's latest datagram
	sent     int
	sentAt   time.Duration // by the clock
	// last is the latest datagram. resend is set while that may need sending elsewhere.
	last   []byte
	resend bool
}

func (s *session) GiveWay() { s.giveWay(s, s.IsSpent()) }

func (s *session) IsSpent() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refused || limit.IsSpent(s.sent, s.replied, s.idleFor())
}

// leadsTo needs Engine.mu.
func (s *session) leadsTo(addrs []netip.AddrPort) bool { return slices.Contains(addrs, s.backend) }

// noteSent notes a datagram from the client, and says where it goes. One of the two
// addresses may be zero.
func (s *session) noteSent(datagram []byte) (m *mapping, own, followed netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sent++
	s.sentAt, s.refused = time.Duration(s.active.Load()), false
	toOwn, toFollowed := s.follower.route(datagram, s.sentAt)
	s.resend = len(datagram) <= maxResent && (!s.replied && len(s.untried) > 0 || s.follower.needsResend())
	if s.resend {
		s.last = append(s.last[:0], datagram...)
	}
	if toOwn {
		own = s.backend
	}
	if toFollowed {
		followed = netip.AddrPortFrom(s.backend.Addr(), s.follower.port)
	}
	return s.mapping, own, followed
}

// inbound notes a datagram from the backend's host, and reports whether the client may have it.
func (s *session) inbound(from netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case from == s.backend:
		s.follower.heardOwn()
	case from.Addr() != s.backend.Addr(), !s.follower.heardOther(from.Port()):
		return false
	}
	s.replied, s.refused = true, false
	s.resend = s.resend && s.follower.needsResend()
	return true
}

// takeLastLocked returns the datagram that is to be sent again, if there is one.
func (s *session) takeLastLocked() (datagram []byte, ok bool) {
	if !s.resend {
		return nil, false
	}
	datagram = s.last
	s.last, s.resend = nil, false
	s.sent-- // noteSent will count it again
	return datagram, true
}

// unfollow returns to the backend's own port, if closed is the followed one.
func (s *session) unfollow(closed netip.AddrPort) (datagram []byte, resend bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if closed != netip.AddrPortFrom(s.backend.Addr(), s.follower.port) {
		return nil, false
	}
	s.follower.closed()
	return s.takeLastLocked()
}

// evidence is how well a session explains a datagram from another port of its backend's host.
type evidence struct {
	follows, awaitsTFTP, vetted bool
	sentAt                      time.Duration
}

func (s *session) evidenceFor(port uint16, isTFTPAnswer bool) evidence {
	s.mu.Lock()
	defer s.mu.Unlock()
	return evidence{
		follows: s.follower.port == port, awaitsTFTP: s.follower.awaiting && isTFTPAnswer, vetted: s.vetted == port,
		sentAt: s.sentAt,
	}
}

func (c evidence) beats(other evidence) bool {
	switch {
	case c.follows != other.follows:
		return c.follows
	case c.awaitsTFTP != other.awaitsTFTP:
		return c.awaitsTFTP
	default:
		return c.sentAt > other.sentAt
	}
}
