package upstream

import (
	"net/netip"
	"reflect"

	"github.com/tailscale/wireguard-go/device"
	"go.uber.org/zap"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/key"
	"tailscale.com/wgengine/magicsock"

	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/netstack/gro"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// muteFilterLog stops the packet filter from preparing a debug log line for every
// packet, which takes a clock reading and a process-wide lock.
func (ext *extension) muteFilterLog(wrapper *tstun.Wrapper) {
	flags := reach[filter.RunFlags](ext, reflect.ValueOf(wrapper), "filterFlags")
	if flags != nil && !ext.log.Core().Enabled(zap.DebugLevel) {
		*flags = 0
	}
}

// bypassNetstack leaves tsnet's own stack only the peer API. It would take 4via6 and a Service's
// pings as well, and look for a socket for every packet.
func (ext *extension) bypassNetstack(wrapper *tstun.Wrapper) {
	toNetstack := wrapper.PostFilterPacketInboundFromWireGuard
	wrapper.PostFilterPacketInboundFromWireGuard = func(p *packet.Parsed, w *tstun.Wrapper, g *gro.GRO) (filter.Response, *gro.GRO) {
		if p.IPProto != ipproto.TCP || !ext.isPeerAPI(p.Dst) {
			return filter.Accept, g
		}
		// The access rules let every peer through to this port, so the device must never get it.
		_, g = toNetstack(p, w, g)
		return filter.DropSilently, g
	}
	// This would give tsnet's stack the host's DNS questions, and look at every packet for them.
	wrapper.PreFilterPacketOutboundToWireGuardNetstackIntercept = nil
}

func (ext *extension) isPeerAPI(dst netip.AddrPort) bool {
	port, ok := ext.backend.GetPeerAPIPort(dst.Addr())
	return ok && port == dst.Port()
}

// watchInbound shows the hooks what concerns them of each packet, before the access rules see it.
func (ext *extension) watchInbound(wrapper *tstun.Wrapper) {
	hooks, next := ext.hooks, wrapper.PreFilterPacketInboundFromWireGuard
	wrapper.PreFilterPacketInboundFromWireGuard = func(p *packet.Parsed, w *tstun.Wrapper) filter.Response {
		switch {
		case p.IPProto == ipproto.TCP && p.IsTCPSyn(): // another packet has the flags of an earlier one
			if rules := w.GetFilter(); rules != nil && rules.RunIn(p, 0) != filter.Accept && !ext.isPeerAPI(p.Dst) {
				hooks.Attempt(Source{Addr: p.Src.Addr()})
			}
		case p.IPProto == ipproto.UDP && hooks.TakeAnswer != nil:
			if hooks.TakeAnswer(exposure.Flow{Src: p.Src, Dst: p.Dst}, p.Buffer()) {
				return filter.DropSilently
			}
		case p.IPProto == ipproto.TSMP && hooks.Denied != nil:
			if rejected, ok := p.AsTailscaleRejectedHeader(); ok && !rejected.MaybeBroken && rejected.Proto == ipproto.TCP {
				hooks.Denied(exposure.Flow{Src: rejected.Src, Dst: rejected.Dst})
			}
		}
		if next == nil {
			return filter.Accept
		}
		return next(p, w)
	}
}

// watchHandshakes reports each one that a relay brings, even from a peer that tsnet does not know.
// It also takes the node's own echoes.
func (ext *extension) watchHandshakes(conn *magicsock.Conn) {
	type hook = func(region int, peer key.NodePublic, message []byte) (handled bool)
	field := reach[hook](ext, reflect.ValueOf(conn), "onDERPRecv")
	if field == nil {
		return
	}
	*field = func(_ int, peer key.NodePublic, message []byte) bool {
		if len(message) == device.MessageInitiationSize && message[0] == device.MessageInitiationType {
			ext.hooks.Attempt(Source{Peer: peer})
		}
		return ext.echoes.Load().take(message)
	}
}
