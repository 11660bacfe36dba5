package node

import (
	"context"
	"expvar"
	"net/netip"
	"reflect"
	"slices"

	"tailscale.com/net/netmon"
	"tailscale.com/types/views"
)

func (inner *internals) setEndpoints(addrs []netip.AddrPort) {
	inner.localBackend.MagicConn().SetStaticEndpoints(views.SliceOf(addrs))
}

func (inner *internals) natReport(ctx context.Context) natReport {
	report := inner.localBackend.MagicConn().GetLastNetcheckReport(ctx)
	if report == nil {
		return natReport{}
	}
	nat := natReport{tried: true, unanswered: !report.UDP, public: report.GlobalV4.Addr(), portVaries: report.MappingVariesByDestIP.EqualBool(true)}
	nat.translated = nat.public.IsValid() && !hasAddress(inner.localBackend.NetMon().InterfaceState(), nat.public)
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

// byteCounter returns nil if tsnet has no such counter. It offers them only as text, which
// would be printed and parsed every few seconds for each node.
func (inner *internals) byteCounter(direction, path string) *expvar.Int {
	metrics := reflect.ValueOf(inner.localBackend.MagicConn()).Elem().FieldByName("metrics")
	if metrics.Kind() != reflect.Pointer || metrics.IsNil() {
		return nil
	}
	field := metrics.Elem().FieldByName(direction + "Bytes" + path + "Total")
	if !field.IsValid() || field.Type() != reflect.TypeFor[expvar.Int]() {
		return nil
	}
	return (*expvar.Int)(field.Addr().UnsafePointer())
}

var countedPaths = []string{"DERP", "IPv4", "IPv6", "PeerRelayIPv4", "PeerRelayIPv6"}

func (inner *internals) traffic() (t Traffic) {
	count := func(direction, path string) int64 {
		if counter := inner.byteCounter(direction, path); counter != nil {
			return counter.Value()
		}
		return 0
	}
	for _, path := range countedPaths {
		received, sent := count("inbound", path), count("outbound", path)
		t.Received += received
		t.Sent += sent
		if path == "DERP" {
			t.Relayed = received + sent
		}
	}
	return t
}
