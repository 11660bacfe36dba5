//go:build linux

package e2e

import (
	"errors"
	"net/netip"
	"os"
	"testing"

	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// via returns the 4via6 form of an IPv4 prefix.
func via(t *testing.T, p netip.Prefix) netip.Prefix {
	t.Helper()
	mapped, err := tsaddr.MapVia(7, p)
	lab.Must(t, "map "+p.String(), err)
	return mapped
}

func viaAddr(t *testing.T, addr netip.Addr) netip.Addr {
	t.Helper()
	return via(t, netip.PrefixFrom(addr, 32)).Addr()
}

func testSubnetRoutes(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	serveName(t, s.backend, 8000, "backend")
	serveEcho(t, s.backend, 7)
	s.run(t, "--route", lab.LAN.String(), "--route", lab.LAN6.String(), "--route", via(t, lab.LAN).String())
	vacant4, vacant6 := netip.MustParseAddr("10.7.0.250"), netip.MustParseAddr("fd07::250")

	for _, c := range []struct {
		name         string
		live, vacant netip.Addr
		by           carrier
	}{
		{"IPv4", s.backend.IPv4, vacant4, byNAT},
		{"IPv6", s.backend.IPv6, vacant6, byNAT},
		{"4via6", viaAddr(t, s.backend.IPv4), viaAddr(t, vacant4), byRelay},
	} {
		t.Run(c.name, func(t *testing.T) {
			waitName(t, s.client, at(c.live, 8000), "backend")
			// A route that has just been approved is relayed until the firewall has its rules.
			if c.by == byNAT && e != lab.Userspace {
				s.waitKernelCarries(t, at(c.live, 7))
			}
			s.checkWire(c.live, s.backend, c.by)(t)
			if err := s.client.Ping(c.vacant, 56, silence); !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("ping %s, where there is no host: %v; want no reply", c.vacant, err)
			}
		})
	}
}

func testRouteIsServedOnlyWhileApproved(t *testing.T, e lab.Engine) {
	s := newSiteOn(t, e, tailnet.Options{})
	serveName(t, s.backend, 80, "backend")
	a := s.run(t, "--route", lab.LAN.String())
	to := at(s.backend.IPv4, 80)
	if problem := a.WaitProblem(t, exposure.RouteNotApproved); problem.Cure == "" {
		t.Errorf("%v has no cure", problem)
	}

	// Peers are told of these AllowedIPs and the node itself is not, so the
	// client keeps sending whether or not the route is approved.
	node := s.Tailnet.Node(a.Name)
	node.AllowedIPs = append(node.AllowedIPs, lab.LAN)
	s.Tailnet.Control.UpdateNode(node)
	lab.WaitFor(t, "the client to route the LAN", func() error {
		conn, err := s.client.DialContext(t.Context(), "udp", to.String())
		if err != nil {
			return err
		}
		return conn.Close()
	})
	wantCounted(t, a, "tcp", "not_approved", func() { wantDropped(t, s.client, to) })

	s.Tailnet.Approve(node, lab.LAN)
	a.WaitStatus(t, "no problems", func(st exposure.Status) bool { return len(st.Problems) == 0 })
	waitName(t, s.client, to, "backend")

	s.Tailnet.Approve(node)
	a.WaitProblem(t, exposure.RouteNotApproved)
	wantCounted(t, a, "tcp", "not_approved", func() { wantDropped(t, s.client, to) })
	a.WaitReady(t)
}

func testExitNode(t *testing.T, e lab.Engine) {
	s := newSiteFor(t, e)
	public := s.Internet(t, s.pod)
	serveName(t, public, 8000, "public")
	serveName(t, s.backend, 8000, "private")
	a := s.run(t, "--exit-node")
	lab.WaitFor(t, "the client to be offered the exit node", func() error {
		set := s.client.Tailscale(t, "set", "--exit-node", a.Node4.String())
		if set.Wait(t) != 0 {
			return errors.New(set.Stderr.String())
		}
		return nil
	})

	waitName(t, s.client, at(public.IPv4, 8000), "public")
	s.checkWire(public.IPv4, public, byNAT)(t)
	// Tailscale's own filter drops these before the engine could refuse them.
	wantDropped(t, s.client, at(s.backend.IPv4, 8000))
	wantDropped(t, s.client, at(s.backend.IPv6, 8000))
}
