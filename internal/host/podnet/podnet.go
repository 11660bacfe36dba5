// Package podnet puts the node's addresses on a TUN of the host, as tailscaled does, so that the
// host's own programs are on the tailnet. The engine keeps the ports that the Plan names, and
// the kernel gets all others. It needs CAP_NET_ADMIN.
//
// A [Network] lasts from [Open] until [Network.Close], which undoes all that it did to the host.
package podnet

import (
	"net/netip"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/egress"
)

// Config is what is known before the node starts.
type Config struct {
	// ResolvConf is the path of the host's DNS settings.
	ResolvConf string
	// APIServer, if it is valid, is never reached through an exit node.
	APIServer netip.Addr
	// UsesExitNode closes the direct way to the internet from the start.
	UsesExitNode bool
	// StatefulFiltering keeps the host's neighbours from opening flows into the tailnet through it.
	StatefulFiltering bool
	// LeaveFirewall makes no opening in the host's own firewall.
	LeaveFirewall bool
}

// Parts are the rest of the node.
type Parts struct {
	Stack dial.Stack
	Guard *backend.ClosedSockets
	// Resolver is given the host's own resolvers.
	Resolver func([]netip.AddrPort) egress.Answerer
}

// Tailnet is what the node knows beside the Plan.
type Tailnet struct {
	Routes []netip.Prefix
	DNS    exposure.TailnetDNS
	// Port is WireGuard's.
	Port uint16
}
