package dnat

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/tailscale/wireguard-go/tun"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

const (
	// linkMTU lets in any datagram, for the device to fragment. A router that refused
	// them would depend on ICMP reaching the backend.
	linkMTU = 65520
	// routeTable holds the one route to the TUN. firstRule comes before tailscaled's own.
	routeTable = 7473
	firstRule  = 5100
)

// link is the TUN, its addresses and the way to it.
type link struct {
	tun          tun.Device
	handle       netlink.Link
	addrs        []netip.Addr
	forwarding   netdev.Forwarding
	forwardsIPv6 bool
	// inherited is set if a process that was killed has left its rules.
	inherited bool
	local     []netip.Addr
}

func openLink() (l *link, err error) {
	if !netdev.HasNetAdmin() {
		return nil, lack("the process lacks CAP_NET_ADMIN", "add --user 0 --cap-add NET_ADMIN",
			"set runAsUser: 0 and add NET_ADMIN to securityContext.capabilities.add, as the chart's engine: kernel does")
	}
	l = &link{addrs: []netip.Addr{linkAddr4}}
	switch l.tun, err = tun.CreateTUN(deviceName, linkMTU); {
	case errors.Is(err, unix.EBUSY):
		return nil, fmt.Errorf("--engine kernel: another appliance has %s; give each a network namespace of its own", deviceName)
	case err != nil:
		return nil, lack("/dev/net/tun cannot be used: "+err.Error(), "add --device /dev/net/tun",
			"mount /dev/net/tun from a hostPath volume of type CharDevice, as the chart's engine: kernel does; some runtimes also need its kernel.privileged")
	}
	if l.handle, err = netlink.LinkByName(deviceName); err == nil {
		// Without a link-local address, the kernel sends nothing of its own on it.
		_ = netlink.LinkSetIP6AddrGenMode(l.handle, 1)
		if netlink.AddrAdd(l.handle, netdev.LinkAddr(linkAddr6)) == nil { // containers often have IPv6 off
			l.addrs = append(l.addrs, linkAddr6)
		}
		rules, _ := netlink.RuleList(unix.AF_INET)
		l.inherited = slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Table == routeTable })
		// Older kernels would hand a segment that seems out of window to the host, which resets it.
		_ = l.forwarding.TurnOn("netfilter/nf_conntrack_tcp_be_liberal")
		err = l.forwardIPv6()
	}
	if err == nil {
		err = l.configure()
	}
	if err != nil {
		return nil, errors.Join(err, l.close())
	}
	return l, nil
}

func (l *link) hasIPv6() bool { return len(l.addrs) > 1 }

// forwardIPv6 asks for nothing on a host that can reach no IPv6 backend.
func (l *link) forwardIPv6() error {
	if !l.hasIPv6() || !slices.ContainsFunc(l.localAddrs(), func(a netip.Addr) bool { return a.Is6() && a.IsGlobalUnicast() && a != linkAddr6 }) {
		return nil
	}
	if err := l.forwarding.TurnOn("ipv6/conf/all/forwarding"); err != nil {
		return lack("the host has IPv6, but net.ipv6.conf.all.forwarding is off and cannot be set: "+err.Error(),
			"add --sysctl net.ipv6.conf.all.forwarding=1",
			"put that in the pod's securityContext.sysctls and the kubelet's --allowed-unsafe-sysctls, or set the chart's kernel.ipv6Forwarding")
	}
	l.forwardsIPv6 = true
	return nil
}

// localAddrs returns the last that it knew if the kernel does not answer.
func (l *link) localAddrs() []netip.Addr {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return l.local
	}
	l.local = nil
	for _, a := range addrs {
		l.local = append(l.local, addrOf(a.IP))
	}
	return l.local
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// policyRules route nothing from the TUN that the firewall has not marked, so flushing
// that opens nothing. Only marked packets find the way to it.
func policyRules(addr netip.Addr) (rules []*netlink.Rule) {
	for i := range 3 {
		r := netlink.NewRule()
		r.Priority, r.Family = firstRule+i, unix.AF_INET6
		if addr.Is4() {
			r.Family = unix.AF_INET
		}
		rules = append(rules, r)
	}
	rules[0].IifName, rules[0].Mark, rules[0].Mask, rules[0].Table = deviceName, mark, new(uint32(mark)), unix.RT_TABLE_MAIN
	rules[1].IifName, rules[1].Type = deviceName, unix.FR_ACT_BLACKHOLE
	rules[2].Mark, rules[2].Mask, rules[2].Table = mark, new(uint32(mark)), routeTable
	return rules
}

// configure adds whatever is missing.
func (l *link) configure() error {
	errs := []error{netlink.LinkSetUp(l.handle), l.forwarding.TurnOnIPv4(l.handle)}
	for _, addr := range l.addrs {
		route := &netlink.Route{LinkIndex: l.handle.Attrs().Index, Dst: netdev.IPNet(netip.PrefixFrom(addr, 0)), Table: routeTable}
		errs = append(errs, netlink.AddrAdd(l.handle, netdev.LinkAddr(addr)), netlink.RouteAdd(route))
		for _, rule := range policyRules(addr) {
			errs = append(errs, netlink.RuleAdd(rule))
		}
	}
	if err := errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, fs.ErrExist) })...); err != nil {
		return fmt.Errorf("set up %s: %w", deviceName, err)
	}
	return nil
}

// close takes the TUN's addresses and route with it.
func (l *link) close() error {
	errs := []error{l.tun.Close(), l.forwarding.Restore()}
	for _, addr := range l.addrs {
		for _, rule := range policyRules(addr) {
			errs = append(errs, netlink.RuleDel(rule))
		}
	}
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, os.ErrClosed) })...)
}
