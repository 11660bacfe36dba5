package upstream

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"

	"tailscale.com/control/controlclient"
	"tailscale.com/envknob"
	"tailscale.com/health"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/views"

	"tailscale.com/wgengine/filter"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Internals are the parts of one running tsnet that it does not hand out.
type Internals struct {
	backend *ipnlocal.LocalBackend
	control atomic.Pointer[controlclient.Client]
	buffers *bufferBudget
	// counters has tsnet's counts of bytes, by path.
	counters map[string]byteCounters
	// peerNews counts the updates that have changed a peer.
	peerNews atomic.Uint64
	// sessions and disco are nil if a reach for them found nothing.
	sessions *sessionTable
	disco    *discoState
	echoes   atomic.Pointer[echoes] // nil unless some are awaited
}

// Peer returns the node that has or routes src. Unlike WhoIs, it does not take tsnet's main lock,
// which is held while the state store is written. Nor do User and Caps. A nil Internals has no peers.
func (inner *Internals) Peer(src netip.Addr) (tailcfg.NodeView, bool) {
	if inner == nil || !src.IsValid() {
		return tailcfg.NodeView{}, false
	}
	peer, ok := inner.backend.PeerForIP(src)
	return peer.Node, ok
}

// User returns a user's profile.
func (inner *Internals) User(id tailcfg.UserID) (tailcfg.UserProfileView, bool) {
	return inner.backend.UserProfile(id)
}

// Caps returns the capabilities that src has been granted at dst.
func (inner *Internals) Caps(src, dst netip.Addr) tailcfg.PeerCapMap {
	return inner.backend.PeerCapsForIP(src, dst)
}

// HearsControl reports whether a poll is open now. tsnet's health warning waits eight minutes.
func (inner *Internals) HearsControl() bool {
	return inner.backend.HealthTracker().GetInPollNetMap()
}

// PollAfresh ends the poll for the network map. The next one starts with all of it.
func (inner *Internals) PollAfresh() {
	if client := inner.control.Load(); client != nil && inner.HearsControl() {
		(*client).SetPaused(true)
		(*client).SetPaused(false)
	}
}

// SendUpdate has tsnet repeat to control what it last said of this node, as it does
// whenever an endpoint changes. That is one small request, in order with its others.
func (inner *Internals) SendUpdate() {
	if client := inner.control.Load(); client != nil && inner.HearsControl() {
		(*client).SetDiscoPublicKey(inner.DiscoKey())
	}
}

// PollWhileStopped fetches one network map, after which a stopped tsnet pauses again.
func (inner *Internals) PollWhileStopped() {
	if client := inner.control.Load(); client != nil {
		(*client).SetPaused(false)
	}
}

// Health returns tsnet's present warnings.
func (inner *Internals) Health() *health.State {
	return inner.backend.HealthTracker().CurrentState()
}

// ForgetLogsRequired clears a warning that tsnet would keep for good.
func (inner *Internals) ForgetLogsRequired() {
	inner.backend.HealthTracker().SetLocalLogConfigHealth(nil)
}

// Details are what tsnet knows of the node, and its status does not say.
type Details struct {
	// LogsRequired is set while the tailnet has flow logs on, and this node uploads none.
	LogsRequired bool
	// Stopped is set from when tsnet stops itself for that, until it is started again.
	Stopped bool
	// SignCommand is set while tailnet lock shuts the node out, and lets it in.
	SignCommand  string
	PeerAPIPorts []uint16
	// Port is WireGuard's.
	Port uint16
	// IsCached is set while the network map is not from control.
	IsCached bool
}

// IsStopped reports whether tsnet has stopped itself.
func (inner *Internals) IsStopped() bool { return !inner.backend.Prefs().WantRunning() }

// Details returns them for a node that has addrs. It takes tsnet's main lock.
func (inner *Internals) Details(addrs []netip.Addr) Details {
	s := Details{Stopped: inner.IsStopped(), Port: inner.backend.MagicConn().LocalPort()}
	for _, addr := range addrs {
		if port, ok := inner.backend.GetPeerAPIPort(addr); ok {
			s.PeerAPIPorts = append(s.PeerAPIPorts, port)
		}
	}
	nm := inner.backend.NetMapNoPeers()
	if nm == nil || !nm.SelfNode.Valid() {
		return s
	}
	s.IsCached = nm.Cached
	s.LogsRequired = envknob.NoLogsNoSupport() && nm.HasCap(tailcfg.CapabilityDataPlaneAuditLogs)
	// tsnet checks its signature only if it could fetch and store the lock's authority.
	unsigned := nm.TKAEnabled && nm.HasCap(tailcfg.CapabilityTailnetLock) && nm.SelfNode.KeySignature().Len() == 0
	if unsigned || inner.backend.HealthTracker().TKAHealth() != nil { //nolint:staticcheck // the lock sets no newer kind of warning
		rotationKey := inner.backend.TailnetLockStatus().PublicKey
		s.SignCommand = fmt.Sprintf("tailscale lock sign %s %s", nm.SelfNode.Key(), rotationKey.CLIString())
	}
	return s
}

// Self returns this node as control last described it.
func (inner *Internals) Self() tailcfg.NodeView {
	if nm := inner.backend.NetMapNoPeers(); nm != nil {
		return nm.SelfNode
	}
	return tailcfg.NodeView{}
}

// AccessRules returns the packet filter as control wrote it. The map without peers has that of the last full update.
func (inner *Internals) AccessRules() (rules views.Slice[tailcfg.FilterRule]) {
	if nm := inner.backend.NetMapWithPeers(); nm != nil {
		return nm.PacketFilterRules
	}
	return rules
}

// OnlinePeers leaves out the peers that control says are offline.
func (inner *Internals) OnlinePeers() []tailcfg.NodeView {
	return inner.backend.NodeBackend().AppendMatchingPeers(nil, func(peer tailcfg.NodeView) bool {
		return peer.Online().GetOr(true)
	})
}

// PeerNews grows with each update from control that adds, changes or removes a peer.
func (inner *Internals) PeerNews() uint64 { return inner.peerNews.Load() }

// peerList is tsnet's table of the peers. Unlike AppendMatchingPeers, it does not sort them.
type peerList interface{ Peers() []tailcfg.NodeView }

// Peers has those that are offline too.
func (inner *Internals) Peers() []tailcfg.NodeView {
	if inner == nil {
		return nil
	}
	if list, ok := inner.backend.NodeBackend().(peerList); ok {
		return list.Peers()
	}
	return inner.backend.NodeBackend().AppendMatchingPeers(nil, func(tailcfg.NodeView) bool { return true })
}

// nameIndex is tsnet's table of the nodes, by their short and their full names.
type nameIndex interface {
	NodeByName(string) (tailcfg.NodeID, bool)
	NodeByID(tailcfg.NodeID) (tailcfg.NodeView, bool)
}

// Named finds a node by its short or its full name.
func (inner *Internals) Named(name string) (tailcfg.NodeView, bool) {
	index, ok := inner.backend.NodeBackend().(nameIndex)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	id, ok := index.NodeByName(name)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	return index.NodeByID(id)
}

// DNS returns the domain of MagicDNS, and settings that must not be changed.
func (inner *Internals) DNS() (string, *tailcfg.DNSConfig) {
	nm := inner.backend.NetMapNoPeers()
	if nm == nil {
		return "", new(tailcfg.DNSConfig)
	}
	return strings.ToLower(strings.TrimSuffix(nm.MagicDNSSuffix(), ".")), &nm.DNS
}

// RouteTo returns the route by which a peer gets the packets for addr.
func (inner *Internals) RouteTo(addr netip.Addr) (netip.Prefix, bool) {
	peer, ok := inner.backend.PeerForIP(addr)
	return peer.Route, ok && !peer.IsSelf
}

// HasSuggestedExitNode reports whether tsnet has an exit node to choose.
func (inner *Internals) HasSuggestedExitNode() bool {
	suggested := inner.backend.NodeBackend().AppendMatchingPeers(nil, func(peer tailcfg.NodeView) bool {
		return peer.CapMap().Contains(tailcfg.NodeAttrSuggestExitNode) && tsaddr.ContainsExitRoutes(peer.AllowedIPs())
	})
	return len(suggested) > 0
}

// AdmitsUDP reports whether the access rules let a peer open a UDP flow.
func (inner *Internals) AdmitsUDP(flow exposure.Flow) bool {
	peer, known := inner.Peer(flow.Src.Addr())
	rules := inner.backend.Sys().Tun.Get().GetFilter()
	return (!known || !peer.IsJailed()) && rules != nil &&
		rules.Check(flow.Src.Addr(), flow.Dst.Addr(), flow.Dst.Port(), ipproto.UDP) == filter.Accept
}
