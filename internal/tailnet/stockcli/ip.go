package stockcli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"

	"tailscale.com/ipn/ipnstate"
)

func (c *Command) ip(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("ip", flag.ContinueOnError)
	onlyFirst := flags.Bool("1", false, "print only the first address")
	only4 := flags.Bool("4", false, "print only the IPv4 address")
	only6 := flags.Bool("6", false, "print only the IPv6 address")
	expected := flags.String("assert", "", "print nothing, and fail unless this node has the `address`")
	if err := c.parse(flags, args); err != nil {
		return err
	} else if flags.NArg() > 1 {
		return errors.New("tailscale ip takes one peer at most; put the flags before it")
	} else if *only4 && *only6 || *onlyFirst && (*only4 || *only6) {
		return errors.New("tailscale ip: -1, -4 and -6 exclude each other; keep one")
	}
	status, err := c.node.Status(ctx)
	if err != nil {
		return err
	}
	addrs := status.TailscaleIPs
	if *expected != "" {
		if !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return addr.String() == *expected }) {
			return fmt.Errorf("--assert: this node has %v, and not %s", addrs, *expected)
		}
		return nil
	}
	if flags.Arg(0) != "" {
		if addrs, err = c.addrsOf(ctx, status, flags.Arg(0)); err != nil {
			return err
		}
	}
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return *only4 && !addr.Is4() || *only6 && !addr.Is6() })
	if len(addrs) == 0 {
		return fmt.Errorf("there is no such address, and the node's state is %s; `tsappliance status` says more", status.BackendState)
	}
	if *onlyFirst {
		addrs = addrs[:1]
	}
	for _, addr := range addrs {
		c.printf("%s\n", addr)
	}
	return nil
}

// addrsOf returns all addresses of the node or the Service that has a name or an address.
func (c *Command) addrsOf(ctx context.Context, status *ipnstate.Status, target string) ([]netip.Addr, error) {
	addr, err := resolve(ctx, status, target)
	if err != nil {
		return nil, err
	}
	for _, node := range allNodes(status) {
		if slices.Contains(node.TailscaleIPs, addr) {
			return node.TailscaleIPs, nil
		}
	}
	services, err := c.node.GetServices(ctx)
	if err != nil {
		return nil, err
	}
	for _, service := range services {
		if slices.Contains(service.Addrs, addr) {
			return service.Addrs, nil
		}
	}
	return nil, fmt.Errorf("no peer or Service has the address %s; `tailscale status` lists the peers", addr)
}

// resolve takes an address, a node's name, or else a name in DNS.
func resolve(ctx context.Context, status *ipnstate.Status, target string) (netip.Addr, error) {
	if addr, err := netip.ParseAddr(target); err == nil {
		return addr, nil
	}
	for _, node := range allNodes(status) {
		// The sidecar may not be the container's resolver, so a full name is known here too.
		isFullName := strings.EqualFold(strings.TrimSuffix(target, ".")+".", node.DNSName)
		if len(node.TailscaleIPs) > 0 && (isFullName || strings.EqualFold(target, shortName(status, node))) {
			return node.TailscaleIPs[0], nil
		}
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", target)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("no peer is named %q: %w; `tailscale status` lists the peers", target, err)
	}
	return addrs[0].Unmap(), nil
}

func allNodes(status *ipnstate.Status) []*ipnstate.PeerStatus {
	nodes := slices.Collect(maps.Values(status.Peer))
	if status.Self != nil {
		nodes = append(nodes, status.Self)
	}
	return nodes
}
