//go:build !linux

package podnet

import (
	"context"
	"errors"
	"net/netip"

	"github.com/tailscale/wireguard-go/tun"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Network cannot be made on this system.
type Network struct{}

// Open fails.
func Open(Config) (*Network, error) { return nil, errors.New("a TUN needs Linux") }

func (*Network) Lookup(context.Context, string, string) ([]netip.Addr, error) {
	return nil, errors.ErrUnsupported
}

func (*Network) Join(tun.Device, Parts) tun.Device                { return nil }
func (*Network) Apply(*exposure.Plan, Tailnet) []exposure.Problem { return nil }
func (*Network) Flush()                                           {}
func (*Network) Close() error                                     { return nil }
