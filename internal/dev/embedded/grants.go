package embedded

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

// Tailnet grants each node whatever it asks for. It expects one host for all Services.
type Tailnet struct {
	Servers

	mu       sync.Mutex
	services tailcfg.ServiceIPMappings
	granted  map[key.NodePublic]grant
}

type grant struct {
	routes   []netip.Prefix
	services int
}

// Start returns a running Tailnet on loopback.
func Start() (*Tailnet, error) {
	t := &Tailnet{services: tailcfg.ServiceIPMappings{}, granted: map[key.NodePublic]grant{}}
	return t, t.Start(Options{Configure: func(control *testcontrol.Server) error {
		control.HoldMapRequest = t.grantRequested
		return nil
	}})
}

// DefineService creates a Tailscale Service, unless it exists.
func (t *Tailnet) DefineService(name tailcfg.ServiceName) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.services[name] != nil {
		return
	}
	t.services[name] = ServiceAddrs(len(t.services))
	var domains []string
	for name := range t.services {
		domains = append(domains, name.WithoutPrefix()+"."+Domain)
	}
	t.SetCertDomains(domains)
}

func (t *Tailnet) grantRequested(req *tailcfg.MapRequest) (done func()) {
	// A streaming request repeats the Hostinfo that it started with.
	if req.Stream || req.Hostinfo == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	routes := slices.Clone(req.Hostinfo.RoutableIPs)
	var hosted tailcfg.ServiceIPMappings
	if req.Hostinfo.ServicesHash != "" {
		hosted = t.services
	}
	for _, name := range slices.Sorted(maps.Keys(hosted)) {
		for _, addr := range hosted[name] {
			routes = append(routes, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	if last := t.granted[req.NodeKey]; !slices.Equal(last.routes, routes) || last.services != len(hosted) {
		t.granted[req.NodeKey] = grant{routes, len(hosted)}
		t.Control.SetNodeCapMap(req.NodeKey, HostCapability(hosted))
		t.Control.SetSubnetRoutes(req.NodeKey, routes)
	}
	return nil
}

// ServiceAddrs returns the IPv4 and IPv6 address of the Service that is defined after
// some others. They are far from the nodes', which count up from 100.64.0.1.
func ServiceAddrs(others int) []netip.Addr {
	v4 := netip.AddrFrom4([4]byte{100, 80, byte((others + 1) >> 8), byte(others + 1)})
	return []netip.Addr{v4, tsaddr.Tailscale4To6(v4)}
}

// HostCapability returns what tells a node that it may host some Services.
func HostCapability(vips tailcfg.ServiceIPMappings) tailcfg.NodeCapMap {
	if len(vips) == 0 {
		return nil
	}
	value, _ := json.Marshal(vips) // names and addresses always encode
	return tailcfg.NodeCapMap{tailcfg.NodeAttrServiceHost: {tailcfg.RawMessage(value)}}
}

// SetCertDomains lets nodes order certificates for further names. The control server
// has one such list for all nodes, and no method that sets it. But it logs under its
// lock when routes are set, here those of no node, and that is when onControlLog can
// safely write the list.
func (s *Servers) SetCertDomains(domains []string) {
	s.certDomains.Store(&domains)
	s.Control.SetSubnetRoutes(key.NodePublic{}, nil)
	s.Control.SetNodeCapMap(key.NodePublic{}, nil) // sends every node a new map
}

func (s *Servers) onControlLog(format string, _ ...any) {
	if !strings.HasPrefix(format, "Setting subnet routes") {
		return
	}
	if domains := s.certDomains.Swap(nil); domains != nil && s.Control.DNSConfig != nil {
		s.Control.DNSConfig.CertDomains = *domains
	}
}
