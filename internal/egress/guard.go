package egress

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/tsappliance/tsappliance/internal/backend"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Guard knows the sockets that lead into the tailnet. Whoever reaches one has the node's rights,
// so no exposure may lead a peer there. The zero value is ready to use.
type Guard struct {
	mu     sync.RWMutex
	closed map[guardedPort][]exposure.Socket
}

type guardedPort struct {
	protocol exposure.Protocol
	port     uint16
}

// Forbids reports whether a flow to addr would reach such a socket.
func (g *Guard) Forbids(protocol exposure.Protocol, addr netip.AddrPort) bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	for _, s := range g.closed[guardedPort{protocol, addr.Port()}] {
		if s.Addr.Addr().WithZone("") == addr.Addr().WithZone("") || s.IsWildcard() && backend.IsLocal(addr.Addr()) {
			return true
		}
	}
	return false
}

func (g *Guard) add(sockets ...exposure.Socket) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed == nil {
		g.closed = map[guardedPort][]exposure.Socket{}
	}
	for _, s := range sockets {
		key := guardedPort{s.Protocol, s.Addr.Port()}
		g.closed[key] = append(g.closed[key], s)
	}
}

// remove undoes one add.
func (g *Guard) remove(sockets ...exposure.Socket) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range sockets {
		key := guardedPort{s.Protocol, s.Addr.Port()}
		i := slices.Index(g.closed[key], s)
		g.closed[key] = slices.Delete(g.closed[key], i, i+1)
		if len(g.closed[key]) == 0 {
			delete(g.closed, key)
		}
	}
}

// guarded returns the sockets of a Plan, and the Services in front of them.
func guarded(plan *exposure.Plan) (sockets []exposure.Socket) {
	for _, e := range plan.Outbound.Sockets {
		if e.Role == exposure.EgressDNS {
			continue
		}
		if !e.Failed { // or it is another program's; a listener guards itself once it has it
			sockets = append(sockets, e.Socket)
		}
		for _, front := range e.Fronts {
			sockets = append(sockets, exposure.Socket{Protocol: e.Socket.Protocol, Addr: front})
		}
	}
	return sockets
}
