package dnat

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// connection is one of conntrack's entries.
type connection struct {
	proto             uint8
	frontend, backend netip.AddrPort
}

type connectionFilter func(connection) bool

func (f connectionFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return flow.Mark&mark != 0 && f(connection{
		flow.Forward.Protocol,
		netip.AddrPortFrom(addrOf(flow.Forward.DstIP), flow.Forward.DstPort), netip.AddrPortFrom(addrOf(flow.Reverse.SrcIP), flow.Reverse.SrcPort),
	})
}

// forgetConnections deletes those of our entries that match.
func forgetConnections(match connectionFilter) (err error) {
	for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
		// An entry may expire between the listing and its deletion.
		if _, e := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, match); !errors.Is(e, unix.ENOENT) {
			err = errors.Join(err, e)
		}
	}
	return err
}

// isStale reports whether an entry would keep datagrams from their backend. Unlike a
// TCP connection, it lasts for as long as the client keeps sending.
func (s *setting) isStale(c connection) bool {
	var verdict exposure.Verdict
	switch c.proto {
	case unix.IPPROTO_TCP:
		return false
	case unix.IPPROTO_UDP:
		verdict = s.plan.Lookup(exposure.UDP, c.frontend)
	default:
		verdict = s.plan.LookupOther(c.frontend.Addr())
	}
	return !slices.ContainsFunc(s.host.targets(verdict, c.frontend.Addr()), func(target netip.AddrPort) bool {
		return withPortOf(target, c.frontend) == c.backend
	})
}
