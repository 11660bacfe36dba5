//go:build !linux

package dnat

import (
	"errors"

	"github.com/tailscale/wireguard-go/tun"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Engine cannot be made on this system.
type Engine struct{}

// New fails.
func New(Options) (*Engine, error) {
	return nil, errors.New("the kernel engine needs Linux; use --engine userspace")
}

func (*Engine) String() string               { return "" }
func (*Engine) Device() tun.Device           { return nil }
func (*Engine) Apply(*exposure.Plan)         {}
func (*Engine) Problems() []exposure.Problem { return nil }
func (*Engine) BeginDrain()                  {}
func (*Engine) Work() []exposure.Work        { return nil }
func (*Engine) ResetFlows()                  {}
func (*Engine) Close() error                 { return nil }
