package podnet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tailscale/wireguard-go/tun"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
	"github.com/tsappliance/tsappliance/internal/host/firewall"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// deviceName is tailscaled's, which users' scripts and firewalls name.
const deviceName = "tailscale0"

// Network is the TUN, and all that leads to it.
type Network struct {
	cfg    Config
	parts  Parts
	tun    tun.Device
	joined *netdev.Joined
	pump   sync.WaitGroup
	plan   atomic.Pointer[exposure.Plan]
	opened kernelFlows
	closed atomic.Bool
	dns    atomic.Pointer[dnsServer] // nil until the node has an IPv4 address

	resolvConf resolvConf
	tailnetDNS atomic.Pointer[exposure.TailnetDNS]
	ownNames   nameSet

	// The rest belongs to Apply.
	routing  *routing
	firewall hostFirewall
	target   target
}

// Open makes the TUN, or says what the host lacks.
func Open(cfg Config) (*Network, error) {
	if !netdev.HasNetAdmin() {
		return nil, errors.New("the process lacks CAP_NET_ADMIN")
	}
	device, err := tun.CreateTUN(deviceName, packets.MTU)
	if errors.Is(err, unix.EBUSY) {
		return nil, fmt.Errorf("another program has %s", deviceName)
	} else if err != nil {
		return nil, fmt.Errorf("/dev/net/tun cannot be used: %w", err)
	}
	n := &Network{cfg: cfg, tun: device, resolvConf: resolvConf{path: cfg.ResolvConf}, firewall: hostFirewall{cfg: cfg}}
	n.plan.Store(new(exposure.Plan))
	n.tailnetDNS.Store(new(exposure.TailnetDNS))
	link, err := netlink.LinkByName(deviceName)
	if err == nil {
		n.routing, err = startRouting(link)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up %s: %w", deviceName, err), device.Close())
	}
	n.target.link = link
	// A process that was killed has left these. Apply says what is wrong, if either is wanted.
	_, _ = n.resolvConf.restore(), new(firewall.NFTables).Install(noTarget)
	if err := n.firewall.setStatefulFilter(cfg.StatefulFiltering); err != nil && cfg.StatefulFiltering {
		return nil, errors.Join(err, n.Close())
	}
	if err := n.route(n.plan.Load(), nil, n.resolvConf.resolvers()); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// Join returns the device to hand to WireGuard. inner is the engine's.
func (n *Network) Join(inner tun.Device, parts Parts) tun.Device {
	n.parts, n.joined = parts, netdev.Join(n.tun, inner)
	n.joined.Sorter = n
	n.pump.Go(n.joined.Pump)
	return n.joined
}

// Apply makes the host match a Plan. It does nothing that has been done, and tries again what has failed.
func (n *Network) Apply(plan *exposure.Plan, tailnet Tailnet) (problems []exposure.Problem) {
	n.plan.Store(plan)
	n.tailnetDNS.Store(&tailnet.DNS)
	note := func(field string, err error, cure string) {
		if err != nil {
			problems = append(problems, exposure.NewProblem(exposure.Origin{Field: field}, exposure.DeviceFailed, err.Error(), cure))
		}
	}
	const checkOthers = "check what else manages this network namespace"
	resolvers := n.resolvConf.resolvers()
	note("TS_USERSPACE", n.route(plan, tailnet.Routes, resolvers), checkOthers)
	note("TS_USERSPACE", n.firewall.apply(wantedOpenings(plan, tailnet.Port)),
		"accept "+deviceName+" in the host's firewall yourself, or give the container what it lacks")
	note("TS_USERSPACE", n.serveDNS(plan.Addrs, resolvers), checkOthers)
	var err error
	if plan.Outbound.AcceptDNS && n.dns.Load() != nil {
		err = n.resolvConf.takeOver(tailnet.DNS.Search)
	} else {
		err = n.resolvConf.restore()
	}
	note("TS_ACCEPT_DNS", err, "let the container write "+n.cfg.ResolvConf+", or name 100.100.100.100 in the pod's own DNS settings")
	note(plan.Outbound.TargetOrigin.Field, n.target.apply(plan, tailnet.Port),
		"the kernel needs nftables, and for an IPv6 target the sysctl net.ipv6.conf.all.forwarding=1")
	return problems
}

func (n *Network) route(plan *exposure.Plan, toPeers []netip.Prefix, resolvers []netip.AddrPort) error {
	routes := routesToPeers(toPeers)
	if n.cfg.UsesExitNode {
		subnets, err := n.routing.ownSubnets()
		if err != nil {
			return err
		}
		addExitRoutes(routes, subnets, n.kept(plan, resolvers))
	}
	return n.routing.apply(plan.Addrs, routes)
}

// kept returns what an exit node must leave to the host's own network.
func (n *Network) kept(plan *exposure.Plan, resolvers []netip.AddrPort) []netip.Addr {
	addrs := []netip.Addr{n.cfg.APIServer}
	for _, resolver := range resolvers {
		addrs = append(addrs, resolver.Addr())
	}
	for _, pool := range plan.Pools {
		for _, backend := range pool.Addrs {
			addrs = append(addrs, backend.Addr())
		}
	}
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !addr.IsValid() || !exposure.IsInternet(addr) })
}

// Flush gives the tunnel a moment to send what the engine has queued.
func (n *Network) Flush() { n.joined.Flush() }

// Close may follow Open at once, and may be called again.
func (n *Network) Close() error {
	if n.closed.Swap(true) {
		return nil
	}
	errs := []error{n.resolvConf.restore(), n.serveDNS(nil, nil), n.target.apply(new(exposure.Plan), 0), n.firewall.close(), n.routing.close()}
	var device interface{ Close() error } = n.tun
	if n.joined != nil {
		device = n.joined
	}
	if err := device.Close(); !errors.Is(err, os.ErrClosed) { // the tunnel has closed it, if it ever ran
		errs = append(errs, err)
	}
	n.pump.Wait()
	return errors.Join(errs...)
}
