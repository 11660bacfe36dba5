package dataplane

import (
	"net/netip"
	"sync"
	"time"

	"tailscale.com/util/lru"

	"github.com/tsappliance/tsappliance/internal/flow/sender"
)

const (
	// maxPaths of them take about a megabyte.
	maxPaths = 4096
	// pathCheck is how often a connection that is sending looks whether its client has moved.
	pathCheck = time.Second
)

// Paths remembers how fast each client can be sent to. Engines may share one. The zero value is ready to use.
type Paths struct {
	mu    sync.Mutex
	known lru.Cache[pathKey, *sender.Path]
}

// pathKey has the client's own address, since the hosts behind one router need not be alike.
type pathKey struct {
	client netip.Addr
	way    netip.AddrPort
}

func (p *Paths) find(key pathKey) *sender.Path {
	p.mu.Lock()
	defer p.mu.Unlock()
	path, found := p.known.GetOk(key)
	if !found {
		path = new(sender.Path)
		p.known.MaxEntries = maxPaths
		p.known.Set(key, path)
	}
	return path
}

// pathFinder returns the Path by which a client is reached at present. It may wait for the tunnel's locks.
type pathFinder func(client netip.Addr) *sender.Path

func (p *Paths) finder(wayTo func(netip.Addr) netip.AddrPort) pathFinder {
	return func(client netip.Addr) *sender.Path {
		key := pathKey{client: client}
		if wayTo != nil {
			key.way = wayTo(client)
		}
		return p.find(key)
	}
}

// followPathLocked lets go of the lock while it looks.
func (h *sendHalf) followPathLocked(now time.Duration) {
	if now < h.pathDue || h.state != established || !h.sender.NeedsPath() {
		return
	}
	h.pathDue = now + pathCheck
	path := h.findPathUnlocked()
	if h.state == established {
		h.sender.Follow(path)
	}
}

func (h *sendHalf) findPathUnlocked() *sender.Path {
	h.mu.Unlock()
	defer h.mu.Lock()
	return h.link.findPath(h.src.Addr())
}
