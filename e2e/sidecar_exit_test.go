//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/dnstype"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// pageAt returns a look at what servePage tells c.
func pageAt(t *testing.T, c *lab.Container, addr netip.Addr) func() string {
	return func() string { return curl(t, c, "--connect-timeout 1 http://"+at(addr, 8000).String()) }
}

// behindBackend gives the backend an address which the pod reaches through a route, as it would the internet.
func (s *site) behindBackend(t *testing.T, text string) netip.Addr {
	t.Helper()
	addr, gateway := netip.MustParseAddr(text), s.backend.IPv4
	if addr.Is6() {
		gateway = s.backend.IPv6
	}
	s.backend.AddAddr(t, "lan", hostRoutes(addr)[0])
	s.pod.AddRoute(t, hostRoutes(addr)[0], gateway)
	return addr
}

// shareSubnet puts the pod and the backend on one more subnet, and returns the backend's address.
func (s *site) shareSubnet(t *testing.T, text string) netip.Addr {
	t.Helper()
	subnet := netip.MustParsePrefix(text)
	first := subnet.Addr().Next()
	s.backend.AddAddr(t, "lan", netip.PrefixFrom(first, subnet.Bits()))
	s.pod.AddAddr(t, "lan", netip.PrefixFrom(first.Next(), subnet.Bits()))
	return first
}

func TestSidecarWithAnExitNode(t *testing.T) {
	onBothSidecars(t, func(t *testing.T, s *tunSite) {
		s.remote, s.exit = s.remoteSite(t, "--exit-node", "--route", "172.16.0.0/12", "--route", "10.8.0.0/24")
		servePage(t, s.remote, "remote")
		servePage(t, s.backend, "near")
		servePage(t, s.pod.Host, "pod")
		service := s.behindBackend(t, "10.96.0.10") // it stands for a cluster's addresses
		public, public6 := s.shareSubnet(t, "203.0.113.0/24"), s.shareSubnet(t, "2001:db8:1::/64")
		inRoute, sameAsRoute := s.shareSubnet(t, "172.18.0.0/16"), s.shareSubnet(t, "10.8.0.0/24")
		s.start(t, "TS_EXTRA_ARGS=--accept-routes --exit-node-allow-lan-access --exit-node="+s.exit.Node4.String())
		get := func(addr netip.Addr) func() string { return pageAt(t, s.pod.Container, addr) }
		s.check(t, []behaviour{
			{name: "the internet", see: get(s.remote.IPv4), want: "remote asked by EXIT"},
			{name: "the cluster", see: get(service), want: "near asked by POD", stock: "curl: (28)"},
			{name: "its own subnet", see: get(s.backend.IPv4), want: "near asked by POD"},
			{name: "its own IPv6 subnet", see: get(s.backend.IPv6), want: "near asked by " + s.pod.IPv6.String()},
			{name: "a neighbour's probe", see: pageAt(t, lab.NewContainer(t, s.backend, t.TempDir(), 0), s.pod.IPv4), want: "pod asked by"},
			{name: "a public subnet", see: get(public), want: "near asked by"},
			{name: "a public IPv6 subnet", see: get(public6), want: "near asked by"},
			{name: "a subnet inside an accepted route", see: get(inRoute), want: "near asked by"},
		})
		if s.stock {
			return
		}
		s.check(t, []behaviour{
			{name: "a subnet that is an accepted route", see: get(sameAsRoute), want: "near asked by"},
			{name: "a later subnet", see: get(s.shareSubnet(t, "192.0.2.0/24")), want: "near asked by"},
			{name: "a later IPv6 subnet", see: get(s.shareSubnet(t, "2001:db8:2::/64")), want: "near asked by"},
		})
	})
}

func TestSidecarNeverGoesRoundItsExitNode(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	remote, exit := s.remoteSite(t, "--exit-node")
	servePage(t, remote, "remote")
	servePage(t, s.backend, "directly")
	direct := []netip.Addr{s.behindBackend(t, "203.0.113.9"), s.behindBackend(t, "2001:db8::9")}
	s.pod.Sysctl(t, "ipv6/conf/default/disable_ipv6", "1") // the TUN gets no IPv6, while the pod keeps its own
	wantDirect := func(when string, want bool) {
		t.Helper()
		for _, addr := range direct {
			if got := pageAt(t, s.pod.Container, addr)(); strings.Contains(got, "directly") != want {
				t.Fatalf("%s, %s gives %q", when, addr, got)
			}
		}
	}
	wantDirect("at first", true)
	found := s.footprint(t)

	// Its own request for a key is the one thing that cannot wait for the exit node.
	asked := make(chan struct{}, 1)
	api := &http.Server{ReadHeaderTimeout: lab.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		select {
		case asked <- struct{}{}:
		default:
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	})}
	ln := s.backend.ListenTCP(t, 8001)
	go func() { _ = api.Serve(ln) }() // ends with the listener
	a := s.pod.ExecSidecar(t, "TS_CONTROL_URL="+s.Tailnet.URL, "TS_USERSPACE=false", "TS_EXTRA_ARGS=--exit-node=nowhere --advertise-tags=tag:a",
		"TS_CLIENT_SECRET=tskey-client-a-b?baseURL=http://"+at(direct[0], 8001).String())
	lab.WaitFor(t, "a request for a key", func() error { return contains(fmt.Sprint(len(asked)), "1") })
	wantDirect("before the login", false)
	a.Kill(t)
	wantDirect("after a kill", false)

	a = s.Sidecar(t, s.pod, "TS_USERSPACE=false", "TS_EXTRA_ARGS=--exit-node=auto:any")
	a.WaitProblem(t, exposure.ExitNodeUnavailable)
	wantDirect("with none to choose", false)
	s.Tailnet.Control.SetNodeCapMap(s.Tailnet.Node(exit.Name).Key, tailcfg.NodeCapMap{tailcfg.NodeAttrSuggestExitNode: nil})
	throughExit := func() error {
		return contains(pageAt(t, s.pod.Container, remote.IPv4)(), "remote asked by "+exit.IPv4.String())
	}
	lab.WaitFor(t, "the suggested exit node", throughExit)

	s.pod.Command(t, "sh", "-ec", "ip rule del priority 5270; ip route flush table 52")
	lab.WaitFor(t, "the routes to be put back", throughExit)
	exit.Stop(t)
	wantDirect("with the exit node gone", false)
	a.Stop(t)
	s.waitFootprint(t, found)
}

func TestSidecarResolvesBackendsWithItsOwnResolver(t *testing.T) {
	s := newSiteOn(t, lab.NFTables, lab.Approving(tailnet.Options{Configure: func(c *testcontrol.Server) {
		withSplitDNS(c)
		c.DNSConfig.Resolvers = []*dnstype.Resolver{{Addr: "100.64.0.1"}}
	}}))
	other := s.Backend(t)
	for name, host := range map[string]*lab.Host{"peer": s.client.Host, "backend": s.backend, "other": other} {
		serveName(t, host, 80, name)
	}
	tailnets := s.client.ServeDNS(t, s.client.Node4)
	tailnets.Set("wiki.corp.test", s.client.Node4)
	tailnets.Set("global.test", s.client.Node4)
	s.pod.WriteFile(t, "/etc/resolv.conf", "nameserver 10.7.0.1\nsearch svc.test\noptions ndots:0\n")
	s.pod.WriteFile(t, "/etc/hosts", s.backend.IPv4.String()+" listed\n")
	s.pod.MakeWritable("/etc")
	backends := []struct{ name, want string }{
		{"app", "backend"}, {"db", "backend"}, {"listed", "backend"},
		{"wiki.corp.test", "peer"}, {"global.test", "peer"}, {s.client.Name, "peer"},
	}
	var ports []string
	for i, backend := range backends {
		ports = append(ports, fmt.Sprintf(`"%d": {"TCPForward": "%s:80"}`, 1000+i, backend.name))
	}
	s.writeServeConfig(t, `{"TCP": {`+strings.Join(ports, ",")+`}}`)
	a := s.sidecar(t, "TS_USERSPACE=false", "TS_ACCEPT_DNS=true", useServeConfig, "TSAPPLIANCE_ARGS=--resolve-interval=1s")
	lab.WaitFor(t, "resolv.conf to name MagicDNS", func() error {
		text, _ := os.ReadFile(s.pod.Path("/etc/resolv.conf")) // a failure is tried again
		return contains(string(text), "100.100.100.100")
	})
	waitName(t, s.client, at(a.Node4, 1004), "peer") // so the process has read the new file

	s.DNS.Set("app", s.backend.IPv4)
	s.DNS.Set("db.svc.test", s.backend.IPv4)
	s.DNS.Set("listed", other.IPv4)
	s.DNS.Set("wiki.corp.test", other.IPv4)
	for i, backend := range backends {
		waitName(t, s.client, at(a.Node4, uint16(1000+i)), backend.want)
	}
	// A container wins over a peer of the same name, and when it stops the peer does not get its traffic.
	s.DNS.Set(s.client.Name, other.IPv4)
	waitName(t, s.client, at(a.Node4, 1005), "other")
	s.DNS.Set(s.client.Name)
	lab.Must(t, "name it", contains(a.WaitProblem(t, exposure.BackendUnresolved).Message, s.client.Name))
}
