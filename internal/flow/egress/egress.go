// Package egress listens on the host, and carries its callers into the tailnet: to one
// target, or to where they ask through SOCKS5 or HTTP. The engine does the dialling and the
// relaying, and the node knows the names and the routes.
//
// A [Server] runs from [New] until [Server.Close].
package egress

import (
	"net/netip"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Tailnet is what the node knows of its peers. Its methods are quick.
type Tailnet interface {
	// AddrsOf returns the addresses of a name in MagicDNS, IPv4 first. A short name will do.
	AddrsOf(name string) []netip.Addr
	// NameOf returns the full name of the node that has addr, or "".
	NameOf(addr netip.Addr) string
	// RouteTo returns the route by which a peer gets the packets for addr.
	RouteTo(addr netip.Addr) (netip.Prefix, bool)
	DNS() exposure.TailnetDNS
	// FindExitNode returns control's name for a peer that is an exit node.
	FindExitNode(exposure.Host) (string, error)
}
