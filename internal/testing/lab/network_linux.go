package lab

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// The lab's networks.
var (
	// LAN and LAN6 hold pods and backends. Clients have no route to them.
	LAN  = netip.MustParsePrefix("10.7.0.0/24")
	LAN6 = netip.MustParsePrefix("fd07::/64")
	// Silent is an address that pods can send to and never hear from. It sorts
	// before the addresses of LAN.
	Silent = netip.MustParseAddr("10.6.0.1")

	// A client accepts a plain-HTTP control server only on a private address.
	wan      = netip.MustParsePrefix("192.168.77.0/24")
	far      = netip.MustParsePrefix("192.168.78.0/24")
	internet = netip.MustParsePrefix("198.51.100.0/24")
)

// Lab is a tailnet and the networks under it.
type Lab struct {
	Tailnet *tailnet.Tailnet
	// DNS is the resolver of every pod. It also has the records that nodes ask
	// control to publish.
	DNS *DNS

	// controlURL is where new pods and clients log in.
	controlURL string
	// hub holds the bridges, has the first address on each, and forwards nothing.
	hub                     *Host
	wan, far, lan, internet *network
	hosts                   atomic.Int32
}

// New starts a lab. It chooses opts.Addr itself.
func New(t testing.TB, opts tailnet.Options) *Lab {
	t.Helper()
	l := &Lab{hub: NewHost(t, "hub")}
	l.wan = newNetwork(t, l.hub, "wan", wan)
	l.far = newNetwork(t, l.hub, "far", far)
	l.lan = newNetwork(t, l.hub, "lan", LAN, LAN6)
	l.internet = newNetwork(t, l.hub, "internet", internet)
	l.DNS = l.hub.ServeDNS(t, l.lan.hubAddr())

	opts.Addr = l.wan.hubAddr()
	configure := opts.Configure
	opts.Configure = func(c *testcontrol.Server) {
		c.OnSetDNS = l.DNS.Publish
		if configure != nil {
			configure(c)
		}
	}
	Must(t, "start the tailnet", l.hub.Do(func() (err error) {
		l.Tailnet, err = tailnet.Start(opts)
		return err
	}))
	t.Cleanup(func() { Must(t, "close the tailnet", l.Tailnet.Close()) })
	l.controlURL = l.Tailnet.URL
	return l
}

// Backend returns a new host on the LAN.
func (l *Lab) Backend(t testing.TB) *Host {
	t.Helper()
	return l.newHost(t, "backend", l.lan)
}

// Outsider returns a new host that pods and clients both reach without the tailnet.
func (l *Lab) Outsider(t testing.TB) *Host {
	t.Helper()
	return l.newHost(t, "outsider", l.wan)
}

// Internet returns a new host with a public address, which pod reaches through
// a gateway.
func (l *Lab) Internet(t testing.TB, pod *Pod) *Host {
	t.Helper()
	gateway := l.newHost(t, "gateway", l.lan)
	pod.AddRoute(t, internet, gateway.IPv4)
	l.internet.join(t, gateway)
	gateway.Sysctl(t, "ipv4/ip_forward", "1")
	h := l.newHost(t, "site", l.internet)
	h.AddRoute(t, LAN, gateway.IPv4)
	return h
}

// SetApart drops, without a word, all that a pod and a client send straight to each other,
// or stops doing so. They still reach control and the relay.
func (l *Lab) SetApart(t testing.TB, pod *Pod, client *Client, apart bool) {
	t.Helper()
	for _, h := range []*Host{pod.Host, client.Host} {
		port, err := l.hub.links.LinkByIndex(h.link(t, l.wan.name).Attrs().ParentIndex)
		Must(t, "find the bridge port of "+h.Name, err)
		Must(t, "isolate "+h.Name, l.hub.links.LinkSetIsolated(port, apart))
	}
}

func (l *Lab) newHost(t testing.TB, role string, networks ...*network) *Host {
	t.Helper()
	h := NewHost(t, fmt.Sprintf("%s-%d", role, l.hosts.Add(1)))
	for _, n := range networks {
		n.join(t, h)
	}
	return h
}

// network is a bridge. Its name is also that of each member's link to it.
type network struct {
	name     string
	hub      *Host
	prefixes []netip.Prefix
	members  atomic.Int32
}

func newNetwork(t testing.TB, hub *Host, name string, prefixes ...netip.Prefix) *network {
	t.Helper()
	n := &network{name: name, hub: hub, prefixes: prefixes}
	// A bridge without an address of its own borrows its ports' lowest, and
	// changing it under a neighbour's cache would cut that neighbour off.
	attrs := netlink.LinkAttrs{Name: name, HardwareAddr: []byte{2, 0, 0, 0, 0, 1}, TxQLen: -1}
	Need(t, "bridge devices", hub.links.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}))
	n.configure(t, hub, n.members.Add(1))
	return n
}

func (n *network) hubAddr() netip.Addr { return n.prefixes[0].Addr().Next() }

func (n *network) join(t testing.TB, h *Host) {
	t.Helper()
	number := n.members.Add(1)
	attrs := netlink.NewLinkAttrs()
	attrs.Name = fmt.Sprint(n.name, number)
	attrs.MasterIndex = n.hub.link(t, n.name).Attrs().Index
	port := netlink.NewVeth(attrs)
	port.PeerName, port.PeerNamespace = n.name, netlink.NsFd(h.ns)
	Need(t, "veth devices", n.hub.links.LinkAdd(port))
	Must(t, "bring up "+port.Name, n.hub.links.LinkSetUp(port))
	n.configure(t, h, number)
	// The kernel reports a carrier up to a second late, and until then the
	// bridge drops the port's frames.
	WaitFor(t, "a carrier on "+port.Name, func() error {
		for _, link := range []netlink.Link{h.link(t, n.name), n.hub.link(t, port.Name), n.hub.link(t, n.name)} {
			if state := link.Attrs().OperState; state != netlink.OperUp && state != netlink.OperUnknown {
				return fmt.Errorf("%s is %s", link.Attrs().Name, state)
			}
		}
		return nil
	})
}

func (n *network) configure(t testing.TB, h *Host, number int32) {
	t.Helper()
	Must(t, "bring up "+n.name, h.links.LinkSetUp(h.link(t, n.name)))
	for _, p := range n.prefixes {
		addr := p.Addr()
		for range number {
			addr = addr.Next()
		}
		h.AddAddr(t, n.name, netip.PrefixFrom(addr, p.Bits()))
		if addr.Is4() {
			h.IPv4 = addr
		} else {
			h.IPv6 = addr
		}
	}
}
