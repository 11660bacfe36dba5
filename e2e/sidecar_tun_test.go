//go:build linux

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// tunSite is a pod with a sidecar, ours or stock's, that has TS_USERSPACE=false and the privilege for it.
type tunSite struct {
	*webSite
	stock bool
	a     *lab.Appliance
	// remote is behind an exit node, and exit.
	remote *lab.Host
	exit   *lab.Appliance
}

// onBothSidecars runs test for ours, and for stock containerboot.
func onBothSidecars(t *testing.T, test func(*testing.T, *tunSite)) {
	t.Parallel()
	for name, stock := range map[string]bool{"tsappliance": false, "containerboot": true} {
		t.Run(name, func(t *testing.T) {
			s := &tunSite{webSite: newWebSiteOn(t, lab.NFTables, lab.Approving(tailnet.Options{Configure: withSplitDNS})), stock: stock}
			if stock {
				s.pod = s.pod.StockPod(t)
				s.pod.WriteFile(t, "/etc/resolv.conf", "nameserver 10.7.0.1\n")
			}
			if !stock {
				s.pod.Capabilities = append(s.pod.Capabilities, unix.CAP_NET_BIND_SERVICE) // as runtimes do unasked
			}
			s.pod.MakeWritable("/etc")
			test(t, s)
		})
	}
}

func (s *tunSite) start(t *testing.T, env ...string) {
	t.Helper()
	env = append([]string{"TS_USERSPACE=false", useStateDir, "TS_DEBUG_FIREWALL_MODE=nftables"}, env...)
	if s.stock {
		s.a = s.Containerboot(t, s.pod, env...)
	} else {
		s.a = s.Sidecar(t, s.pod, env...)
	}
	s.client.Reach(t, s.a)
}

// neutral puts words in the place of addresses.
func (s *tunSite) neutral(text string) string {
	pairs := []string{s.a.Node4.String(), "NODE", s.a.Node6.String(), "NODE6", s.client.Node4.String(), "PEER", s.client.Node6.String(), "PEER6", s.pod.IPv4.String(), "POD"}
	if s.exit != nil {
		pairs = append(pairs, s.exit.IPv4.String(), "EXIT")
	}
	return strings.NewReplacer(pairs...).Replace(strings.TrimSpace(text))
}

// behaviour is something that a user can see. stock is set where containerboot differs.
type behaviour struct {
	name        string
	see         func() string
	want, stock string
}

func (s *tunSite) check(t *testing.T, behaviours []behaviour) {
	for _, b := range behaviours {
		want := b.want
		if s.stock {
			want = cmp.Or(b.stock, b.want)
		}
		t.Run(b.name, func(t *testing.T) {
			lab.WaitFor(t, fmt.Sprintf("%q", want), func() error { return contains(s.neutral(b.see()), want) })
		})
	}
}

func outcome(err error) string {
	if err != nil {
		return err.Error()
	}
	return "works"
}

func TestSidecarWithATUN(t *testing.T) {
	onBothSidecars(t, func(t *testing.T, s *tunSite) {
		s.pod.WriteFile(t, "/roots.pem", s.usePebble(t, longLife).RootsPEM)
		s.remote, _ = s.remoteSite(t, "--route", "198.51.100.0/24")
		for name, host := range map[string]*lab.Host{"peer": s.client.Host, "pod": s.pod.Host, "backend": s.backend, "remote": s.remote} {
			servePage(t, host, name)
		}
		serveName(t, s.client.Host, 7, "peer")
		s.pod.ServeTCP(t, at(loopback, 7001), say("private"))
		s.client.ServeDNS(t, s.client.Node4).Set("wiki.corp.test", s.client.Node4)
		s.DNS.Set("near.test", s.backend.IPv4)
		s.writeServeConfig(t, `{"TCP": {"443": {"HTTPS": true}}, "Web": {"${TS_CERT_DOMAIN}:443": {"Handlers": {"/": {"Proxy": "http://127.0.0.1:8000"}}}}}`)
		resolvers, err := os.ReadFile(s.pod.Path("/etc/resolv.conf"))
		lab.Must(t, "read resolv.conf", err)
		before := s.pod.Command(t, "ip", "rule")
		s.start(t, useServeConfig, "TS_ACCEPT_DNS=true", "TS_EXTRA_ARGS=--accept-routes", "TS_SOCKS5_SERVER=:1055", "TS_OUTBOUND_HTTP_PROXY_LISTEN=:1055")

		fromPod := func(args string) func() string { return func() string { return curl(t, s.pod.Container, args) } }
		fromPeer := func(args string) func() string { return func() string { return curl(t, s.client.Container, args) } }
		ask := func(from *lab.Client, network string, to netip.AddrPort) func() string {
			return func() string { return fmt.Sprint(askName(t.Context(), from, network, to)) }
		}
		page := func(addr netip.Addr) string { return "http://" + at(addr, 8000).String() }
		filter := s.pod.ListenUDP(t, 53)
		s.check(t, []behaviour{
			{name: "addresses", see: func() string { return s.pod.Command(t, "ip", "-brief", "address", "show", "tailscale0") }, want: "NODE/32 NODE6/128"},
			{name: "dial a peer", see: fromPod(page(s.client.Node4)), want: "peer asked by NODE"},
			{name: "dial a peer over IPv6", see: fromPod(page(s.client.Node6)), want: "peer asked by NODE6"},
			{name: "UDP to a peer", see: ask(inside(s.pod), "udp", at(s.client.Node4, 7)), want: "peer"},
			{name: "ping a peer", see: func() string { return outcome(s.pod.Ping(s.client.Node4, 4000, silence)) }, want: "works"},
			{name: "dial a subnet", see: fromPod(page(s.remote.IPv4)), want: "remote asked by"},
			{name: "MagicDNS", see: fromPod("-4 http://" + s.client.Name + ":8000"), want: "peer asked by NODE"},
			{name: "split DNS", see: fromPod("http://wiki.corp.test:8000"), want: "peer asked by NODE"},
			{name: "the pod's own DNS", see: fromPod("http://near.test:8000"), want: "backend asked by POD"},
			{name: "its own https name", see: fromPod("--cacert /roots.pem https://" + s.fqdn), want: "pod asked by 127.0.0.1"},
			{name: "the proxy", see: fromPod("-x socks5h://127.0.0.1:1055 " + page(s.client.Node4)), want: "peer asked by NODE"},
			{name: "the client's address", see: fromPeer(page(s.a.Node4)), want: "pod asked by PEER"},
			{name: "the client's IPv6 address", see: fromPeer(page(s.a.Node6)), want: "pod asked by PEER6"},
			{name: "a DNS filter's clients", see: func() string { return sendTo(t, s.client.Dial(t, "udp", at(s.a.Node4, 53)), filter).String() }, want: "PEER:"},
			{name: "bind the address", want: "works", see: func() string {
				return outcome(s.pod.Do(func() error {
					ln, err := net.Listen("tcp", at(s.a.Node4, 7002).String())
					if err != nil {
						return err
					}
					return ln.Close()
				}))
			}},
			{name: "loopback is private", see: ask(s.client, "tcp", at(s.a.Node4, 7001)), want: "refused"},
			{name: "peers and the proxy", see: fromPeer("-x socks5h://" + at(s.a.Node4, 1055).String() + " " + page(s.backend.IPv4)),
				want: "Failed to connect", stock: "backend asked by POD"},
			{name: "peers and the health check", see: fromPeer("http://" + at(s.a.Node4, 9002).String() + "/healthz"), want: "Failed to connect", stock: "ok"},
		})
		t.Run("streams", func(t *testing.T) { checkStreams(t, wire{inside(s.pod), s.client.Node4, s.client.Host}.connect) })

		s.a.Stop(t)
		after, err := os.ReadFile(s.pod.Path("/etc/resolv.conf"))
		if err != nil || string(after) != string(resolvers) {
			t.Errorf("resolv.conf is left as %q, %v; want %q", after, err, resolvers)
		}
		if after := s.pod.Command(t, "ip", "rule"); after != before {
			t.Errorf("the routing rules are left as:\n%s", after)
		}
	})
}

func TestSidecarWithATailnetTarget(t *testing.T) {
	onBothSidecars(t, func(t *testing.T, s *tunSite) {
		servePage(t, s.client.Host, "peer")
		serveName(t, s.client.Host, 7, "peer")
		neighbour := lab.NewContainer(t, s.backend, t.TempDir(), 0)
		for _, setting := range []string{"TS_TAILNET_TARGET_IP=" + s.client.Node4.String(), "TS_TAILNET_TARGET_FQDN=" + s.client.Name + "." + tailnet.Domain + "."} {
			s.start(t, setting)
			s.check(t, []behaviour{
				{name: "TCP", see: func() string { return curl(t, neighbour, "http://"+at(s.pod.IPv4, 8000).String()) }, want: "peer asked by NODE"},
				{name: "UDP", see: func() string {
					return fmt.Sprint(askName(t.Context(), &lab.Client{Container: neighbour}, "udp", at(s.pod.IPv4, 7)))
				}, want: "peer"},
			})
			s.a.Stop(t)
		}
	})
}

func TestSidecarPutsBackResolvConfAfterAKill(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	const original = "# mine\r\nsearch svc.cluster.local\nnameserver 10.7.0.1\noptions ndots:5"
	s.pod.WriteFile(t, "/etc/resolv.conf", original)
	s.pod.MakeWritable("/etc/resolv.conf")
	waitFile := func(check func(string) error) {
		lab.WaitFor(t, "resolv.conf", func() error {
			text, err := os.ReadFile(s.pod.Path("/etc/resolv.conf"))
			return errors.Join(err, check(string(text)))
		})
	}
	a := s.sidecar(t, "TS_USERSPACE=false", "TS_ACCEPT_DNS=true")
	waitFile(func(text string) error {
		return contains(text, "\nnameserver 100.100.100.100\n", "svc.cluster.local\noptions ndots:5\n")
	})
	a.Kill(t)
	s.sidecar(t, "TS_USERSPACE=false")
	waitFile(func(text string) error { return errors.Join(contains(text, original), contains(original, text)) })
}

func TestSidecarWithoutThePrivilegeNamesBothConsequences(t *testing.T) {
	s := newSite(t)
	a := s.sidecar(t, "TS_USERSPACE=false")
	lab.Must(t, "warn", contains(fmt.Sprint(a.Status(t).Problems), "cannot dial the tailnet", "in place of each client's", "NET_ADMIN"))
}

func TestSidecarRefusesAnUnknownFirewall(t *testing.T) {
	s := newSiteFor(t, lab.NFTables)
	before := s.footprint(t)
	a := s.pod.ExecSidecar(t, "TS_CONTROL_URL="+s.Tailnet.URL, "TS_USERSPACE=false", "TS_DEST_IP=10.7.0.9", "TS_DEBUG_FIREWALL_MODE=pf")
	a.WantExit(t, 2)
	lab.Must(t, "say why", contains(a.Stderr.String(), `TS_DEBUG_FIREWALL_MODE: "pf" is not a firewall; use auto, nftables or iptables`))
	s.waitFootprint(t, before)
}
