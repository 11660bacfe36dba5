package httpclient

import (
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// mostGathered is how much a gatherer holds back.
const mostGathered = 8 << 10

// gatherer joins the small writes that come at about the same time. HTTP/2 writes each frame by
// itself, and a system call costs more than a frame. Nothing waits for a timer.
type gatherer struct {
	net.Conn
	// onPanic ends the connection.
	onPanic func()

	// mu is held while the connection is written to, so a peer that does not read holds up the next Write.
	mu      sync.Mutex
	pending []byte
	err     error
}

func (g *gatherer) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.pending)+len(p) > mostGathered {
		g.flushLocked()
	}
	if g.err != nil {
		return 0, g.err
	}
	if len(p) > mostGathered {
		return g.Conn.Write(p)
	}
	if len(g.pending) == 0 {
		go g.flushSoon()
	}
	g.pending = append(g.pending, p...)
	return len(p), nil
}

// flushSoon lets the goroutines that are ready to run go first.
func (g *gatherer) flushSoon() {
	defer contain.Connection(g.onPanic)
	runtime.Gosched()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.flushLocked()
}

// flushLocked leaves a failure for the next Write. The connection's reader meets it too.
func (g *gatherer) flushLocked() {
	if len(g.pending) > 0 && g.err == nil {
		_, g.err = g.Conn.Write(g.pending)
	}
	g.pending = g.pending[:0]
}

// Close first sends what is pending, unless the peer is not reading.
func (g *gatherer) Close() error {
	g.flushAtOnce()
	return g.Conn.Close()
}

func (g *gatherer) flushAtOnce() {
	if !g.mu.TryLock() {
		return
	}
	defer g.mu.Unlock()
	if len(g.pending) > 0 {
		_ = g.SetWriteDeadline(time.Now().Add(lastWriteTimeout)) // a broken connection shows in the write
		g.flushLocked()
	}
}
