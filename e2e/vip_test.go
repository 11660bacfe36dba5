//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"tailscale.com/net/tsaddr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// No host of a lab has these addresses.
var (
	vip4     = netip.MustParseAddr("10.99.0.1")
	vip6     = netip.MustParseAddr("fd99::1")
	otherVIP = netip.MustParseAddr("10.98.0.1")
)

func hostRoutes(addrs ...netip.Addr) (routes []netip.Prefix) {
	for _, addr := range addrs {
		routes = append(routes, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return routes
}

// checkAdvertised expects control to have heard of these VIPs and no other route.
func (s *site) checkAdvertised(a *lab.Appliance, vips ...netip.Addr) error {
	got, want := s.Tailnet.Node(a.Name).Hostinfo.RoutableIPs().AsSlice(), hostRoutes(vips...)
	tsaddr.SortPrefixes(got)
	tsaddr.SortPrefixes(want)
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s advertises %v, want %v", a.Name, got, want)
	}
	return nil
}

func (s *site) waitAdvertised(t *testing.T, a *lab.Appliance, vips ...netip.Addr) {
	t.Helper()
	lab.WaitFor(t, "the adverts", func() error { return s.checkAdvertised(a, vips...) })
}

// waitRouted waits until the client's kernel sends each address into the tunnel.
func waitRouted(t *testing.T, c *lab.Client, addrs ...netip.Addr) {
	t.Helper()
	for _, addr := range addrs {
		lab.WaitFor(t, "the client to route "+addr.String(), func() error {
			conn, err := c.DialContext(t.Context(), "udp", at(addr, 9).String())
			if err != nil {
				return err
			}
			return conn.Close()
		})
	}
}

// routeEarly tells the client, and not the node, that the node has the VIPs,
// as happens for a moment in a failover.
func (s *site) routeEarly(t *testing.T, a *lab.Appliance, vips ...netip.Addr) {
	t.Helper()
	node := s.Tailnet.Node(a.Name)
	node.AllowedIPs = append(node.AllowedIPs, hostRoutes(vips...)...)
	s.Tailnet.Control.UpdateNode(node)
	waitRouted(t, s.client, vips...)
}

// browserAt returns a browser for which every name leads to vip.
func (s *webSite) browserAt(t *testing.T, vip netip.Addr, proto string) *browser {
	return newBrowser(t, func(ctx context.Context, network, addr string) (net.Conn, error) {
		_, port, err := net.SplitHostPort(addr)
		if err != nil {
			return nil, err
		}
		return s.client.DialContext(ctx, network, net.JoinHostPort(vip.String(), port))
	}, s.roots, proto)
}

// waitVIPs waits until both ends know that the appliance serves the VIPs.
func (s *site) waitVIPs(t *testing.T, a *lab.Appliance, vips ...netip.Addr) {
	t.Helper()
	a.WaitMetric(t, float64(len(vips)), "tsappliance_vips", "state="+string(exposure.Serving))
	waitRouted(t, s.client, vips...)
}

func testVIPCarriesEveryPort(t *testing.T, e lab.Engine) {
	s := newSiteOn(t, e, tailnet.Options{})
	a := s.dnat(t, "--vip", vip4.String(), "--vip", vip6.String())
	s.waitAdvertised(t, a, vip4, vip6)
	s.Tailnet.Approve(s.Tailnet.Node(a.Name), hostRoutes(vip4, vip6)...)
	waitSettled(t, a)
	waitRouted(t, s.client, vip4, vip6)

	t.Run("IPv4", s.checkWire(vip4, s.backend, byNAT))
	t.Run("IPv6", s.checkWire(vip6, s.backend, byRelay))
	t.Run("the node's own address is closed", func(t *testing.T) {
		serveName(t, s.backend, 8000, "backend")
		for _, network := range []string{"tcp", "udp"} {
			wantName(t, s.client, network, at(vip4, 8000), "backend")
			wantRefusedAs(t, a, "not_exposed", s.client, network, at(a.Node4, 8000))
			wantRefusedAs(t, a, "not_exposed", s.client, network, at(a.Node6, 8000))
		}
	})
}

func testVIPServesHTTP(t *testing.T, e lab.Engine) {
	s := newWebSiteOn(t, e, lab.Approving(tailnet.Options{}))
	a := s.run(t, "--vip", vip4.String(), "--vip", vip6.String(), "--http", s.toApp(80))
	s.waitVIPs(t, a, vip4, vip6)
	for _, vip := range []netip.Addr{vip4, vip6} {
		host := at(vip, 80).String()
		for _, proto := range []string{http1, http2} {
			checkRequest(t, s.browserAt(t, vip, proto), "http://"+host, host, proto)
		}
		header := s.browserAt(t, vip, http1).seen(t, "http://"+host).Header
		lab.Must(t, "name the peer", contains(header.Get("Tailscale-Node-Name"), s.client.Name))
		conn := s.client.Dial(t, "tcp", at(vip, 80))
		s.wantCarrier(t, conn, conn.LocalAddr(), byNAT)
		wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(vip, 81))
	}
	wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(a.Node4, 80))
	wantRefusedAs(t, a, "not_exposed", s.client, "tcp", at(a.Node6, 80))
}

func testVIPHoldsPacketsUntilApproved(t *testing.T, e lab.Engine) {
	s := newSiteOn(t, e, tailnet.Options{})
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t, "--vip", vip4.String())
	problem := a.WaitProblem(t, exposure.VIPNotApproved)
	lab.Must(t, "say what to approve", contains(problem.String(), vip4.String(), "approve"))
	wantAdmin(t, a, "/readyz", http.StatusOK)
	s.waitAdvertised(t, a, vip4)
	s.routeEarly(t, a, vip4)

	var name string
	pending := make(chan error, 1)
	wantCounted(t, a, "tcp", "not_approved", func() {
		go func() {
			var err error
			name, err = askName(t.Context(), s.client, "tcp", at(vip4, 80))
			pending <- err
		}()
	})
	s.Tailnet.Approve(s.Tailnet.Node(a.Name), hostRoutes(vip4)...)
	if err := <-pending; err != nil || name != "backend" {
		t.Fatalf("the connect that began before the approval got %q, %v", name, err)
	}
	waitSettled(t, a)

	s.Tailnet.Approve(s.Tailnet.Node(a.Name))
	a.WaitProblem(t, exposure.VIPNotApproved)
	wantCounted(t, a, "tcp", "not_approved", func() { wantDropped(t, s.client, at(vip4, 80)) })
	wantAdmin(t, a, "/readyz", http.StatusOK)
}

func TestVIPNeedsItsExactPrefix(t *testing.T) {
	s := newSiteWith(t, tailnet.Options{})
	serveName(t, s.backend, 80, "backend")
	a := s.dnat(t, "--vip", vip4.String(), "--vip", vip6.String(), "--vip", otherVIP.String())
	s.waitAdvertised(t, a, vip4, vip6, otherVIP)
	s.routeEarly(t, a, vip4, vip6)

	// That otherVIP answers shows that the node has heard of the whole list.
	unnamed := netip.MustParseAddr("10.97.0.1")
	covering := []netip.Prefix{netip.PrefixFrom(vip4, 31).Masked(), netip.PrefixFrom(vip6, 64).Masked()}
	s.Tailnet.Approve(s.Tailnet.Node(a.Name), slices.Concat(covering, tsaddr.ExitRoutes(), hostRoutes(otherVIP, unnamed, s.backend.IPv4))...)
	waitName(t, s.client, at(otherVIP, 80), "backend")

	for _, vip := range []netip.Addr{vip4, vip6} {
		wantCounted(t, a, "tcp", "not_approved", func() { wantDropped(t, s.client, at(vip, 80)) })
	}
	a.WaitProblem(t, exposure.VIPNotApproved)
	waitRouted(t, s.client, unnamed, s.backend.IPv4)
	wantDropped(t, s.client, at(unnamed, 80))
	wantDropped(t, s.client, at(s.backend.IPv4, 80))
}

// onVIP returns the host's manifests, moved to vip and served on port 80 too.
func (h ownHost) onVIP(vip netip.Addr) string {
	return strings.Replace(h.yaml, "annotations: {}",
		fmt.Sprintf("annotations: {tailscale.com/expose-via-vip: %q, tailscale.com/http-endpoint: enabled}", vip), 1)
}

func TestIngressesOnTwoVIPs(t *testing.T) {
	s := newWebSite(t, lab.Approving(tailnet.Options{}))
	ca := s.useOwnAuthority(t)
	shop, blog := newOwnHost(t, ca, "shop"), newOwnHost(t, ca, "blog")
	a := s.serve(t, shop.onVIP(vip4), blog.onVIP(otherVIP))
	s.waitVIPs(t, a, vip4, otherVIP)

	for _, proto := range []string{http1, http2} {
		t.Run("no host crosses over "+proto, func(t *testing.T) {
			checkOnlyHost(t, s.browserAt(t, vip4, proto), shop, blog)
			checkOnlyHost(t, s.browserAt(t, otherVIP, proto), blog, shop)
		})
	}
	wantRefused(t, s.client, "tcp", at(a.Node4, 80))
	wantRefused(t, s.client, "tcp", at(a.Node4, 443))

	t.Run("removing one leaves the other's flows", func(t *testing.T) {
		b := s.browserAt(t, vip4, http1)
		socket, stream := b.openWebSocket(t, shop.url), s.browserAt(t, vip4, http2).openEvents(t, s.app, shop.url)
		removed := s.browserAt(t, otherVIP, http1).openEvents(t, s.app, blog.url)

		s.write(t, shop.onVIP(vip4))
		s.waitAdvertised(t, a, vip4)
		waitRouter(t, s.client, otherVIP, "")
		select {
		case <-removed.ended:
		case <-time.After(lab.Patience):
			t.Error("the request to the removed VIP goes on")
		}
		socket.echo(t, "unharmed")
		stream.pass(t, "unharmed")
		lab.Must(t, "serve a new connection", shop.checkServed(t, b))
	})
}

// checkOnlyHost expects b's VIP to serve own, and foreign by neither SNI nor Host.
func checkOnlyHost(t *testing.T, b *browser, own, foreign ownHost) {
	t.Helper()
	plain := strings.Replace(own.url, "https:", "http:", 1)
	lab.Must(t, "serve its own host", own.checkServed(t, b))
	b.get(t, plain, http.StatusOK)

	// The browser trusts both certificates, so any answer means it was shown the foreign one.
	if got, err := b.try(b.request(t, http.MethodGet, foreign.url, nil)); err == nil || !strings.Contains(err.Error(), "tls: ") {
		t.Errorf("with the SNI of %s: %d, %v; want a failed handshake", foreign.url, got.code, err)
	}
	b.header.Set("Host", foreign.leaf.DNSNames[0])
	b.get(t, plain, http.StatusNotFound)
	b.get(t, own.url, http.StatusNotFound)
}

// waitRouter waits until the client sends vip to the named peer, or with "" to none.
func waitRouter(t *testing.T, c *lab.Client, vip netip.Addr, want string) {
	t.Helper()
	lab.WaitFor(t, fmt.Sprintf("the router of %s to be %q", vip, want), func() error {
		if got := c.Router(t, vip); got != want {
			return fmt.Errorf("it is %q", got)
		}
		return nil
	})
}
