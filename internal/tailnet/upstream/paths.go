package upstream

import (
	"context"
	"expvar"
	"net/netip"
	"reflect"
	"slices"

	"tailscale.com/net/netmon"
	"tailscale.com/types/views"
	"tailscale.com/wgengine/magicsock"
)

// SetEndpoints tells peers of more addresses at which they can reach the node.
func (inner *Internals) SetEndpoints(addrs []netip.AddrPort) {
	inner.backend.MagicConn().SetStaticEndpoints(views.SliceOf(addrs))
}

// NATReport is what STUN has shown of the way out.
type NATReport struct {
	// Tried is set once STUN has been tried, and Unanswered if that was in vain.
	Tried, Unanswered bool
	// Public is the IPv4 address that a relay sees, and Translated is set if that is not the host's own.
	Public     netip.Addr
	Translated bool
	// PortVaries is set if each destination sees another port.
	PortVaries bool
}

// NATReport is empty until STUN has been tried.
func (inner *Internals) NATReport(ctx context.Context) NATReport {
	report := inner.backend.MagicConn().GetLastNetcheckReport(ctx)
	if report == nil {
		return NATReport{}
	}
	nat := NATReport{
		Tried: true, Unanswered: !report.UDP,
		Public: report.GlobalV4.Addr(), PortVaries: report.MappingVariesByDestIP.EqualBool(true),
	}
	nat.Translated = nat.Public.IsValid() && !hasAddress(inner.backend.NetMon().InterfaceState(), nat.Public)
	return nat
}

func hasAddress(host *netmon.State, addr netip.Addr) bool {
	for _, prefixes := range host.InterfaceIPs {
		if slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Addr() == addr }) {
			return true
		}
	}
	return false
}

// Traffic counts the bytes of the tunnel. Relayed is the part of both directions that went through DERP.
type Traffic struct{ Received, Sent, Relayed int64 }

type byteCounters struct{ received, sent *expvar.Int }

// findCounters reaches for what tsnet offers only as text, which would be printed and parsed every few seconds.
func (ext *extension) findCounters(conn *magicsock.Conn) {
	ext.counters = map[string]byteCounters{}
	for _, path := range []string{"DERP", "IPv4", "IPv6", "PeerRelayIPv4", "PeerRelayIPv6"} {
		received := reach[expvar.Int](ext, reflect.ValueOf(conn), "metrics", "inboundBytes"+path+"Total")
		sent := reach[expvar.Int](ext, reflect.ValueOf(conn), "metrics", "outboundBytes"+path+"Total")
		if received != nil && sent != nil {
			ext.counters[path] = byteCounters{received, sent}
		}
	}
}

// Traffic returns the counts since tsnet started.
func (inner *Internals) Traffic() (t Traffic) {
	for path, counters := range inner.counters {
		received, sent := counters.received.Value(), counters.sent.Value()
		t.Received += received
		t.Sent += sent
		if path == "DERP" {
			t.Relayed = received + sent
		}
	}
	return t
}
