package backend

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// ClosedSockets are those that lead into the tailnet. Whoever reaches one has the node's rights,
// so no exposure may lead a peer there. The zero value is ready to use.
type ClosedSockets struct {
	mu     sync.RWMutex
	closed map[closedPort][]exposure.Socket
}

type closedPort struct {
	protocol exposure.Protocol
	port     uint16
}

// Forbids reports whether a flow to addr would reach such a socket.
func (c *ClosedSockets) Forbids(protocol exposure.Protocol, addr netip.AddrPort) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, s := range c.closed[closedPort{protocol, addr.Port()}] {
		if s.Addr.Addr().WithZone("") == addr.Addr().WithZone("") || s.IsWildcard() && IsLocal(addr.Addr()) {
			return true
		}
	}
	return false
}

// Add closes sockets to peers.
func (c *ClosedSockets) Add(sockets ...exposure.Socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed == nil {
		c.closed = map[closedPort][]exposure.Socket{}
	}
	for _, s := range sockets {
		key := closedPort{s.Protocol, s.Addr.Port()}
		c.closed[key] = append(c.closed[key], s)
	}
}

// Remove undoes one Add.
func (c *ClosedSockets) Remove(sockets ...exposure.Socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range sockets {
		key := closedPort{s.Protocol, s.Addr.Port()}
		i := slices.Index(c.closed[key], s)
		c.closed[key] = slices.Delete(c.closed[key], i, i+1)
		if len(c.closed[key]) == 0 {
			delete(c.closed, key)
		}
	}
}
