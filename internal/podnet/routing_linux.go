package podnet

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// These are tailscaled's. tsnet gives its own sockets the mark.
const (
	routeTable           = 52
	bypassMark, markMask = 0x80000, 0xff0000
)

// route leads to the TUN, or with throws, past the table.
type route struct {
	prefix netip.Prefix
	throws bool
}

// wantedRoutes gives an exit node the internet as soon as it is asked for, so that nothing
// goes out directly while it is away. It never gets what is in kept, or is private.
func wantedRoutes(plan *exposure.Plan, toPeers []netip.Prefix, kept []netip.Addr) map[route]bool {
	routes := map[route]bool{}
	toPeers = slices.DeleteFunc(slices.Clone(toPeers), func(p netip.Prefix) bool { return p.Bits() == 0 })
	for _, prefix := range toPeers {
		routes[route{prefix, false}] = true
	}
	if plan.Outbound.ExitNode == (exposure.Host{}) {
		return routes
	}
	for _, all := range exposure.ExitRoutes(exposure.Origin{}) {
		routes[route{all.Prefix, false}] = true
	}
	spared := slices.Concat(exposure.NeverRouted(), exposure.NotInternet())
	for _, addr := range kept {
		spared = append(spared, netip.PrefixFrom(addr, addr.BitLen()))
	}
	for _, prefix := range spared {
		covers := func(p netip.Prefix) bool { return p.Bits() <= prefix.Bits() && p.Contains(prefix.Addr()) }
		if !prefix.Addr().Is4In6() && !slices.ContainsFunc(toPeers, covers) {
			routes[route{prefix, true}] = true
		}
	}
	return routes
}

// routing is the TUN's addresses, and the routes and rules that lead to it.
type routing struct {
	link netlink.Link
	// hasIPv6 is false in the many containers that have it turned off.
	hasIPv6 bool
	addrs   map[netip.Addr]bool
	routes  map[route]bool
}

func startRouting(link netlink.Link) (*routing, error) {
	r := &routing{link: link, addrs: map[netip.Addr]bool{}, routes: map[route]bool{}}
	const noAddress = 1
	_ = netlink.LinkSetIP6AddrGenMode(link, noAddress) // or the kernel would only send a few packets of its own
	if err := netlink.LinkSetUp(link); err != nil {
		return nil, err
	}
	probe := linkAddr(netip.MustParseAddr("fd7a:115c:a1e0::"))
	r.hasIPv6 = netlink.AddrAdd(link, probe) == nil && netlink.AddrDel(link, probe) == nil
	errs := []error{r.close()} // after a process that was killed
	for _, rule := range r.rules() {
		errs = append(errs, netlink.RuleAdd(rule))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, errors.Join(err, r.close())
	}
	return r, nil
}

// rules keep the tunnel's own packets out of the tunnel, and try the table for all others.
func (r *routing) rules() (rules []*netlink.Rule) {
	for _, family := range r.families() {
		own, nowhere, others := netlink.NewRule(), netlink.NewRule(), netlink.NewRule()
		own.Priority, own.Mark, own.Mask, own.Table = 5210, bypassMark, new(uint32(markMask)), unix.RT_TABLE_MAIN
		nowhere.Priority, nowhere.Mark, nowhere.Mask, nowhere.Type = 5250, bypassMark, new(uint32(markMask)), unix.FR_ACT_UNREACHABLE
		others.Priority, others.Table = 5270, routeTable
		own.Family, nowhere.Family, others.Family = family, family, family
		rules = append(rules, own, nowhere, others)
	}
	return rules
}

func (r *routing) families() []int {
	if r.hasIPv6 {
		return []int{unix.AF_INET, unix.AF_INET6}
	}
	return []int{unix.AF_INET}
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func linkAddr(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(addr, addr.BitLen())), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
}

func (r *routing) netlinkRoute(of route) *netlink.Route {
	if of.throws {
		return &netlink.Route{Dst: ipNet(of.prefix), Table: routeTable, Type: unix.RTN_THROW}
	}
	return &netlink.Route{Dst: ipNet(of.prefix), Table: routeTable, LinkIndex: r.link.Attrs().Index}
}

// apply keeps the addresses while the node has none, so that programs which have bound
// them go on once it is back.
func (r *routing) apply(addrs []netip.Addr, routes map[route]bool) error {
	var errs []error
	for _, addr := range addrs {
		if !r.addrs[addr] && (addr.Is4() || r.hasIPv6) {
			err := netlink.AddrReplace(r.link, linkAddr(addr))
			r.addrs[addr], errs = err == nil, append(errs, err)
		}
	}
	for addr := range r.addrs {
		if len(addrs) > 0 && !slices.Contains(addrs, addr) {
			_ = netlink.AddrDel(r.link, linkAddr(addr)) // it may have gone
			delete(r.addrs, addr)
		}
	}
	for old := range r.routes {
		if !routes[old] {
			_ = netlink.RouteDel(r.netlinkRoute(old)) // it may have gone
			delete(r.routes, old)
		}
	}
	for _, throws := range []bool{true, false} { // what an exit node must not get comes first
		for wanted := range routes {
			if wanted.throws == throws && !r.routes[wanted] && (wanted.prefix.Addr().Is4() || r.hasIPv6) {
				err := netlink.RouteReplace(r.netlinkRoute(wanted))
				r.routes[wanted], errs = err == nil, append(errs, err)
			}
		}
	}
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return fmt.Errorf("set the addresses and routes of %s: %w", deviceName, errs[i])
	}
	return nil
}

// close removes what would outlast the TUN.
func (r *routing) close() error {
	var errs []error
	for _, rule := range r.rules() {
		errs = append(errs, netlink.RuleDel(rule))
	}
	for _, family := range r.families() {
		left, err := netlink.RouteListFiltered(family, &netlink.Route{Table: routeTable}, netlink.RT_FILTER_TABLE)
		errs = append(errs, err)
		for _, old := range left {
			if old.Type == unix.RTN_THROW {
				errs = append(errs, netlink.RouteDel(&netlink.Route{Dst: old.Dst, Table: routeTable, Type: unix.RTN_THROW}))
			}
		}
	}
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, fs.ErrNotExist) })...)
}
