package httpclient

import (
	"strings"
	"sync"
	"sync/atomic"
)

// Session is one client connection's share of the backends. NTLM and Negotiate log in a
// connection, not a request, so a connection that has carried such a login stays with its
// Session. The zero value is ready to use.
type Session struct {
	// used spares the lock to the Sessions that have never logged in.
	used atomic.Bool

	mu     sync.Mutex
	kept   map[*Group]*conn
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

// Close ends the logins.
func (s *Session) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.kept {
		c.close()
	}
	s.kept, s.closed = nil, true
}
