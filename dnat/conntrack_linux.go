package dnat

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// connection is one of conntrack's entries.
type connection struct {
	proto                     uint8
	client, frontend, backend netip.AddrPort
}

type connectionFilter func(connection) bool

func (f connectionFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return flow.Mark&mark != 0 && f(connection{
		flow.Forward.Protocol, netip.AddrPortFrom(addrOf(flow.Forward.SrcIP), flow.Forward.SrcPort),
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

// prolongSessions sets how long the entries of some UDP sessions have left.
func prolongSessions(left map[exposure.Flow]time.Duration) (err error) {
	for flow, timeout := range left {
		_, failure := timeoutRequest(flow, timeout).Execute(unix.NETLINK_NETFILTER, 0)
		if failure != nil && !errors.Is(failure, unix.ENOENT) {
			err = failure
		}
	}
	return err
}

// timeoutRequest changes nothing but the timer. netlink.ConntrackUpdate would need the
// translated addresses too, and would overwrite the mark.
func timeoutRequest(flow exposure.Flow, timeout time.Duration) *nl.NetlinkRequest {
	family, src, dst := uint8(unix.AF_INET6), nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	if flow.Src.Addr().Is4() {
		family, src, dst = unix.AF_INET, nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	}
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addrs := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addrs.AddRtAttr(src, flow.Src.Addr().AsSlice())
	addrs.AddRtAttr(dst, flow.Dst.Addr().AsSlice())
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(flow.Src.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(flow.Dst.Port()))

	request := nl.NewNetlinkRequest(netlink.ConntrackTable<<8|nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	request.AddData(tuple)
	request.AddData(nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(uint32(timeout/time.Second)+1)))
	return request
}

// isStale reports whether an entry would keep datagrams from their backend. Unlike a
// TCP connection, it lasts for as long as the client keeps sending.
func (s *setting) isStale(c connection) bool {
	var verdict exposure.Verdict
	flow := exposure.Flow{Src: c.client, Dst: c.frontend}
	switch c.proto {
	case unix.IPPROTO_TCP:
		return false
	case unix.IPPROTO_UDP:
		verdict = s.plan.Lookup(exposure.UDP, flow)
	default:
		verdict = s.plan.LookupOther(flow)
	}
	return !slices.ContainsFunc(s.host.targets(verdict, c.frontend.Addr()), func(target netip.AddrPort) bool {
		return withPortOf(target, c.frontend) == c.backend
	})
}
