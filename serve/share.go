package serve

import (
	"cmp"
	"errors"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

var errGaveWay = errors.New("its room has gone to an app or a peer that had less")

// ownerOf says whose shares a caller's use of an object counts against.
func (s *Server) ownerOf(from *caller, object exposure.Origin) limit.Owner {
	return limit.Owner{App: cmp.Or(s.opts.App, object.Namespace()), Peer: from.peer}
}

// countAgainst gives the connection to the app that it is now used for, here and in the engine.
// Namespaces may share a port, so only a request can tell.
func (c *callerConn) countAgainst(app string) {
	c.appMu.Lock()
	defer c.appMu.Unlock()
	if c.app == app {
		return
	}
	c.app = app
	c.slot.MoveTo(app)
	c.charge.MoveTo(app)
	if engines, ok := c.accepted.(interface{ CountAgainst(app string) }); ok {
		engines.CountAgainst(app)
	}
}

// GiveWay breaks the connection under whoever is using it, who then closes it as usual.
func (c *callerConn) GiveWay() {
	if c.closed.Load() || c.gaveWay.Swap(true) {
		return
	}
	c.server.metrics.refuse(refusedGaveWay)
	if lingering, ok := c.accepted.(interface{ SetLinger(int) error }); ok {
		_ = lingering.SetLinger(0) // fails only if it is closed already
	}
	_ = c.accepted.Close() // there is nobody left to tell
}

// IsSpent is always false. An idle connection may be about to carry a request, which its client would not repeat.
func (*callerConn) IsSpent() bool { return false }

// GiveWay ends the connection too. Nothing else frees a request that waits for a client which is not reading.
func (x *exchange) GiveWay() {
	x.abort(errGaveWay)
	x.conn.GiveWay()
}

// IsSpent is always false, since followClient ends a request whose client has gone.
func (*exchange) IsSpent() bool { return false }
