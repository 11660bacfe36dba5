package exposure

import (
	"net/netip"
	"slices"
)

// viaRange holds 4via6 addresses: 32 bits of site ID, then an IPv4 address.
var viaRange = netip.MustParsePrefix("fd7a:115c:a1e0:b1a::/64")

// neverRouted lists what a route or an exit node cannot reach, however wide it
// is: addresses that mean something only to this host or its link. Cloud
// metadata services outside the link-local range count as such: those of
// Alibaba, Azure, Oracle, AWS, Google and Linode.
var neverRouted = prefixes(
	"0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32",
	"::/127", "::ffff:0:0/96", "fe80::/10", "ff00::/8",
	"100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::254/128", "fd20:ce::254/128",
	"fd00:ec2::23/128", "fd00:c1::a9fe:a9fe/128", "fd00:a9fe:a9fe::1/128",
)

// embedding is a range of IPv6 addresses that a gateway takes for IPv4 ones.
type embedding struct {
	prefix netip.Prefix
	// at indexes the four bytes of the IPv4 address.
	at [4]int
	// guessed is set if the range has several layouts, of which only the gateway knows the right one.
	guessed bool
}

var (
	lastBytes  = [4]int{12, 13, 14, 15}
	localNAT64 = netip.MustParsePrefix("64:ff9b:1::/48")
	embeddings = []embedding{
		{prefix: netip.MustParsePrefix("64:ff9b::/96"), at: lastBytes},       // NAT64
		{prefix: netip.MustParsePrefix("::/96"), at: lastBytes},              // IPv4-compatible
		{prefix: netip.MustParsePrefix("::ffff:0:0:0/96"), at: lastBytes},    // SIIT
		{prefix: netip.MustParsePrefix("2002::/16"), at: [4]int{2, 3, 4, 5}}, // 6to4
		{prefix: viaRange, at: lastBytes},
		{localNAT64, lastBytes, true}, {localNAT64, [4]int{9, 10, 11, 12}, true},
		{localNAT64, [4]int{7, 9, 10, 11}, true}, {localNAT64, [4]int{6, 7, 9, 10}, true},
	}
)

// hidesNeverRouted reports whether addr stands for an IPv4 address that is never routed.
func (e embedding) hidesNeverRouted(addr netip.Addr) bool {
	if !e.prefix.Contains(addr) {
		return false
	}
	b := addr.As16()
	inner := netip.AddrFrom4([4]byte{b[e.at[0]], b[e.at[1]], b[e.at[2]], b[e.at[3]]})
	if e.guessed && (b[e.at[0]] == 0 || inner.IsMulticast()) {
		return false // the wrong layout makes these of ordinary addresses
	}
	return within(neverRouted, inner)
}

// notInternet lists what an exit node leaves to subnet routes.
var notInternet = prefixes("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")

func prefixes(texts ...string) []netip.Prefix {
	out := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		out[i] = netip.MustParsePrefix(text)
	}
	return out
}

func within(list []netip.Prefix, addr netip.Addr) bool {
	for _, p := range list {
		if p.Contains(addr) {
			return true
		}
	}
	return false
}

func isUnicast(addr netip.Addr) bool {
	return !addr.IsUnspecified() && !addr.IsMulticast() && addr != netip.AddrFrom4([4]byte{255, 255, 255, 255})
}

// unmapVia returns the IPv4 address inside a 4via6 address, and any other
// address as it is.
func unmapVia(addr netip.Addr) netip.Addr {
	if !viaRange.Contains(addr) {
		return addr
	}
	b := addr.As16()
	return netip.AddrFrom4([4]byte(b[12:]))
}

func validVia(p netip.Prefix) bool {
	b := p.Addr().As16()
	return p.Bits() >= 96 && b[8] == 0 && b[9] == 0
}

// hostScoped reports whether all of p is never routed.
func hostScoped(p netip.Prefix) bool {
	if viaRange.Contains(p.Addr()) {
		p = netip.PrefixFrom(unmapVia(p.Addr()), p.Bits()-96)
	}
	return slices.ContainsFunc(neverRouted, func(never netip.Prefix) bool {
		return never.Bits() <= p.Bits() && never.Contains(p.Addr())
	})
}

// NeverRouted returns what no route reaches.
func NeverRouted() []netip.Prefix { return slices.Clone(neverRouted) }

// NotInternet returns what an exit node leaves to subnet routes.
func NotInternet() []netip.Prefix { return slices.Clone(notInternet) }

// IsNeverRouted reports whether addr, however it is spelt, means something only to this host or its link.
func IsNeverRouted(addr netip.Addr) bool {
	addr = addr.WithZone("")
	return within(neverRouted, addr) || slices.ContainsFunc(embeddings, func(e embedding) bool { return e.hidesNeverRouted(addr) })
}

// IsInternet reports whether an exit node would carry traffic for addr.
func IsInternet(addr netip.Addr) bool { return !IsNeverRouted(addr) && !within(notInternet, addr) }
