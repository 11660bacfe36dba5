package node

import (
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"tailscale.com/net/netmon"
	"tailscale.com/net/netns"
	"tailscale.com/net/packet"
	"tailscale.com/net/tsaddr"
	"tailscale.com/net/tstun"
	"tailscale.com/tailcfg"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/logger"
	"tailscale.com/wgengine"
	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/router"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// MarkSockets gives tsnet's own sockets the mark by which they get past the routes of the
// tailnet, as tailscaled's do. It needs CAP_NET_ADMIN. Call it before any node starts.
//
// Keys are minted through Go's default transport, before there is any exit node to go through.
func MarkSockets() {
	netns.SetEnabled(true)
	if transport, ok := http.DefaultTransport.(*http.Transport); ok {
		const timeout = 30 * time.Second
		dialer := net.Dialer{Timeout: timeout, Control: netns.Listener(logger.Discard, netmon.NewStatic()).Control}
		transport.DialContext = dialer.DialContext
	}
}

// hearOfCalls shows the engine what concerns the flows that it has opened, before the access rules do.
func (n *Node) hearOfCalls(wrapper *tstun.Wrapper) {
	next := wrapper.PreFilterPacketInboundFromWireGuard
	if n.hooks.Denied == nil || next == nil {
		return
	}
	wrapper.PreFilterPacketInboundFromWireGuard = func(p *packet.Parsed, w *tstun.Wrapper) filter.Response {
		if p.IPProto == ipproto.UDP && n.hooks.TakeAnswer(exposure.Flow{Src: p.Src, Dst: p.Dst}, p.Buffer()) {
			return filter.DropSilently
		}
		if p.IPProto != ipproto.TSMP {
			return next(p, w)
		}
		if rejected, ok := p.AsTailscaleRejectedHeader(); ok && !rejected.MaybeBroken && rejected.Proto == ipproto.TCP {
			n.hooks.Denied(exposure.Flow{Src: rejected.Src, Dst: rejected.Dst})
		}
		return next(p, w)
	}
}

// routeReader stands in for the router that would set up the host, of which tsnet has none.
type routeReader struct{ node *Node }

func (routeReader) Up() error    { return nil }
func (routeReader) Close() error { return nil }

// Set runs under tsnet's main lock.
func (r routeReader) Set(config *router.Config) error {
	var routes []netip.Prefix
	if config != nil {
		routes = slices.Clone(config.Routes)
	}
	r.node.routes.Store(&routes)
	r.node.hooks.Changed()
	return nil
}

// readRoutes does nothing if the field has moved.
func (n *Node) readRoutes(engine wgengine.Engine) {
	v := reflect.Indirect(reflect.ValueOf(engine))
	if field := v.FieldByName("router"); field.IsValid() && field.Type() == reflect.TypeFor[router.Router]() {
		*(*router.Router)(field.Addr().UnsafePointer()) = routeReader{n}
	}
}

// nameIndex is tsnet's table of the nodes, by their short and their full names.
type nameIndex interface {
	NodeByName(string) (tailcfg.NodeID, bool)
	NodeByID(tailcfg.NodeID) (tailcfg.NodeView, bool)
}

func (inner *internals) named(name string) (tailcfg.NodeView, bool) {
	index, ok := inner.localBackend.NodeBackend().(nameIndex)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	id, ok := index.NodeByName(name)
	if !ok {
		return tailcfg.NodeView{}, false
	}
	return index.NodeByID(id)
}

// dns returns the domain of MagicDNS, and settings that must not be changed.
func (inner *internals) dns() (string, *tailcfg.DNSConfig) {
	nm := inner.localBackend.NetMapNoPeers()
	if nm == nil {
		return "", new(tailcfg.DNSConfig)
	}
	return plainName(nm.MagicDNSSuffix()), &nm.DNS
}

func (inner *internals) routeTo(addr netip.Addr) (netip.Prefix, bool) {
	peer, ok := inner.localBackend.PeerForIP(addr)
	return peer.Route, ok && !peer.IsSelf
}

// hasSuggestedExitNode reports whether tsnet has an exit node to choose.
func (inner *internals) hasSuggestedExitNode() bool {
	suggested := inner.localBackend.NodeBackend().AppendMatchingPeers(nil, func(peer tailcfg.NodeView) bool {
		return peer.CapMap().Contains(tailcfg.NodeAttrSuggestExitNode) && tsaddr.ContainsExitRoutes(peer.AllowedIPs())
	})
	return len(suggested) > 0
}

func (inner *internals) admitsUDP(flow exposure.Flow) bool {
	peer, known := inner.peer(flow.Src.Addr())
	rules := inner.localBackend.Sys().Tun.Get().GetFilter()
	return (!known || !peer.IsJailed()) && rules != nil &&
		rules.Check(flow.Src.Addr(), flow.Dst.Addr(), flow.Dst.Port(), ipproto.UDP) == filter.Accept
}

func (inner *internals) wireguardPort() uint16 { return inner.localBackend.MagicConn().LocalPort() }
