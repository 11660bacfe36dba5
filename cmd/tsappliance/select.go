package main

import (
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
)

// selectFlags say which objects are ours, and where on the tailnet exposures go.
type selectFlags struct {
	Class      []string `placeholder:"NAME" default:"${classes}" help:"The Ingress and load balancer classes to serve (default ${default})."`
	VIP        []string `name:"vip" placeholder:"ADDR" help:"Serve on this address instead of the node's own. Repeatable."`
	Service    string   `placeholder:"svc:NAME" help:"Serve as a host of this Tailscale Service instead."`
	ProxyGroup string   `placeholder:"NAME" help:"Make a Tailscale Service of each Ingress and Service that is annotated for this group."`

	hostname string // the command's own flag
}

func (f selectFlags) options() (opts manifest.Options, err error) {
	opts.Classes, opts.Hostname = f.Class, strings.TrimSpace(f.hostname)
	if len(f.VIP) > 0 {
		if opts.VIPs, err = exposure.ParseVIPs(strings.Join(f.VIP, ",")); err != nil {
			return opts, usagef("--vip: %w", err)
		}
	}
	if f.Service != "" {
		name, err := exposure.ParseServiceName(f.Service)
		if err != nil {
			return opts, usagef("--service: %w", err)
		} else if len(f.VIP) > 0 {
			return opts, usagef("--service %s and --vip exclude each other; keep one", name)
		}
		opts.VIPs = []exposure.VIP{{Service: name}}
	}
	if f.ProxyGroup != "" {
		if opts.ProxyGroup, err = exposure.ParseHostname(f.ProxyGroup); err != nil {
			return opts, usagef("--proxy-group: %w", err)
		}
	}
	return opts, nil
}
