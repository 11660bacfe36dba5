package podnet

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// These are tailscaled's. tsnet gives its own sockets the mark.
const (
	routeTable           = 52
	bypassMark, markMask = 0x80000, 0xff0000
)

// barrierMetric puts a barrier behind the route to the TUN for the same prefix.
const barrierMetric = 1 << 20

// routeKind is the kernel's type of a route.
type routeKind int

const (
	// throw leaves a prefix to the host's own routes.
	throw routeKind = unix.RTN_THROW
	// barrier stops what the TUN cannot take. It has no device, so it outlasts a process that is killed.
	barrier routeKind = unix.RTN_UNREACHABLE
	toTUN   routeKind = unix.RTN_UNICAST
)

type route struct {
	prefix netip.Prefix
	kind   routeKind
}

func routesToPeers(prefixes []netip.Prefix) map[route]bool {
	routes := map[route]bool{}
	for _, prefix := range prefixes {
		if prefix.Bits() > 0 {
			routes[route{prefix.Masked(), toTUN}] = true
		}
	}
	return routes
}

// addExitRoutes gives an exit node the internet whether it is there or not, so that nothing goes
// out directly while it is away. It never gets what is in kept, or is private. The host's own
// subnets also win over each accepted route that is not narrower.
func addExitRoutes(routes map[route]bool, ownSubnets []netip.Prefix, kept []netip.Addr) {
	for _, subnet := range ownSubnets {
		delete(routes, route{subnet, toTUN})
	}
	toPeers := slices.Collect(maps.Keys(routes))
	for _, subnet := range ownSubnets {
		routes[route{subnet, throw}] = true
	}
	for _, all := range exposure.ExitRoutes(exposure.Origin{}) {
		routes[route{all.Prefix, toTUN}] = true
		routes[route{all.Prefix, barrier}] = true
	}
	spared := slices.Concat(exposure.NeverRouted(), exposure.NotInternet())
	for _, addr := range kept {
		spared = append(spared, netip.PrefixFrom(addr.WithZone(""), addr.BitLen()))
	}
	for _, prefix := range spared {
		covers := func(r route) bool { return r.prefix.Bits() <= prefix.Bits() && r.prefix.Contains(prefix.Addr()) }
		if !prefix.Addr().Is4In6() && !slices.ContainsFunc(toPeers, covers) {
			routes[route{prefix, throw}] = true
		}
	}
}

// routing is the TUN's addresses, and the routes and rules that lead to it.
type routing struct {
	link netlink.Link
	// families are those that the kernel has.
	families []int
	// hasIPv6 is false in the many containers that turn it off for new devices. Others may still have it.
	hasIPv6 bool
	addrs   map[netip.Addr]bool
	// routes are ours to remove. The table may also have a user's own.
	routes map[route]bool
}

// startRouting takes over what a killed process has left, so that an exit node's barriers never come down in between.
func startRouting(link netlink.Link) (*routing, error) {
	r := &routing{link: link, families: []int{unix.AF_INET}, addrs: map[netip.Addr]bool{}}
	const noAddress = 1
	_ = netlink.LinkSetIP6AddrGenMode(link, noAddress) // or the kernel would only send a few packets of its own
	if err := netlink.LinkSetUp(link); err != nil {
		return nil, err
	}
	probe := netdev.LinkAddr(netip.MustParseAddr("fd7a:115c:a1e0::"))
	r.hasIPv6 = netlink.AddrAdd(link, probe) == nil && netlink.AddrDel(link, probe) == nil
	if rules, _ := netlink.RuleList(unix.AF_INET6); r.hasIPv6 || len(rules) > 0 { // a kernel without IPv6 has none
		r.families = append(r.families, unix.AF_INET6)
	}
	var err error
	r.routes, err = r.installed()
	return r, err
}

// ownSubnets returns those of the host's other devices that are up.
func (r *routing) ownSubnets() (subnets []netip.Prefix, err error) {
	const tries = 5 // a change interrupts a listing
	for range tries {
		if subnets, err = r.listSubnets(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return subnets, err
}

func (r *routing) listSubnets() (subnets []netip.Prefix, err error) {
	links, linksErr := netlink.LinkList()
	addrs, addrsErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err := errors.Join(linksErr, addrsErr); err != nil {
		return nil, fmt.Errorf("list the host's subnets: %w", err)
	}
	isOther := map[int]bool{}
	for _, link := range links {
		attrs := link.Attrs()
		isOther[attrs.Index] = attrs.Flags&net.FlagUp != 0 && attrs.Index != r.link.Attrs().Index
	}
	for _, addr := range addrs {
		for _, network := range []*net.IPNet{addr.IPNet, addr.Peer} {
			if subnet := prefixOf(network); isOther[addr.LinkIndex] && subnet.Bits() > 0 {
				subnets = append(subnets, subnet)
			}
		}
	}
	return subnets, nil
}

// rules keep the tunnel's own packets out of the tunnel, and try the table for all others.
func (r *routing) rules() (rules []*netlink.Rule) {
	for _, family := range r.families {
		own, nowhere, others := netlink.NewRule(), netlink.NewRule(), netlink.NewRule()
		own.Priority, own.Mark, own.Mask, own.Table = 5210, bypassMark, new(uint32(markMask)), unix.RT_TABLE_MAIN
		nowhere.Priority, nowhere.Mark, nowhere.Mask, nowhere.Type = 5250, bypassMark, new(uint32(markMask)), unix.FR_ACT_UNREACHABLE
		others.Priority, others.Table = 5270, routeTable
		own.Family, nowhere.Family, others.Family = family, family, family
		rules = append(rules, own, nowhere, others)
	}
	return rules
}

// prefixOf returns the zero Prefix for nil.
func prefixOf(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	bits, length := network.Mask.Size()
	if length == 8*net.IPv4len {
		addr = addr.Unmap()
	}
	return netip.PrefixFrom(addr, bits).Masked()
}

func (r *routing) netlinkRoute(of route) *netlink.Route {
	converted := &netlink.Route{Dst: netdev.IPNet(of.prefix), Table: routeTable, Type: int(of.kind)}
	if of.kind == toTUN {
		converted.LinkIndex = r.link.Attrs().Index
	}
	if of.kind == barrier {
		converted.Priority = barrierMetric
	}
	return converted
}

// installed returns the table's routes that are of our kinds.
func (r *routing) installed() (map[route]bool, error) {
	routes := map[route]bool{}
	for _, family := range r.families {
		listed, err := netlink.RouteListFiltered(family, &netlink.Route{Table: routeTable}, netlink.RT_FILTER_TABLE)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) { // what is missed is only written again
			return nil, err
		}
		for _, found := range listed {
			kind := routeKind(found.Type)
			if kind == throw || kind == barrier && found.Priority == barrierMetric || kind == toTUN && found.LinkIndex == r.link.Attrs().Index {
				routes[route{prefixOf(found.Dst), kind}] = true
			}
		}
	}
	return routes, nil
}

// apply also puts back the routes and rules that something has removed.
func (r *routing) apply(addrs []netip.Addr, routes map[route]bool) error {
	errs := slices.Concat(r.setAddrs(addrs), r.setRoutes(routes))
	for _, rule := range r.rules() {
		if err := netlink.RuleAdd(rule); !errors.Is(err, fs.ErrExist) {
			errs = append(errs, err)
		}
	}
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return fmt.Errorf("set the addresses and routes of %s: %w", deviceName, errs[i])
	}
	return nil
}

// setAddrs keeps the addresses while the node has none, so that programs which have bound
// them go on once it is back.
func (r *routing) setAddrs(addrs []netip.Addr) (errs []error) {
	for _, addr := range addrs {
		if !r.addrs[addr] && (addr.Is4() || r.hasIPv6) {
			err := netlink.AddrReplace(r.link, netdev.LinkAddr(addr))
			r.addrs[addr], errs = err == nil, append(errs, err)
		}
	}
	for addr := range r.addrs {
		if len(addrs) > 0 && !slices.Contains(addrs, addr) {
			_ = netlink.AddrDel(r.link, netdev.LinkAddr(addr)) // it may have gone
			delete(r.addrs, addr)
		}
	}
	return errs
}

func (r *routing) setRoutes(routes map[route]bool) (errs []error) {
	installed, err := r.installed()
	if err != nil {
		return []error{err}
	}
	for old := range r.routes {
		if !routes[old] {
			_ = netlink.RouteDel(r.netlinkRoute(old)) // it may have gone
			delete(r.routes, old)
		}
	}
	for _, kind := range []routeKind{throw, barrier, toTUN} { // what an exit node must not get comes first
		for wanted := range routes {
			if wanted.kind != kind || !r.canHave(wanted) {
				continue
			}
			r.routes[wanted] = true
			if !installed[wanted] {
				errs = append(errs, netlink.RouteReplace(r.netlinkRoute(wanted)))
			}
		}
	}
	return errs
}

func (r *routing) canHave(wanted route) bool {
	return wanted.prefix.Addr().Is4() || r.hasIPv6 || wanted.kind != toTUN && slices.Contains(r.families, unix.AF_INET6)
}

// close removes what would outlast the TUN.
func (r *routing) close() error {
	var errs []error
	for _, rule := range r.rules() {
		errs = append(errs, netlink.RuleDel(rule))
	}
	errs = append(errs, r.setRoutes(nil)...)
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, fs.ErrNotExist) })...)
}
