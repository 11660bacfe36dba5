package tailnet

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/dev/embedded"
)

// service is a Tailscale Service.
type service struct {
	addrs []netip.Addr
	// ports are those that a host must offer, or else it gets no traffic.
	ports    []tailcfg.ProtoPortRange
	approved map[*member]bool
	// host gets the traffic, and may be nil. While another should, moveAt is when that happens.
	host      *member
	moveAt    time.Time
	preferred string
}

// DefineService creates a Tailscale Service, unless it exists, and returns its
// IPv4 and IPv6 address. No address is ever given out twice.
func (t *Tailnet) DefineService(name tailcfg.ServiceName) (v4, v6 netip.Addr) {
	t.change(func() {
		if t.services[name] == nil {
			t.services[name] = &service{addrs: embedded.ServiceAddrs(t.defined), approved: map[*member]bool{}}
			t.defined++
		}
		v4, v6 = t.services[name].addrs[0], t.services[name].addrs[1]
	})
	return v4, v6
}

// RequirePorts sets the ports that each host of a Service must offer.
func (t *Tailnet) RequirePorts(name tailcfg.ServiceName, ports []tailcfg.ProtoPortRange) {
	t.change(func() {
		if s := t.services[name]; s != nil {
			s.ports = slices.Clone(ports)
		}
	})
}

// ApproveHost does what an admin does in the console, for the newest node with the given
// hostname. That node must be tagged, and must report the Service as active.
func (t *Tailnet) ApproveHost(name tailcfg.ServiceName, hostname string) (err error) {
	node := t.Node(hostname)
	if node == nil || len(node.Tags) == 0 {
		return fmt.Errorf("approve a host of %s: no tagged node is named %s", name, hostname)
	}
	t.change(func() {
		s, m := t.services[name], t.member(node.Key)
		isActive := func(reported *tailcfg.VIPService) bool { return reported.Name == name && reported.Active }
		switch {
		case s == nil:
			err = fmt.Errorf("approve a host of %s: there is no such Service", name)
		case !slices.ContainsFunc(m.report.VIPServices, isActive):
			err = fmt.Errorf("approve a host of %s: %s is not active for it", name, hostname)
		default:
			s.approved[m] = true
		}
	})
	return err
}

// DeleteService takes a Service away from its hosts and its clients.
func (t *Tailnet) DeleteService(name tailcfg.ServiceName) {
	t.change(func() { delete(t.services, name) })
}

// PreferHost sends the traffic of a Service to the node with the given hostname
// whenever that is active. Otherwise traffic stays where it is while it can.
func (t *Tailnet) PreferHost(name tailcfg.ServiceName, hostname string) {
	t.change(func() {
		if s := t.services[name]; s != nil {
			s.preferred = hostname
		}
	})
}

// Adverts returns, sorted, the Services that the newest node with the given
// hostname last reported as active, whether they exist or not.
func (t *Tailnet) Adverts(hostname string) (names []tailcfg.ServiceName) {
	node := t.Node(hostname)
	if node == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, reported := range t.member(node.Key).report.VIPServices {
		if reported.Active {
			names = append(names, reported.Name)
		}
	}
	slices.Sort(names)
	return names
}

// publish tells the control server whatever it does not know yet. It needs t.mu.
func (t *Tailnet) publish() {
	vips, active := map[*member]tailcfg.ServiceIPMappings{}, map[tailcfg.ServiceName][]*member{}
	var domains []string
	for _, m := range t.members {
		vips[m] = tailcfg.ServiceIPMappings{}
		for _, reported := range m.report.VIPServices {
			if s := t.services[reported.Name]; s != nil && (t.autoApprove || s.approved[m]) {
				vips[m][reported.Name] = s.addrs
				domains = append(domains, reported.Name.WithoutPrefix()+"."+Domain)
				if reported.Active && m.online() && s.coveredBy(reported.Ports) {
					active[reported.Name] = append(active[reported.Name], m)
				}
			}
		}
	}
	slices.Sort(domains)
	domains = slices.Compact(domains)
	if !slices.Equal(t.domains, domains) {
		t.domains = domains
		t.SetCertDomains(domains)
	}

	t.electRouters()
	hosted := map[*member][]netip.Prefix{}
	for _, name := range slices.Sorted(maps.Keys(t.services)) {
		s := t.services[name]
		t.move(s, elect(active[name], s.host, s.preferred))
		for _, addr := range s.addrs {
			hosted[s.host] = append(hosted[s.host], netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	for _, m := range t.members {
		if !maps.EqualFunc(m.vips, vips[m], slices.Equal) {
			m.vips = vips[m]
			t.Control.SetNodeCapMap(m.key, embedded.HostCapability(m.vips))
		}
		primary, standby := t.routesOf(m)
		if routes := slices.Concat(primary, hosted[m]); !slices.Equal(m.routes, routes) || !slices.Equal(m.standby, standby) {
			m.routes, m.standby = routes, standby
			t.Control.SetSubnetRoutes(m.key, routes)
		}
	}
}

// elect returns the node that should get the traffic, or nil.
func elect(active []*member, present *member, preferred string) *member {
	switch i := slices.IndexFunc(active, func(m *member) bool { return m.hostname == preferred }); {
	case len(active) == 0:
		return nil
	case i >= 0:
		return active[i]
	case slices.Contains(active, present):
		return present
	}
	return active[0]
}

// move gives the traffic to next, once the present host has been the wrong one for the move delay.
func (t *Tailnet) move(s *service, next *member) {
	switch {
	case next == s.host:
		s.moveAt = time.Time{}
	case s.moveAt.IsZero():
		s.moveAt = time.Now().Add(t.moveDelay)
		t.publishAfter(t.moveDelay)
	case !time.Now().Before(s.moveAt):
		s.host, s.moveAt = next, time.Time{}
	}
}

func (s *service) coveredBy(offered []tailcfg.ProtoPortRange) bool {
	for _, want := range s.ports {
		covers := func(have tailcfg.ProtoPortRange) bool {
			return (have.Proto == 0 || have.Proto == want.Proto) &&
				have.Ports.Contains(want.Ports.First) && have.Ports.Contains(want.Ports.Last)
		}
		if !slices.ContainsFunc(offered, covers) {
			return false
		}
	}
	return true
}
