package tailnet

import (
	"net"
	"sync"
)

// Gate is a server's listener, through which a test can take the server away.
type Gate struct {
	net.Listener

	mu   sync.Mutex
	shut bool
	open map[*gatedConn]struct{}
}

func newGate(ln net.Listener) *Gate { return &Gate{Listener: ln, open: map[*gatedConn]struct{}{}} }

// SetShut with true ends every connection, and each new one until it is called with false.
func (g *Gate) SetShut(shut bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.shut = shut; shut {
		for conn := range g.open {
			_ = conn.Conn.Close() // its server sees that, and calls Close
		}
	}
}

// Accept returns the next connection that comes while the gate is open.
func (g *Gate) Accept() (net.Conn, error) {
	for {
		conn, err := g.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if gated := (&gatedConn{conn, g}); g.admit(gated) {
			return gated, nil
		}
		_ = conn.Close()
	}
}

func (g *Gate) admit(conn *gatedConn) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.shut {
		g.open[conn] = struct{}{}
	}
	return !g.shut
}

type gatedConn struct {
	net.Conn
	gate *Gate
}

func (c *gatedConn) Close() error {
	c.gate.mu.Lock()
	delete(c.gate.open, c)
	c.gate.mu.Unlock()
	return c.Conn.Close()
}
