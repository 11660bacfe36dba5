package main

import (
	"cmp"
	"net/netip"
	"os"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/dev"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/flags"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

type devCommand struct {
	Expose flags.Expose `embed:"" group:"expose"`
	Files  fileFlags    `embed:"" group:"expose"`
	Egress flags.Egress `embed:"" group:"egress"`
	Limits limitFlags   `embed:"" group:"limits"`

	PerObject perObjectFlags `embed:"" group:"node"`
	AdminAddr string         `placeholder:"[HOST]:PORT" help:"Where to serve the page (default 127.0.0.1:9002, or else any free port)."`
	AccessLog bool           `help:"Log each HTTP request."`
	Once      bool           `help:"Send traffic through the tunnel, verify it, report and exit."`
	Listen    string         `default:"127.0.0.1:8080" env:"TSAPPLIANCE_DEV_LISTEN" help:"The first local address; further ones take the next free ports."`
	Reach     []string       `placeholder:"[IP:]PORT" help:"Also give a local address to this TCP port of the node, or of a routed host. Repeatable."`
	LogLevel  string         `default:"warn" help:"debug, info, warn or error."`
}

func (*devCommand) Help() string {
	return `Starts a control server, a relay and a client node on loopback, runs the appliance on that tailnet, and prints ` +
		`local addresses whose traffic crosses the WireGuard tunnel. With nothing to expose, it serves a built-in sample. ` +
		`For egress, the node named client has a web page on port 80 and an echo on port 7.

Examples:

  tsappliance dev --once
  tsappliance dev -f manifests/
  tsappliance dev --apps apps.yaml
  tsappliance dev --tcp 5432=localhost:5432
  tsappliance dev --egress 8000=client:80
  tsappliance dev --dnat 10.0.0.7 --reach 5432
  tsappliance dev --route 10.0.0.0/24 --reach 10.0.0.7:80`
}

func (c *devCommand) Run() error {
	opts, cfg, err := c.config()
	if err != nil {
		return err
	}
	new(settings).takeCredentials() // they are for the real tailnet, and must not be used here
	upstream.Isolate()
	ctx, stop := untilSignal(func() { os.Exit(1) })
	defer stop()
	return dev.Run(ctx, opts, cfg)
}

func (c *devCommand) config() (opts dev.Options, cfg appliance.Config, err error) {
	s := settings{Expose: c.Expose, Files: c.Files, Egress: c.Egress, PerObject: c.PerObject}
	selection, err := s.options()
	if err != nil {
		return opts, cfg, err
	}
	opts = dev.Options{Once: c.Once, Out: os.Stdout, Listen: c.Listen, ServesSample: !c.Expose.IsSet() && !c.Egress.Listens() && !s.hasLocalObjects()}
	cfg = appliance.Config{Placement: selection.Placement, AdminAddr: c.AdminAddr, ForgetAfter: c.PerObject.ForgetAfter, AccessLog: c.AccessLog, Version: ownVersion()}
	cfg.Sources, err = s.localSources(selection, exposure.Spec{})
	if err := cmp.Or(err, c.Limits.apply(&cfg), c.PerObject.check(), c.Files.Apps.applyLocal(&cfg),
		checkListenAddr("--listen", c.Listen), checkListenAddr("--admin-addr", cmp.Or(c.AdminAddr, defaultAdminAddr))); err != nil {
		return opts, cfg, err
	}
	for _, text := range c.Reach {
		dst, err := netip.ParseAddrPort(text)
		if port, portErr := exposure.ParsePort(text); portErr == nil {
			dst, err = netip.AddrPortFrom(netip.Addr{}, port), nil
		}
		if err != nil || dst.Port() == 0 {
			return opts, cfg, usagef("--reach: %q is not PORT or IP:PORT; write one such as 5432 or 10.0.0.7:80", text)
		}
		opts.Reach = append(opts.Reach, dst)
	}
	if c.AccessLog && c.LogLevel == "warn" {
		c.LogLevel = "info"
	}
	cfg.Logger, cfg.LogLevel, err = newLogger(c.LogLevel)
	return opts, cfg, err
}
