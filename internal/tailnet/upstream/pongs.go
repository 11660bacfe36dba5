package upstream

import (
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"tailscale.com/net/packet"
	"tailscale.com/wgengine/magicsock"
)

// pongGate keeps a node from answering probes of its direct paths, each of which a peer would trust for 6.5 s.
type pongGate struct {
	conn       *magicsock.Conn
	isWithheld func() bool
	// noUDP is tsnet's switch, which control can set too. It stops probes and their answers, but not data.
	noUDP *atomic.Bool

	mu sync.Mutex
	// isShut is set while the gate is what has set the switch.
	isShut bool
}

// gatePongs decides as each probe is read, since those that waited while the process stood still are the first thing that it does.
func (ext *extension) gatePongs(conn *magicsock.Conn) {
	noUDP := reach[atomic.Bool](ext, reflect.ValueOf(conn), "onlyTCP443")
	if noUDP == nil || ext.hooks.WithholdsPongs == nil {
		return
	}
	ext.pongs = &pongGate{conn: conn, isWithheld: ext.hooks.WithholdsPongs, noUDP: noUDP}
	conn.InstallCaptureHook(func(packet.CapturePath, time.Time, []byte, packet.CaptureMeta) { ext.pongs.shutIfWithheld() })
}

// shutIfWithheld may be called on nil, and under any of tsnet's locks.
func (g *pongGate) shutIfWithheld() {
	if g == nil || !g.isWithheld() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	wasSet := g.noUDP.Swap(true)
	if !wasSet && !g.isShut {
		g.isShut = true
		g.openLater()
	}
}

func (g *pongGate) openLater() {
	const lookAgain = 20 * time.Millisecond
	time.AfterFunc(lookAgain, func() {
		if g.isWithheld() {
			g.openLater()
			return
		}
		g.mu.Lock()
		g.isShut = false
		g.noUDP.Store(false)
		g.mu.Unlock()
		g.conn.ReSTUN("pongs-resumed") // a look at the network meanwhile has found no UDP
	})
}
