package exposure

import (
	"cmp"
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
		return "", Mistakef("%q is not the name of a Service", s).
			Cure("write svc: and up to 63 letters, digits and inner hyphens, such as svc:web")
	}
	return ServiceName(servicePrefix + label), nil
}

// VIP is an address on the tailnet that several nodes can serve: either a plain
// one or a Tailscale Service. The zero value is the node's own addresses.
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
	*v = (VIP{})
	if strings.HasPrefix(string(text), servicePrefix) {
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
			return nil, Mistakef("%q is not one IP address", text).Cure("write one such as 100.64.200.1")
		}
		addr = addr.Unmap()
		if within(neverRouted, addr) || within(magicDNS, addr) || viaRange.Contains(addr) {
			return nil, Mistakef("%s is reserved, and no client would send to it", addr).
				Cure("choose a free address, such as one in 100.64.0.0/10")
		}
		vips = append(vips, VIP{Addr: addr})
	}
	if len(vips) == 0 {
		return nil, Mistakef("no address is given").Cure("write one such as 100.64.200.1")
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
	// Tags is empty to leave those that the Service has.
	Tags []string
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
	// Tags has those that the API last showed for each Service. It is nil if Owned is the word of a release that shared none.
	Tags map[ServiceName][]string
}

// VIPState is how far this node has come with a VIP.
type VIPState uint8

// The states. The node's own Site has the first.
const (
	NotAVIP VIPState = iota
	// VIPNotOwned is a Service that is not known to be the group's.
	VIPNotOwned
	// VIPDormant has nothing to serve, or is being withdrawn.
	VIPDormant
	// VIPRequested waits for the tailnet's grant.
	VIPRequested
	// VIPStandby and VIPDormantStandby are the last two while another node serves the VIP.
	VIPStandby
	VIPDormantStandby
	// VIPPaused is still granted, but asks for no traffic.
	VIPPaused
	// VIPAnnouncing is about to tell the tailnet that it takes traffic, and VIPTaking has.
	VIPAnnouncing
	VIPTaking
	// VIPBackup is a plain one that is granted while another node is primary. It serves whoever is sent to it.
	VIPBackup
)

// vipStates says what each state means. A host of a Service gets its certificate, an
// advertised VIP asks for traffic, and a granted one admits it.
var vipStates = [...]struct{ hosted, advertised, granted, standby bool }{
	NotAVIP:           {granted: true},
	VIPNotOwned:       {},
	VIPDormant:        {hosted: true},
	VIPRequested:      {hosted: true, advertised: true},
	VIPStandby:        {hosted: true, advertised: true, standby: true},
	VIPDormantStandby: {hosted: true, standby: true},
	VIPPaused:         {hosted: true, granted: true},
	VIPAnnouncing:     {hosted: true, advertised: true, granted: true},
	VIPTaking:         {hosted: true, advertised: true, granted: true},
	VIPBackup:         {hosted: true, advertised: true, granted: true, standby: true},
}

func (s VIPState) Hosted() bool     { return vipStates[s].hosted }
func (s VIPState) Advertised() bool { return vipStates[s].advertised }
func (s VIPState) Granted() bool    { return vipStates[s].granted }
func (s VIPState) Standby() bool    { return vipStates[s].standby }

// Active reports whether the node has asked for the VIP's traffic and may take it.
func (s VIPState) Active() bool { return s.Advertised() && s.Granted() }

// vipFacts are what decides a VIPState.
type vipFacts struct{ hosted, granted, wanted, told, servedElsewhere bool }

func (f vipFacts) state() VIPState {
	switch {
	case !f.hosted:
		return VIPNotOwned
	case f.granted && !f.wanted:
		return VIPPaused
	case f.granted && !f.told:
		return VIPAnnouncing
	case f.granted:
		return VIPTaking
	case f.servedElsewhere && f.wanted:
		return VIPStandby
	case f.servedElsewhere:
		return VIPDormantStandby
	case f.wanted:
		return VIPRequested
	}
	return VIPDormant
}
