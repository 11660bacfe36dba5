package httpclient

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// maxBound is how many connections that have carried a body one Session may keep.
const maxBound = 256

// Session is one client connection's share of the backends. Two kinds of connection stay with it:
//   - One that has carried a login of NTLM or Negotiate, which log in a connection, not a request.
//   - One that has carried a body. A backend that leaves the body unread takes it for the next
//     request, and answers that in place of the real one.
//
// Nothing wider than the client's connection could stand for one caller: many hosts share the
// address of a router or a NAT, and the identity of a node that proxies for them.
//
// The zero value is ready to use.
type Session struct {
	// used spares the lock to the Sessions that have never logged in.
	used atomic.Bool
	// postedAt is when its last request that could not be repeated ended, from epoch on.
	postedAt atomic.Int64

	mu   sync.Mutex
	kept map[*Group]*conn
	// bound has the oldest first. Their endpoints may have closed some since.
	bound  []*conn
	closed bool
}

func (c *Call) hasLogin() bool {
	for _, value := range c.Request.Header["Authorization"] {
		for _, scheme := range [...]string{"ntlm", "nego", "kerberos"} {
			if len(value) >= len(scheme) && strings.EqualFold(value[:len(scheme)], scheme) {
				return true
			}
		}
	}
	return false
}

func (s *Session) endpointIn(g *Group) *endpoint {
	if !s.used.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.kept[g]; c != nil && !c.endpoint.retired.Load() && !c.endpoint.down.Load() {
		return c.endpoint
	}
	return nil
}

func (s *Session) take(e *endpoint) *conn {
	if !s.used.Load() {
		return nil
	}
	s.mu.Lock()
	c := s.kept[e.group]
	delete(s.kept, e.group)
	s.mu.Unlock()
	if c != nil && (c.endpoint != e || !c.isQuiet()) {
		c.close()
		return nil
	}
	return c
}

// keep reports whether it has taken c.
func (s *Session) keep(c *conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.kept[c.endpoint.group] != nil {
		return false
	}
	if s.kept == nil {
		s.kept = map[*Group]*conn{}
	}
	s.kept[c.endpoint.group] = c
	s.used.Store(true)
	return true
}

// bind keeps c for the Session alone, and reports whether there was room.
func (s *Session) bind(c *conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bound = slices.DeleteFunc(s.bound, func(old *conn) bool { return old.closed.Load() })
	if s.closed || len(s.bound) >= maxBound || !c.endpoint.putBound(c) {
		return false
	}
	s.bound = append(s.bound, c)
	return true
}

// takeBound returns nil if the Session has no connection to e that is fit for a request.
func (s *Session) takeBound(e *endpoint) *conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := len(s.bound) - 1; i >= 0; i-- {
		c := s.bound[i]
		if c.endpoint != e {
			continue
		}
		s.bound = slices.Delete(s.bound, i, i+1)
		if e.takeBound(c) && c.isUsable() {
			return c
		}
		c.close()
	}
	return nil
}

// closeBound closes one of the Session's connections to e, if it has any.
func (s *Session) closeBound(e *endpoint) {
	if c := s.takeBound(e); c != nil {
		c.close()
	}
}

// Close closes the connections that the Session keeps.
func (s *Session) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.kept {
		c.close()
	}
	for _, c := range s.bound {
		c.endpoint.takeBound(c)
		c.close()
	}
	s.kept, s.bound, s.closed = nil, nil, true
}
