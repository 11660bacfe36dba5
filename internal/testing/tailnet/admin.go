package tailnet

import (
	"reflect"
	"slices"
	"sync"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// Admin has the switches of the hosted admin console: flow logs, key expiry, cached maps and tailnet
// lock. Each applies to the nodes that there are, and to those that join later.
type Admin struct {
	tailnet *Tailnet

	// mu is the control server's own, and guards what follows. The server has no call
	// that changes one field of a node without undoing what the node reports meanwhile.
	mu       *sync.Mutex
	nodes    *map[key.NodePublic]*tailcfg.Node
	flowLogs bool
	mapCache bool
	lockKey  key.NLPrivate // zero until the lock is enabled
	lifetime time.Duration
	expiries map[key.NodePublic]time.Time
}

// NewAdmin starts with every switch off. A Tailnet can have only one.
func NewAdmin(t *Tailnet) *Admin {
	server := reflect.ValueOf(t.Control).Elem()
	a := &Admin{
		tailnet:  t,
		mu:       (*sync.Mutex)(server.FieldByName("mu").Addr().UnsafePointer()),
		nodes:    (*map[key.NodePublic]*tailcfg.Node)(server.FieldByName("nodes").Addr().UnsafePointer()),
		expiries: map[key.NodePublic]time.Time{},
	}
	t.Control.SetOnMapRequest(func(key.NodePublic) { a.applyLocked() })
	return a
}

// SetFlowLogs turns network flow logs on or off. While they are on, a node that
// uploads no logs stops itself. No node is told where to send them.
func (a *Admin) SetFlowLogs(on bool) { a.change(func() { a.flowLogs = on }) }

// SetMapCache grants or withdraws the node attribute cache-network-maps.
func (a *Admin) SetMapCache(on bool) { a.change(func() { a.mapCache = on }) }

// SetKeyLifetime makes the key of each untagged node expire after lifetime, counted
// from now or from its login. Zero turns expiry off.
func (a *Admin) SetKeyLifetime(lifetime time.Duration) {
	a.change(func() {
		for nodeKey := range a.expiries {
			if node := (*a.nodes)[nodeKey]; node != nil {
				node.KeyExpiry = time.Time{}
			}
		}
		clear(a.expiries)
		a.lifetime = lifetime
	})
}

// SetTags gives a node these tags and no others.
func (a *Admin) SetTags(node key.NodePublic, tags ...string) {
	a.change(func() { (*a.nodes)[node].Tags = tags })
}

// DeleteQuietly deletes a node as headscale does, which leaves its poll open.
func (a *Admin) DeleteQuietly(node key.NodePublic) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(*a.nodes, node)
}

func (a *Admin) change(edit func()) {
	a.mu.Lock()
	edit()
	a.applyLocked()
	a.mu.Unlock()
	a.tailnet.Control.SetNodeCapMap(key.NodePublic{}, nil) // sends every node a new map
}

func (a *Admin) applyLocked() {
	for _, node := range *a.nodes {
		setCapability(node, tailcfg.CapabilityDataPlaneAuditLogs, a.flowLogs)
		setCapability(node, tailcfg.NodeAttrCacheNetworkMaps, a.mapCache)
		setCapability(node, tailcfg.CapabilityTailnetLock, !a.lockKey.IsZero())
		if _, set := a.expiries[node.Key]; !set && a.lifetime > 0 && len(node.Tags) == 0 {
			node.KeyExpiry = time.Now().Add(a.lifetime)
			a.expiries[node.Key] = node.KeyExpiry
		}
	}
}

// setCapability uses the older list, which clients merge into the map that Services use.
func setCapability(node *tailcfg.Node, capability tailcfg.NodeCapability, on bool) {
	node.Capabilities = slices.DeleteFunc(node.Capabilities, func(c tailcfg.NodeCapability) bool { return c == capability }) //nolint:staticcheck // the control server of the tests still sets these
	if on {
		node.Capabilities = append(node.Capabilities, capability) //nolint:staticcheck // the control server of the tests still sets these
	}
}
