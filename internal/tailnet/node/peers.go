package node

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/dnstype"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func plainName(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// AddrsOf looks among the nodes, then among control's other records, such as those of
// Services, and last takes the name for a 4via6 one. IPv4 comes first.
func (n *Node) AddrsOf(name string) (addrs []netip.Addr) {
	inner := n.internals.Load()
	if inner == nil {
		return nil
	}
	if peer, ok := inner.Named(name); ok {
		for _, prefix := range peer.Addresses().All() {
			addrs = append(addrs, prefix.Addr())
		}
	}
	domain, dns := inner.DNS()
	isNode := len(addrs) > 0
	for _, record := range dns.ExtraRecords {
		short, _ := strings.CutSuffix(plainName(record.Name), "."+domain)
		if addr, err := netip.ParseAddr(record.Value); err == nil && !isNode && (short == name || plainName(record.Name) == name) {
			addrs = append(addrs, addr)
		}
	}
	if via, ok := viaName(strings.TrimSuffix(name, "."+domain)); ok && len(addrs) == 0 {
		return []netip.Addr{via}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// viaName reads a name such as 10-0-0-7-via-1.
func viaName(label string) (netip.Addr, bool) {
	dashed, siteText, _ := strings.Cut(label, "-via-")
	addr, addrErr := netip.ParseAddr(strings.ReplaceAll(dashed, "-", "."))
	site, siteErr := strconv.ParseUint(siteText, 10, 32)
	if addrErr != nil || siteErr != nil {
		return netip.Addr{}, false
	}
	via, err := tsaddr.MapVia(uint32(site), netip.PrefixFrom(addr, addr.BitLen()))
	return via.Addr(), err == nil
}

// PeerCount returns how many peers the node sees. Each costs memory, even one that is offline.
func (n *Node) PeerCount() int { return len(n.internals.Load().Peers()) }

// nodeAt leaves out a node that only routes addr.
func (n *Node) nodeAt(addr netip.Addr) (tailcfg.NodeView, bool) {
	peer, ok := n.internals.Load().Peer(addr)
	return peer, ok && hasAddress(peer, addr)
}

func hasAddress(peer tailcfg.NodeView, addr netip.Addr) bool {
	return peer.Addresses().ContainsFunc(func(p netip.Prefix) bool { return p.Addr() == addr })
}

// NameOf returns the full name of the node that has addr, or "".
func (n *Node) NameOf(addr netip.Addr) string {
	if peer, ok := n.nodeAt(addr); ok {
		return plainName(peer.Name())
	}
	return ""
}

// RouteTo returns the route by which a peer gets the packets for addr.
func (n *Node) RouteTo(addr netip.Addr) (netip.Prefix, bool) {
	if inner := n.internals.Load(); inner != nil {
		return inner.RouteTo(addr)
	}
	return netip.Prefix{}, false
}

// MayOpen reports whether the access rules let a peer open a UDP flow.
func (n *Node) MayOpen(flow exposure.Flow) bool {
	inner := n.internals.Load()
	return inner != nil && inner.AdmitsUDP(flow)
}

// FindExitNode returns control's name for a peer that is an exit node.
func (n *Node) FindExitNode(host exposure.Host) (string, error) {
	if host == exposure.AnyExitNode() {
		if inner := n.internals.Load(); inner == nil || !inner.HasSuggestedExitNode() {
			return "", errors.New("matches no peer that control suggests as one")
		}
		return host.Name, nil // tsnet chooses, and chooses again when that one goes offline
	}
	addr := host.Addr
	if addrs := n.AddrsOf(host.Name); len(addrs) > 0 {
		addr = addrs[0]
	}
	peer, ok := n.nodeAt(addr)
	switch {
	case !ok:
		return "", errors.New("is not among the peers")
	case !tsaddr.ContainsExitRoutes(peer.AllowedIPs()):
		return "", errors.New("is not approved as one")
	}
	return string(peer.StableID()), nil
}

// DNS leaves out the resolvers that speak only HTTPS.
func (n *Node) DNS() exposure.TailnetDNS {
	inner := n.internals.Load()
	if inner == nil {
		return exposure.TailnetDNS{}
	}
	domain, config := inner.DNS()
	dns := exposure.TailnetDNS{Domain: domain, Routes: map[string][]netip.AddrPort{}, Resolvers: resolverAddrs(config.Resolvers)}
	for _, name := range config.Domains {
		dns.Search = append(dns.Search, plainName(name))
	}
	for suffix, resolvers := range config.Routes {
		dns.Routes[plainName(suffix)] = resolverAddrs(resolvers)
	}
	return dns
}

func resolverAddrs(resolvers []*dnstype.Resolver) (addrs []netip.AddrPort) {
	for _, r := range resolvers {
		if addr, ok := r.IPPort(); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
