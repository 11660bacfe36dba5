package stockcli

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
)

// serve is also funnel, whose status is the same.
func (c *Command) serve(ctx context.Context, name string, args []string) error {
	if len(args) == 0 || args[0] != "status" {
		return fmt.Errorf("tailscale %s: tsappliance has only `%[1]s status`; to change what is served, edit the file that TS_SERVE_CONFIG names", name)
	}
	flags := flag.NewFlagSet(name+" status", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print JSON")
	if err := c.parse(flags, args[1:]); err != nil {
		return err
	}
	config, err := c.node.GetServeConfig(ctx)
	if err != nil {
		return err
	}
	if *asJSON {
		return printJSON(c.Stdout, config, "  ", "\n")
	}
	if config == nil || len(config.TCP)+len(config.Web)+len(config.Services)+len(config.AllowFunnel) == 0 {
		c.printf("No serve config\n")
		return nil
	}
	status, err := c.node.StatusWithoutPeers(ctx)
	if err != nil {
		return err
	}
	c.printFunnel(config)
	c.printForwards(config, status)
	c.printWeb(config, config.Web, "")
	for _, service := range slices.Sorted(maps.Keys(config.Services)) {
		c.printService(config, service, tailnetDomain(status))
	}
	return nil
}

func (c *Command) printFunnel(config *ipn.ServeConfig) {
	if !config.IsFunnelOn() {
		return
	}
	c.printf("\n# Funnel on:\n")
	for _, place := range slices.Sorted(maps.Keys(config.AllowFunnel)) {
		port, err := place.Port()
		switch {
		case err != nil || !config.AllowFunnel[place]:
		case config.IsTCPForwardingOnPort(port, ""):
			c.printf("#     - tcp://%s\n", place)
		default:
			c.printf("#     - https://%s\n", strings.TrimSuffix(string(place), ":443"))
		}
	}
	c.printf("\n")
}

func audience(config *ipn.ServeConfig, place ipn.HostPort) string {
	if config.AllowFunnel[place] {
		return "Funnel on"
	}
	return "tailnet only"
}

func forwardedPorts(handlers map[uint16]*ipn.TCPPortHandler) []uint16 {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(handlers)), func(port uint16) bool {
		return handlers[port] == nil || handlers[port].TCPForward == ""
	})
}

func termination(handler *ipn.TCPPortHandler) string {
	if handler.TerminateTLS != "" {
		return "TLS-terminated TCP, "
	}
	return ""
}

func (c *Command) printForwards(config *ipn.ServeConfig, status *ipnstate.Status) {
	ports := forwardedPorts(config.TCP)
	if len(ports) == 0 || status.Self == nil {
		return
	}
	for _, port := range ports {
		handler := config.TCP[port]
		place := ipn.HostPort(fmt.Sprint(strings.TrimSuffix(status.Self.DNSName, "."), ":", port))
		c.printf("|-- tcp://%s (%s%s)\n", place, termination(handler), audience(config, place))
		for _, addr := range status.TailscaleIPs {
			c.printf("|-- tcp://%s\n", netip.AddrPortFrom(addr, port))
		}
		if strings.HasPrefix(handler.TCPForward, "unix:") {
			c.printf("|--> %s\n", handler.TCPForward)
		} else {
			c.printf("|--> tcp://%s\n", handler.TCPForward)
		}
	}
	c.printf("\n")
}

func (c *Command) printService(config *ipn.ServeConfig, name tailcfg.ServiceName, domain string) {
	service := config.Services[name]
	if service == nil {
		return
	} else if service.Tun {
		c.printf("tun (L3 forwarding) (%s)\n\n", name)
		return
	}
	for _, port := range forwardedPorts(service.TCP) {
		handler := service.TCP[port]
		c.printf("tcp://%s.%s:%d (%stailnet only) (%s)\n", name.WithoutPrefix(), domain, port, termination(handler), name)
		c.printf("|--> tcp://%s\n\n", handler.TCPForward)
	}
	c.printWeb(config, service.Web, name)
}

// printWeb prints the sites of a Service, or with no name those of the node.
func (c *Command) printWeb(config *ipn.ServeConfig, sites map[ipn.HostPort]*ipn.WebServerConfig, service tailcfg.ServiceName) {
	for _, place := range slices.Sorted(maps.Keys(sites)) {
		port, err := place.Port()
		if err != nil || sites[place] == nil {
			continue
		}
		scheme, usualPort := "https", ":443"
		if config.IsServingHTTP(port, service) {
			scheme, usualPort = "http", ":80"
		}
		host, _, _ := strings.Cut(string(place), ":")
		portSuffix := strings.TrimSuffix(fmt.Sprint(":", port), usualPort)
		note := "(" + audience(config, place) + ")"
		if service != "" {
			note += " (" + service.String() + ")"
		} else if scheme == "http" {
			label, _, _ := strings.Cut(host, ".")
			c.printf("http://%s%s %s\n", label, portSuffix, note)
		}
		c.printf("%s://%s%s %s\n", scheme, host, portSuffix, note)
		c.printMounts(sites[place].Handlers)
		c.printf("\n")
	}
}

func (c *Command) printMounts(handlers map[string]*ipn.HTTPHandler) {
	mounts := slices.SortedFunc(maps.Keys(handlers), func(a, b string) int { return cmp.Or(len(a)-len(b), cmp.Compare(a, b)) })
	for _, mount := range mounts {
		kind, target := describeHandler(handlers[mount])
		c.printf("|-- %s%s %-5s %s\n", mount, strings.Repeat(" ", len(mounts[len(mounts)-1])-len(mount)), kind, target)
	}
}

// describeHandler says nothing of a redirect, as stock does not.
func describeHandler(handler *ipn.HTTPHandler) (kind, target string) {
	const longestText = 20
	switch {
	case handler == nil:
	case handler.Path != "":
		return "path", handler.Path
	case handler.Proxy != "":
		return "proxy", handler.Proxy
	case len(handler.Text) > longestText:
		return "text", `"` + handler.Text[:longestText-3] + `..."`
	case handler.Text != "":
		return "text", `"` + handler.Text + `"`
	}
	return "", ""
}
