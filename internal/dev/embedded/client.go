package embedded

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"tailscale.com/ipn"
	"tailscale.com/ipn/store/mem"
	"tailscale.com/tailcfg"
	"tailscale.com/tsnet"
	"tailscale.com/types/logger"
	"tailscale.com/wgengine/netstack"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/scratch"
)

// Client is a plain tsnet node that accepts routes.
type Client struct{ Server *tsnet.Server }

// Join starts a client and waits until it has an address.
func (s *Servers) Join(ctx context.Context, hostname string) (*Client, error) {
	dir, err := scratch.Dir()
	if err != nil {
		return nil, err
	}
	c := &Client{&tsnet.Server{
		Dir: dir, Store: new(mem.Store), Ephemeral: true, Hostname: hostname, ControlURL: s.URL, UserLogf: logger.Discard,
	}}
	if err := c.Server.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", hostname, err), os.RemoveAll(dir))
	}
	// See Close. The option is valid, so this cannot fail.
	_ = c.Server.Sys().Netstack.Get().(*netstack.Impl).SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPTimeWaitTimeoutOption(10*time.Millisecond)))
	if _, err = c.Server.Up(ctx); err == nil {
		err = c.editPrefs(ctx, &ipn.MaskedPrefs{RouteAllSet: true, Prefs: ipn.Prefs{RouteAll: true}})
	}
	// Peers cannot answer a node until they know its relay.
	for err == nil && s.Node(hostname).HomeDERP == 0 {
		retry.Sleep(ctx, 10*time.Millisecond, nil)
		err = ctx.Err()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("join %s: %w", hostname, err), c.Close())
	}
	return c, nil
}

func (c *Client) editPrefs(ctx context.Context, prefs *ipn.MaskedPrefs) error {
	local, err := c.Server.LocalClient()
	if err == nil {
		_, err = local.EditPrefs(ctx, prefs)
	}
	return err
}

// UseExitNode sends the client's other traffic through node.
func (c *Client) UseExitNode(ctx context.Context, node tailcfg.StableNodeID) error {
	return c.editPrefs(ctx, &ipn.MaskedPrefs{ExitNodeIDSet: true, Prefs: ipn.Prefs{ExitNodeID: node}})
}

// Await returns once the node that serves addr answers over a direct path.
func (c *Client) Await(ctx context.Context, addr netip.Addr) error {
	local, err := c.Server.LocalClient()
	if err != nil {
		return err
	}
	answers := func() bool {
		ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
		defer cancel()
		pong, err := local.Ping(ctx, addr, tailcfg.PingDisco)
		return err == nil && pong.Err == "" && pong.Endpoint != ""
	}
	// A handshake sent before the peer knows of us would be repeated only after
	// five seconds. This kind of ping needs no handshake.
	for !answers() {
		if !retry.Sleep(ctx, 20*time.Millisecond, nil) {
			return fmt.Errorf("reach %s through the tunnel: %w", addr, ctx.Err())
		}
	}
	return nil
}

// Dial connects through the tunnel. network is "tcp" or "udp". Unlike tsnet's
// Dial, it never falls back on the host's own network.
func (c *Client) Dial(ctx context.Context, network string, dst netip.AddrPort) (net.Conn, error) {
	dialer := c.Server.Sys().Dialer.Get()
	if !dialer.UseNetstackForIP(dst.Addr()) {
		return nil, fmt.Errorf("dial %s: no node on the tailnet serves that address", dst)
	}
	if network == "udp" {
		return dialer.NetstackDialUDP(ctx, dst)
	}
	return dialer.NetstackDialTCP(ctx, dst)
}

// Close leaves the tailnet. tsnet never finishes closing if it has to reset more
// than 512 connections, so the client keeps none in TIME-WAIT, and this wait ends.
func (c *Client) Close() (err error) {
	closed := make(chan error, 1)
	go func() { closed <- c.Server.Close() }()
	select {
	case err = <-closed:
	case <-time.After(10 * time.Second):
		err = errors.New("the client node did not stop")
	}
	return errors.Join(err, os.RemoveAll(c.Server.Dir))
}
