package upstream

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/wgengine/magicsock"
)

// discoState is what tsnet's path discovery keeps to itself.
type discoState struct {
	conn reflect.Value
	mu   sync.Locker
	keys interface{ Private() key.DiscoPrivate }
	// endpoints and homeRelay need mu.
	endpoints *[]tailcfg.Endpoint
	homeRelay *int
}

func (ext *extension) findDisco(conn *magicsock.Conn) {
	// reflect panics if a field has gone or has another type.
	defer func() {
		if cause := recover(); cause != nil {
			ext.missing = append(ext.missing, fmt.Sprint("path discovery: ", cause))
		}
	}()
	state := &discoState{conn: reflect.ValueOf(conn).Elem()}
	state.mu = privateField(state.conn, "mu").Addr().Interface().(sync.Locker)
	state.keys = privateField(state.conn, "discoAtomic").Addr().Interface().(interface{ Private() key.DiscoPrivate })
	state.endpoints = privateField(state.conn, "lastEndpoints").Addr().Interface().(*[]tailcfg.Endpoint)
	state.homeRelay = privateField(state.conn, "myDerp").Addr().Interface().(*int)
	trial := madeUpPeer(state.peers().Type().Elem())
	pongSources(trial)
	bestWay(trial)
	ext.disco = state
}

func (d *discoState) peers() reflect.Value {
	return privateField(privateField(d.conn, "peerMap"), "byNodeKey")
}

// addressesSeenBy returns every address at which a peer may be reaching this node: the node's
// own endpoints, and those that the peer has named in its pongs, which differ behind a NAT.
func (d *discoState) addressesSeenBy(peer key.NodePublic) []netip.AddrPort {
	d.mu.Lock()
	defer d.mu.Unlock()
	addrs := d.endpointsLocked()
	if info := d.peers().MapIndex(reflect.ValueOf(peer)); info.IsValid() {
		addrs = append(addrs, pongSources(info)...)
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	return slices.Compact(addrs)
}

func (d *discoState) endpointsLocked() (addrs []netip.AddrPort) {
	for _, endpoint := range *d.endpoints {
		addrs = append(addrs, endpoint.Addr)
	}
	return addrs
}

// WayTo returns the address of the best path to a peer, or else the one that stands for its relay.
func (inner *Internals) WayTo(peer key.NodePublic) netip.AddrPort {
	d := inner.disco
	if d == nil {
		return netip.AddrPort{}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if info := d.peers().MapIndex(reflect.ValueOf(peer)); info.IsValid() {
		return bestWay(info)
	}
	return netip.AddrPort{}
}

// lockEndpoint returns the endpoint of a *magicsock.peerInfo, and the lock that it has taken.
func lockEndpoint(info reflect.Value) (reflect.Value, sync.Locker) {
	endpoint := privateField(info.Elem(), "ep").Elem()
	mu := privateField(endpoint, "mu").Addr().Interface().(sync.Locker)
	mu.Lock()
	return endpoint, mu
}

func bestWay(info reflect.Value) netip.AddrPort {
	endpoint, mu := lockEndpoint(info)
	defer mu.Unlock()
	best := privateField(privateField(endpoint, "bestAddr"), "ap").Interface().(netip.AddrPort)
	return cmp.Or(best, privateField(endpoint, "derpAddr").Interface().(netip.AddrPort))
}

// pongSources reads the latest pong on each path.
func pongSources(info reflect.Value) (sources []netip.AddrPort) {
	endpoint, mu := lockEndpoint(info)
	defer mu.Unlock()
	for _, path := range privateField(endpoint, "endpointState").Seq2() {
		pongs, latest := privateField(path.Elem(), "recentPongs"), int(privateField(path.Elem(), "recentPong").Uint())
		if latest < pongs.Len() {
			sources = append(sources, privateField(pongs.Index(latest), "pongSrc").Interface().(netip.AddrPort))
		}
	}
	return sources
}

// madeUpPeer returns a *magicsock.peerInfo with one pong, on which those can be tried at the start.
func madeUpPeer(infoType reflect.Type) reflect.Value {
	info := reflect.New(infoType.Elem())
	endpoint := privateField(info.Elem(), "ep")
	endpoint.Set(reflect.New(endpoint.Type().Elem()))
	paths := privateField(endpoint.Elem(), "endpointState")
	paths.Set(reflect.MakeMap(paths.Type()))
	path := reflect.New(paths.Type().Elem().Elem())
	paths.SetMapIndex(reflect.Zero(paths.Type().Key()), path)
	pongs := privateField(path.Elem(), "recentPongs")
	pongs.Set(reflect.MakeSlice(pongs.Type(), 1, 1))
	return info
}

// HomeRelay returns the region of the node's own relay, or 0 before it has chosen one.
func (inner *Internals) HomeRelay() int {
	if inner.disco == nil {
		return 0
	}
	inner.disco.mu.Lock()
	defer inner.disco.mu.Unlock()
	return *inner.disco.homeRelay
}

// Endpoints returns none until the node has chosen its relay too. tsnet sends both to control at once.
func (inner *Internals) Endpoints() []netip.AddrPort {
	if inner.HomeRelay() == 0 {
		return nil
	}
	inner.disco.mu.Lock()
	defer inner.disco.mu.Unlock()
	return inner.disco.endpointsLocked()
}

// DiscoKey returns the key by which peers find a path to this process. Each start makes a new one.
func (inner *Internals) DiscoKey() key.DiscoPublic { return inner.backend.MagicConn().DiscoPublicKey() }
