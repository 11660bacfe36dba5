package node

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// viaDERP starts the Via of a Peer that is reached through DERP.
const viaDERP = "DERP "

// Traffic counts the bytes of the tunnel.
type Traffic = upstream.Traffic

// Traffic returns the counts since tsnet started.
func (n *Node) Traffic() Traffic {
	if inner := n.internals.Load(); inner != nil {
		return inner.Traffic()
	}
	return Traffic{}
}

// WayTo returns where the packets for addr go at present: a peer's own UDP address, or one that stands for a relay.
// It is the zero value if that is not known.
func (n *Node) WayTo(addr netip.Addr) netip.AddrPort {
	inner := n.internals.Load()
	peer, ok := inner.Peer(addr)
	if !ok {
		return netip.AddrPort{}
	}
	return inner.WayTo(peer.Key())
}

// HasRelayedPeer reports whether some peer that is in touch has no path but DERP.
func (n *Node) HasRelayedPeer(ctx context.Context) bool {
	peers, _ := n.Peers(ctx) // a tsnet that does not answer has none
	return slices.ContainsFunc(peers, func(p exposure.Peer) bool { return p.Active && strings.HasPrefix(p.Via, viaDERP) })
}

// RelayedProblem is the warning for a node whose traffic is mostly relayed.
func (n *Node) RelayedProblem(ctx context.Context) exposure.Problem {
	s := n.latest()
	cause, cure := whyRelayed(n.internals.Load().NATReport(ctx), s.Port, len(s.endpoints) > 0)
	return exposure.NewProblem(exposure.Origin{}, exposure.MostlyRelayed,
		"most traffic goes through a DERP relay, which is slow; the likely cause is that "+cause, cure).AsWarning()
}

func whyRelayed(nat upstream.NATReport, port uint16, hasEndpoints bool) (cause, cure string) {
	forward := fmt.Sprintf("forward a public UDP port to port %d and name it in --advertise-endpoint, or set the chart's direct.via", port)
	switch {
	case hasEndpoints:
		return "the advertised endpoints do not lead here, or the peers cannot send UDP",
			fmt.Sprintf("check that they forward to UDP port %d, and that no firewall or NetworkPolicy drops it", port)
	case nat.Unanswered:
		return "a firewall drops UDP, since STUN gets no answer", "allow UDP out of this network, or " + forward
	case nat.PortVaries:
		return "a NAT gives each destination another port, as a cluster's masquerading does", forward
	case nat.Translated:
		return "this node and its peers are all behind NAT", forward
	}
	return "a firewall on either side drops the UDP between them", fmt.Sprintf("allow UDP in to port %d, and run `tailscale netcheck` on a relayed peer", port)
}
