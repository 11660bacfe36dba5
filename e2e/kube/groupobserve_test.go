//go:build linux

package kube

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// waitDefined waits until the API has a Service that check, if any, accepts.
func (g *group) waitDefined(t *testing.T, name string, check func(api.Service) error) (service api.Service) {
	t.Helper()
	lab.WaitFor(t, name+" in the API", func() error {
		var found bool
		if service, found = g.api.Service(name); !found {
			return errors.New("it does not exist")
		} else if check == nil {
			return nil
		}
		return check(service)
	})
	return service
}

// waitServices waits until the API has these Services and no others.
func (g *group) waitServices(t *testing.T, want ...string) {
	t.Helper()
	lab.WaitFor(t, "the Services in the API", func() error {
		var got []string
		for _, service := range g.api.Services() {
			got = append(got, service.Name)
		}
		return differs(got, slices.Sorted(slices.Values(want)))
	})
}

// vips waits until a Service exists, and returns its addresses.
func (g *group) vips(t *testing.T, name string) (v4, v6 netip.Addr) {
	t.Helper()
	addrs := g.waitDefined(t, name, nil).Addrs
	return netip.MustParseAddr(addrs[0]), netip.MustParseAddr(addrs[1])
}

// callService returns a request to the IPv4 address of a Service.
func (g *group) callService(t *testing.T, name string, port uint16) call {
	t.Helper()
	vip, _ := g.vips(t, name)
	return g.call(vip, port)
}

// waitAdverts waits until control knows r to be active for these Services and no others.
func (g *group) waitAdverts(t *testing.T, r *replica, want ...string) {
	t.Helper()
	lab.WaitFor(t, "the adverts of "+r.account, func() error { return g.checkAdverts(r, want...) })
}

func (g *group) checkAdverts(r *replica, want ...string) error {
	var got []string
	for _, name := range g.Tailnet.Adverts(r.Name) {
		got = append(got, name.String())
	}
	return differs(got, slices.Sorted(slices.Values(want)))
}

func nameInDNS(service string) string {
	return tailcfg.ServiceName(service).WithoutPrefix() + "." + tailnet.Domain
}

// shown is an entry in the status of an Ingress or a Service.
type shown struct{ Hostname, IP string }

func (s *site) shownOnIngress(t *testing.T, name string) (all []shown) {
	t.Helper()
	for _, entry := range s.ingressStatus(t, name) {
		all = append(all, shown{entry.Hostname, entry.IP})
	}
	return all
}

func (s *site) shownOnService(t *testing.T, name string) (all []shown) {
	t.Helper()
	for _, entry := range s.serviceStatus(t, name).LoadBalancer.Ingress {
		all = append(all, shown{entry.Hostname, entry.IP})
	}
	return all
}

// waitShown waits until read, which is one of the two above, returns want.
func waitShown(t *testing.T, read func(*testing.T, string) []shown, name string, want ...shown) {
	t.Helper()
	lab.WaitFor(t, "the status of "+name, func() error { return differs(read(t, name), want) })
}

// entry returns what the status of an IPv4 Service says once its Tailscale Service is served.
func (g *group) entry(t *testing.T, service string) shown {
	t.Helper()
	vip, _ := g.vips(t, service)
	return shown{nameInDNS(service), vip.String()}
}

// bothEntries returns what that of an Ingress says.
func (g *group) bothEntries(t *testing.T, service string) []shown {
	t.Helper()
	v4, v6 := g.vips(t, service)
	return []shown{{nameInDNS(service), v4.String()}, {nameInDNS(service), v6.String()}}
}

func (g *group) statusWrites(t *testing.T, r *replica) []request {
	t.Helper()
	return g.requests(t, g.user(r.account), func(r request) bool { return r.isWrite() && r.ObjectRef.Subresource == "status" })
}
