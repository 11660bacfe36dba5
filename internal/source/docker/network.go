package docker

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// vantage is where this process stands among the engine's networks.
type vantage struct {
	all []container.Summary
	// networks are those of our own container, by name. They are nil if we are in none.
	networks map[string]*network.EndpointSettings
	// links are the host's, if we are on the engine's host and on its network.
	links []netip.Prefix
	// host is the engine's host as we reach it. It is invalid if we do not.
	host netip.Addr
}

// newVantage finds our container by its address. Only an engine on this machine can have it.
func newVantage(all []container.Summary, own []netip.Prefix, engineIsHere bool) vantage {
	v := vantage{all: all}
	isOwn := func(addr netip.Addr) bool {
		return slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Addr() == addr })
	}
	for _, c := range all {
		for _, name := range slices.Sorted(maps.Keys(networksOf(c))) {
			if n := networksOf(c)[name]; c.State == container.StateRunning && isOwn(addressOn(n)) {
				v.networks, v.host = networksOf(c), cmp.Or(v.host, n.Gateway)
			}
		}
	}
	if v.networks == nil && engineIsHere {
		v.links, v.host = own, loopback
	}
	return v
}

func networksOf(c container.Summary) map[string]*network.EndpointSettings {
	if c.NetworkSettings == nil {
		return nil
	}
	return c.NetworkSettings.Networks
}

func addressOn(n *network.EndpointSettings) netip.Addr {
	if n == nil {
		return netip.Addr{}
	}
	return cmp.Or(n.IPAddress, n.GlobalIPv6Address)
}

// lender returns the container whose network c uses, which is mostly c itself.
func (v vantage) lender(c container.Summary) container.Summary {
	id, borrows := strings.CutPrefix(c.HostConfig.NetworkMode, "container:")
	for _, other := range v.all {
		if borrows && (other.ID == id || nameOf(other) == id) {
			return other
		}
	}
	return c
}

// endpoint leads to a container's own address, or else to the port that it publishes on the host. Port 0 keeps the client's.
func (v vantage) endpoint(c container.Summary, proto exposure.Protocol, port uint16) (exposure.Endpoint, error) {
	c = v.lender(c)
	networks := networksOf(c)
	names := slices.Sorted(maps.Keys(networks))
	for _, name := range names {
		addr := addressOn(networks[name])
		onLink := func(link netip.Prefix) bool { return link.Contains(addr) }
		if addr.IsValid() && (v.networks[name] != nil || slices.ContainsFunc(v.links, onLink)) {
			return exposure.EndpointAt(netip.AddrPortFrom(addr, port)), nil
		}
	}
	if v.host.IsValid() && (c.HostConfig.NetworkMode == "host" || slices.Contains(names, "host")) {
		return exposure.EndpointAt(netip.AddrPortFrom(v.host, port)), nil
	}
	for _, p := range c.Ports {
		addr := p.IP
		if !addr.IsValid() || addr.IsUnspecified() {
			addr = v.host
		}
		if p.PrivatePort == port && p.Type == string(proto) && p.PublicPort != 0 && addr.IsValid() && (!addr.IsLoopback() || v.host.IsLoopback()) {
			return exposure.EndpointAt(netip.AddrPortFrom(addr, p.PublicPort)), nil
		}
	}
	if len(names) == 0 || names[0] == "none" {
		return exposure.Endpoint{}, exposure.Mistakef("the container is on no network").Cure("put it on one of the appliance's")
	}
	return exposure.Endpoint{}, exposure.Mistakef("the container shares no network with the appliance, and does not publish that port").
		Cure("put the appliance on the network %s too, or the container on one of the appliance's", names[0])
}
