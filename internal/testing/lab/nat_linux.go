package lab

import (
	"fmt"
	"net/netip"
	"testing"
)

// Router is a NAT that gives each destination another port, as a cluster's masquerading does.
type Router struct {
	// Public is its address on the network of control and the relay.
	Public netip.Addr

	host, inside *Host
}

func (l *Lab) newRouter(t testing.TB, role string) *Router {
	t.Helper()
	r := &Router{host: l.newHost(t, "router", l.wan), inside: l.newHost(t, role)}
	r.Public = r.host.IPv4
	home := newNetwork(t, r.host, "home", netip.PrefixFrom(netip.AddrFrom4([4]byte{172, 16, r.Public.As4()[3], 0}), 24))
	home.join(t, r.inside)
	r.inside.AddRoute(t, wan, home.hubAddr())
	r.host.Sysctl(t, "ipv4/ip_forward", "1")
	r.host.Command(t, "nft", `table ip nat {
		chain outward { type nat hook postrouting priority srcnat; oifname wan masquerade fully-random; }
		chain inward { type nat hook prerouting priority dstnat; }
	}`)
	return r
}

// PodBehindNAT returns a pod with no LAN, and the router that is its only way out.
func (l *Lab) PodBehindNAT(t testing.TB) (*Pod, *Router) {
	t.Helper()
	r := l.newRouter(t, "pod")
	return l.podOn(t, r.inside, Nobody), r
}

// ClientBehindNAT joins a client that has a router of its own.
func (l *Lab) ClientBehindNAT(t testing.TB) *Client {
	t.Helper()
	c := l.startClient(t, l.newRouter(t, "client").inside, nil)
	c.relayed = true
	return c
}

// Forward leads a UDP port of the public address to one of the host inside.
func (r *Router) Forward(t testing.TB, public, inside uint16) {
	t.Helper()
	r.host.Command(t, "nft", fmt.Sprintf("add rule ip nat inward iifname wan udp dport %d dnat to %s:%d", public, r.inside.IPv4, inside))
}
