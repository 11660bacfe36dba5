package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// The main thread cannot be discarded, and /proc/self describes it, so no
// goroutine that changes its namespaces may be scheduled on it.
func init() { runtime.LockOSThread() }

// Host is a network namespace.
type Host struct {
	Name string
	// IPv4 and IPv6 are the addresses on the network that the host joined last.
	IPv4, IPv6 netip.Addr

	ns    netns.NsHandle
	links *netlink.Handle
}

// NewHost returns a host with nothing but loopback.
func NewHost(t testing.TB, name string) *Host {
	t.Helper()
	h := &Host{Name: name}
	Need(t, "root, to make network namespaces", onSpareThread(func() (err error) {
		if h.ns, err = netns.New(); err != nil {
			return err
		}
		h.links, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}))
	t.Cleanup(func() {
		h.links.Close()
		Must(t, "close the namespace", h.ns.Close())
	})
	// Duplicate address detection ends with a late link change, on which
	// Tailscale drops its control connection.
	h.Sysctl(t, "ipv6/conf/default/accept_dad", "0")
	// A new namespace inherits these from the machine.
	h.Sysctl(t, "ipv4/ip_forward", "0")
	h.Sysctl(t, "ipv4/conf/all/rp_filter", "0")
	h.Sysctl(t, "ipv4/conf/default/rp_filter", "0")
	Must(t, "bring up loopback", h.links.LinkSetUp(h.link(t, "lo")))
	return h
}

// HostOf returns the network namespace of a process of the test's, which has the address addr.
func HostOf(t testing.TB, name string, pid int, addr netip.Addr) *Host {
	t.Helper()
	ns, err := netns.GetFromPid(pid)
	Must(t, "find the network of "+name, err)
	t.Cleanup(func() { Must(t, "close the namespace", ns.Close()) })
	return &Host{Name: name, IPv4: addr, ns: ns}
}

// onSpareThread runs f on a thread that ends with it, so f may change the
// thread in ways that cannot be undone.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}

// Do runs f inside the host. Sockets that f opens stay there, but goroutines
// that it starts run outside.
func (h *Host) Do(f func() error) (err error) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter %s: %w", h.Name, err)
	}
	defer func() {
		// A thread that cannot go home stays locked and ends with the goroutine.
		leaveErr := netns.Set(home)
		if leaveErr == nil {
			runtime.UnlockOSThread()
		}
		if leaveErr = errors.Join(leaveErr, home.Close()); leaveErr != nil {
			err = fmt.Errorf("leave %s: %w", h.Name, leaveErr)
		}
	}()
	if err := netns.Set(h.ns); err != nil {
		return fmt.Errorf("enter %s: %w", h.Name, err)
	}
	return f()
}

// Sysctl sets one of the host's own settings, named relative to /proc/sys/net.
func (h *Host) Sysctl(t testing.TB, name, value string) {
	t.Helper()
	Need(t, "a writable net/"+name, h.Do(func() error {
		return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0)
	}))
}

// AddAddr gives a link of the host one more address.
func (h *Host) AddAddr(t testing.TB, link string, addr netip.Prefix) {
	t.Helper()
	Must(t, "add "+addr.String(), h.links.AddrAdd(h.link(t, link), &netlink.Addr{IPNet: ipNet(addr), Flags: unix.IFA_F_NODAD}))
}

// AddRoute sends the host's traffic for dst to a neighbour.
func (h *Host) AddRoute(t testing.TB, dst netip.Prefix, via netip.Addr) {
	t.Helper()
	Must(t, "add a route to "+dst.String(), h.links.RouteAdd(&netlink.Route{Dst: ipNet(dst), Gw: via.AsSlice()}))
}

// Mute drops every packet that the host sends to addr from now on, without a word to addr.
func (h *Host) Mute(t testing.TB, addr netip.Addr) {
	t.Helper()
	route := &netlink.Route{Dst: ipNet(netip.PrefixFrom(addr, addr.BitLen())), Type: unix.RTN_BLACKHOLE}
	Must(t, "drop packets to "+addr.String(), h.links.RouteAdd(route))
}

func (h *Host) link(t testing.TB, name string) netlink.Link {
	t.Helper()
	link, err := h.links.LinkByName(name)
	Must(t, "find link "+name, err)
	return link
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
