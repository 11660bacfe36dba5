package exposure

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// ServiceName names a Tailscale Service, as in svc:web.
type ServiceName string

const servicePrefix = "svc:"

// Label returns the name without its prefix. It is the Service's host name.
func (n ServiceName) Label() string { return strings.TrimPrefix(string(n), servicePrefix) }

// ParseServiceName reads svc:NAME, or NAME.
func ParseServiceName(s string) (ServiceName, error) {
	label, err := ParseHostname(ServiceName(strings.ToLower(strings.TrimSpace(s))).Label())
	if err != nil {
		return "", fmt.Errorf("%q is not the name of a Service; write svc: and up to 63 letters, digits and inner hyphens, such as svc:web", s)
	}
	return ServiceName(servicePrefix + label), nil
}

// VIP is a place on the tailnet that several nodes can serve: either a plain
// address or a Tailscale Service. The zero value is the node's own addresses.
type VIP struct {
	Addr    netip.Addr
	Service ServiceName
}

func (v VIP) String() string {
	if v.Addr.IsValid() {
		return v.Addr.String()
	}
	return string(v.Service)
}

// MarshalText writes the address or the Service's name.
func (v VIP) MarshalText() ([]byte, error) { return []byte(v.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (v *VIP) UnmarshalText(text []byte) (err error) {
	if *v = (VIP{}); strings.HasPrefix(string(text), servicePrefix) {
		v.Service = ServiceName(text)
		return nil
	}
	return v.Addr.UnmarshalText(text)
}

func compareVIPs(a, b VIP) int {
	return cmp.Or(cmp.Compare(a.Service, b.Service), a.Addr.Compare(b.Addr))
}

// magicDNS holds the addresses on which every client answers itself.
var magicDNS = prefixes("100.100.100.100/32", "fd7a:115c:a1e0::53/128")

// ParseVIPs reads a comma-separated list of plain addresses.
func ParseVIPs(s string) ([]VIP, error) {
	var vips []VIP
	for text := range listOf(s) {
		addr, err := netip.ParseAddr(text)
		if p, prefixErr := netip.ParsePrefix(text); prefixErr == nil && p.IsSingleIP() {
			addr, err = p.Addr(), nil
		}
		if err != nil || addr.Zone() != "" {
			return nil, fmt.Errorf("%q is not one IP address; write one such as 100.64.200.1", text)
		}
		if addr = addr.Unmap(); within(neverRouted, addr) || within(magicDNS, addr) || viaRange.Contains(addr) {
			return nil, fmt.Errorf("%s is reserved, and no client would send to it; choose a free address, such as one in 100.64.0.0/10", addr)
		}
		vips = append(vips, VIP{Addr: addr})
	}
	if len(vips) == 0 {
		return nil, errors.New("no address is given; write one such as 100.64.200.1")
	}
	slices.SortFunc(vips, compareVIPs)
	return slices.Compact(vips), nil
}

// Service is a Tailscale Service as a proxy group defines it.
type Service struct {
	Origin Origin
	// Name is empty if the object's is unreadable. Any Service may then be its own.
	Name ServiceName
	// Refused is set if the object is not served. Its Service is then neither
	// changed nor deleted, so that a mistake does not cost the address.
	Refused bool
	Tags    []string
	// Ports are TCP ports. Without any, the Service takes them all.
	Ports []uint16
}

// Shared is what the replicas of a group have told each other.
type Shared struct {
	// Served holds the addresses of the VIPs that other replicas serve.
	Served map[VIP][]netip.Addr
	// Owned is nil unless the group manages its Services. It says whether each one
	// is the group's, once the API has answered.
	Owned map[ServiceName]bool
}

// Place adds the forwards, rules, certificates and hosts of part, once for each VIP. With
// no VIP, they are on the node's own addresses.
func (s *Spec) Place(part Spec, vips []VIP) {
	if len(vips) == 0 {
		vips = []VIP{{}}
	}
	for _, vip := range vips {
		for _, f := range part.Forwards {
			f.VIP = vip
			s.Forwards = append(s.Forwards, f)
		}
		for _, r := range part.Rules {
			r.VIP = vip
			s.Rules = append(s.Rules, r)
		}
		for _, c := range part.Certificates {
			c.VIP = vip
			s.Certificates = append(s.Certificates, c)
		}
		for _, h := range part.Hosts {
			h.VIP = vip
			s.Hosts = append(s.Hosts, h)
		}
	}
}

// byVIP undoes Place.
func (s Spec) byVIP() map[VIP]*Spec {
	parts := map[VIP]*Spec{{}: {}}
	part := func(vip VIP) *Spec {
		if parts[vip] == nil {
			parts[vip] = new(Spec)
		}
		return parts[vip]
	}
	for _, f := range s.Forwards {
		part(f.VIP).Forwards = append(part(f.VIP).Forwards, f)
	}
	for _, r := range s.Rules {
		part(r.VIP).Rules = append(part(r.VIP).Rules, r)
	}
	for _, c := range s.Certificates {
		part(c.VIP).Certificates = append(part(c.VIP).Certificates, c)
	}
	for _, h := range s.Hosts {
		if named := parts[h.VIP]; named != nil { // a name alone makes no Site
			named.Hosts = append(named.Hosts, h)
		}
	}
	return parts
}
