package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
	"tailscale.com/types/views"
)

const clientSocket = StateDir + "/tailscaled.sock"

// Client is stock tailscaled with a real TUN, so that the host's own sockets
// reach the tailnet through the kernel's TCP/IP.
type Client struct {
	*Container
	Daemon *Process
	// Node4 and Node6 are its tailnet addresses.
	Node4, Node6 netip.Addr

	api     *local.Client
	relayed bool
}

// Client joins a new client that accepts routes. Args go to `tailscale up`.
func (l *Lab) Client(t testing.TB, args ...string) *Client {
	t.Helper()
	return l.startClient(t, l.newHost(t, "client", l.wan), args)
}

// RelayedClient joins a client that can reach the relay but no other host.
func (l *Lab) RelayedClient(t testing.TB, args ...string) *Client {
	t.Helper()
	h := l.newHost(t, "client", l.far)
	h.AddRoute(t, wan, l.far.hubAddr())
	c := l.startClient(t, h, args)
	c.relayed = true
	return c
}

func (l *Lab) startClient(t testing.TB, h *Host, args []string) *Client {
	t.Helper()
	c := &Client{Container: NewContainer(t, h, Stock(t), 0)}
	c.Env = []string{"TS_DISABLE_PORTMAPPER=1", "TS_LOGS_DIR=" + StateDir}
	c.api = &local.Client{Socket: c.Path(clientSocket), UseSocketOnly: true}
	c.Daemon = c.Exec(t, "tailscaled", "--no-logs-no-support", "--statedir", StateDir, "--socket", clientSocket)
	WaitFor(t, "tailscaled to start", func() error {
		_, err := c.api.StatusWithoutPeers(t.Context())
		return err
	})
	c.Tailscale(t, append([]string{
		"up", "--login-server", l.controlURL, "--hostname", c.Name,
		"--accept-routes", "--accept-dns=false", "--netfilter-mode=off",
	}, args...)...).WantExit(t, 0)
	status, err := c.api.StatusWithoutPeers(t.Context())
	Must(t, "ask tailscaled for its status", err)
	c.Node4, c.Node6 = byFamily(t, status.TailscaleIPs)
	return c
}

// Tailscale starts the stock command line.
func (c *Client) Tailscale(t testing.TB, args ...string) *Process {
	t.Helper()
	return c.Exec(t, "tailscale", append([]string{"--socket", clientSocket}, args...)...)
}

// Reach waits until the tunnel to a carries packets over its final path, so
// that what a test sends next is neither lost nor reordered.
func (c *Client) Reach(t testing.TB, a *Appliance) {
	t.Helper()
	WaitFor(t, fmt.Sprintf("a path from %s to %s", c.Name, a.Name), func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		pong, err := c.api.Ping(ctx, a.Node4, tailcfg.PingDisco)
		switch {
		case err != nil:
			return err
		case pong.Err != "":
			return errors.New(pong.Err)
		case pong.Endpoint == "" && !c.relayed:
			return errors.New("still relayed")
		}
		return nil
	})
	for _, addr := range []netip.Addr{a.Node4, a.Node6} {
		WaitFor(t, "a reply to ping from "+addr.String(), func() error { return c.Ping(addr, 56, time.Second) })
	}
}

// HostService makes the client an active host of a Service, on one TCP port that leads nowhere.
func (c *Client) HostService(t testing.TB, name string, port uint16) {
	t.Helper()
	config := &ipn.ServeConfig{Services: map[tailcfg.ServiceName]*ipn.ServiceConfig{
		tailcfg.ServiceName(name): {TCP: map[uint16]*ipn.TCPPortHandler{port: {TCPForward: "127.0.0.1:9"}}},
	}}
	Must(t, "configure "+name, c.api.SetServeConfig(t.Context(), config))
	prefs := &ipn.MaskedPrefs{AdvertiseServicesSet: true, Prefs: ipn.Prefs{AdvertiseServices: []string{name}}}
	_, err := c.api.EditPrefs(t.Context(), prefs)
	Must(t, "advertise "+name, err)
}

// Router returns the name of the peer to which the client sends packets for the
// single-address route addr, or "" if control has given it none.
func (c *Client) Router(t testing.TB, addr netip.Addr) string {
	t.Helper()
	status, err := c.api.Status(t.Context())
	Must(t, "ask tailscaled for its peers", err)
	for _, peer := range status.Peer {
		if peer.AllowedIPs != nil && views.SliceContains(*peer.AllowedIPs, netip.PrefixFrom(addr, addr.BitLen())) {
			return peer.HostName
		}
	}
	return ""
}

// PeerAt waits until the client knows of the node that has addr, and returns what.
func (c *Client) PeerAt(t testing.TB, addr netip.Addr) (found *ipnstate.PeerStatus) {
	t.Helper()
	WaitFor(t, c.Name+" to have a peer at "+addr.String(), func() error {
		status, err := c.api.Status(t.Context())
		Must(t, "ask tailscaled for its peers", err)
		for _, peer := range status.Peer {
			if slices.Contains(peer.TailscaleIPs, addr) {
				found = peer
				return nil
			}
		}
		return errors.New("it has none")
	})
	return found
}

func byFamily(t testing.TB, addrs []netip.Addr) (v4, v6 netip.Addr) {
	t.Helper()
	if len(addrs) != 2 || !addrs[0].Is4() || !addrs[1].Is6() {
		t.Fatalf("the node's addresses are %v, want IPv4 and then IPv6", addrs)
	}
	return addrs[0], addrs[1]
}
