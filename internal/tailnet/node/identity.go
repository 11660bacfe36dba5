package node

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Identify says who is at src, as of the latest word from control, with those of
// the named capabilities that it has been granted at dst. It returns false if src
// belongs to no live peer.
func (n *Node) Identify(src, dst netip.Addr, caps []string) (who exposure.Identity, ok bool) {
	inner := n.internals.Load()
	peer, ok := inner.Peer(src)
	if !ok || peer.Expired() {
		return who, false
	}
	if !hasAddress(peer, src) {
		return who, true // a host behind a subnet router is not that router
	}
	who.Node = strings.TrimSuffix(peer.Name(), ".")
	for i := range min(peer.Addresses().Len(), len(who.Addrs)) {
		who.Addrs[i] = peer.Addresses().At(i).Addr()
	}
	if peer.IsTagged() {
		who.Tags = strings.Join(peer.Tags().AsSlice(), ",")
	} else if user, ok := inner.User(peer.User()); ok {
		who.Login, who.Name, who.Picture = user.LoginName(), user.DisplayName(), user.ProfilePicURL()
	}
	if len(caps) > 0 {
		who.Caps = selectCaps(inner.Caps(src, dst), caps)
	}
	return who, true
}

func selectCaps(granted tailcfg.PeerCapMap, names []string) string {
	selected := tailcfg.PeerCapMap{}
	for _, name := range names {
		if values, ok := granted[tailcfg.PeerCapability(name)]; ok {
			selected[tailcfg.PeerCapability(name)] = values
		}
	}
	text, err := json.Marshal(selected)
	if err != nil {
		return "{}" // a grant that is not JSON grants nothing
	}
	return string(text)
}

// PeerOf returns the first address of the peer that src belongs to or lies
// behind, or src if there is none.
func (n *Node) PeerOf(src netip.Addr) netip.Addr {
	if peer, ok := n.internals.Load().Peer(src); ok && peer.Addresses().Len() > 0 {
		return peer.Addresses().At(0).Addr()
	}
	return src
}

// Members returns, sorted, the addresses of the peers that are in an Audience. Own are the node's.
func (n *Node) Members(audience exposure.Audience, own []netip.Addr) (members []netip.Prefix) {
	for _, peer := range n.internals.Load().Peers() {
		for _, address := range peer.Addresses().All() {
			src := address.Addr()
			i := slices.IndexFunc(own, func(dst netip.Addr) bool { return dst.Is4() == src.Is4() })
			if i < 0 {
				continue
			}
			if who, isLive := n.Identify(src, own[i], audience.Caps); isLive && audience.Includes(who) {
				members = append(members, netip.PrefixFrom(src, src.BitLen()))
			}
		}
	}
	slices.SortFunc(members, netip.Prefix.Compare)
	return members
}
