package node

import (
	"reflect"
	"time"

	"github.com/tailscale/wireguard-go/device"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/types/key"
	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/magicsock"
)

// hearOfHandshakes notes each one that a relay brings, even from a peer that tsnet does
// not know. If the field has gone, only this sign of a lost update is lost.
func (r *repeatedCalls) hearOfHandshakes(conn *magicsock.Conn) {
	type hook = func(region int, peer key.NodePublic, message []byte) (handled bool)
	field := reflect.ValueOf(conn).Elem().FieldByName("onDERPRecv")
	if !field.IsValid() || field.Type() != reflect.TypeFor[hook]() {
		return
	}
	*(*hook)(field.Addr().UnsafePointer()) = func(_ int, peer key.NodePublic, message []byte) bool {
		if len(message) == device.MessageInitiationSize && message[0] == device.MessageInitiationType {
			r.note(caller{peer: peer}, time.Now())
		}
		return false
	}
}

// hearOfRefusals notes each connection that the access rules are about to refuse.
func (r *repeatedCalls) hearOfRefusals(wrapper *tstun.Wrapper, backend *ipnlocal.LocalBackend) {
	isRefused := func(p *packet.Parsed) bool {
		rules := wrapper.GetFilter()
		if rules == nil || rules.RunIn(p, 0) == filter.Accept {
			return false
		}
		peerAPI, _ := backend.GetPeerAPIPort(p.Dst.Addr())
		return p.Dst.Port() != peerAPI
	}
	next := wrapper.PreFilterPacketInboundFromWireGuard
	wrapper.PreFilterPacketInboundFromWireGuard = func(p *packet.Parsed, w *tstun.Wrapper) filter.Response {
		if p.IsTCPSyn() && isRefused(p) {
			r.note(caller{addr: p.Src.Addr()}, time.Now())
		}
		if next == nil {
			return filter.Accept
		}
		return next(p, w)
	}
}
