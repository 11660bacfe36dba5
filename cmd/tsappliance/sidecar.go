package main

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"golang.org/x/sys/unix"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// sidecarSocket is where status finds a sidecar, which takes no port that it is not given.
// Like loopback, an abstract socket belongs to the network namespace.
func sidecarSocket() string {
	if runtime.GOOS != "linux" {
		return ""
	}
	return "@tsappliance"
}

func environment() sidecar.Environment { return sidecar.NewEnvironment(os.Environ()) }

func runSidecar(parser *kong.Kong) error {
	settings, err := sidecar.Read(environment())
	if err != nil {
		return usageError{err}
	}
	if settings.AdminAddr != "" {
		if err := checkListenAddr(settings.AdminAddrFrom, settings.AdminAddr); err != nil {
			return err
		}
	}
	if settings.AuthKey != "" {
		_ = os.Setenv("TS_AUTHKEY", settings.AuthKey) // a word of the environment is a valid value
	}
	args := append([]string{"run"}, strings.Fields(os.Getenv("TSAPPLIANCE_ARGS"))...)
	parsed, err := parser.Parse(args)
	if err != nil {
		return usagef("TSAPPLIANCE_ARGS: %w", explain(args, err))
	}
	run := parsed.Selected().Target.Addr().Interface().(*runCommand)
	if err := run.confirmSidecar(settings); err != nil {
		return err
	}
	pod, err := openPodNetwork(settings)
	if err != nil {
		return err
	} else if pod != nil {
		defer pod.Close() // the appliance has closed it, if it ever ran
	}
	if err := run.takeSidecarSettings(settings); err != nil {
		return err
	}
	run.stopLimit = run.Limits.fitToDocker(func(flag string) bool {
		return slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag })
	})
	cfg, err := run.config()
	if err != nil {
		return err
	}
	cfg.AdminSocket, cfg.HideMetrics, cfg.Node.Credentials.StockKeys = sidecarSocket(), !settings.Metrics, true
	cfg.Node.HasServeConfig, cfg.PodNetwork = settings.ServeConfig != "", pod
	if settings.AdminAddr == "" && run.AdminAddr == defaultAdminAddr {
		cfg.AdminAddr = ""
	}
	return run.serve(cfg)
}

// confirmSidecar fails for a protection that TSAPPLIANCE_ARGS or the variables ask for in vain.
func (c *runCommand) confirmSidecar(settings *sidecar.Settings) error {
	selection := c.Expose.Files.Select
	for _, flag := range []struct {
		name    string
		isGiven bool
	}{
		{"--vip", len(selection.VIP) > 0}, {"--vip-pool", selection.VIPPool != ""},
		{"--service", selection.Service != ""}, {"--proxy-group", selection.ProxyGroup != ""},
	} {
		if flag.isGiven {
			return usagef("TSAPPLIANCE_ARGS: %s: %s", flag.name, sidecar.OnlyOwnAddress)
		}
	}
	outbound, err := c.Egress.outbound()
	if err != nil {
		return err
	}
	if err := settings.Confirm(outbound); err != nil {
		return usageError{err}
	}
	return nil
}

// openPodNetwork returns nil unless a TUN is asked for, and can be had.
func openPodNetwork(settings *sidecar.Settings) (*podnet.Network, error) {
	if !settings.Kernel {
		return nil, nil
	}
	makeTUNDevice()
	apiServer, _ := netip.ParseAddr(os.Getenv("KUBERNETES_SERVICE_HOST")) // there may be none
	pod, err := podnet.Open(podnet.Config{
		ResolvConf: resolvConf, APIServer: apiServer, UsesExitNode: settings.UsesExitNode(),
		StatefulFiltering: settings.StatefulFiltering, LeaveFirewall: settings.LeaveFirewall,
	})
	if err != nil {
		return nil, settings.DoWithoutDevice(err)
	}
	settings.UseDevice()
	node.MarkSockets()
	return pod, nil
}

func (c *runCommand) takeSidecarSettings(settings *sidecar.Settings) error {
	own, _ := os.Hostname() // without one, the usual default will do
	c.Node.Hostname = dnsname.SanitizeHostname(cmp.Or(settings.Hostname, strings.TrimSpace(c.Node.Hostname), own))
	c.Node.ControlURL, c.Node.WireguardPort = cmp.Or(settings.ControlURL, c.Node.ControlURL), cmp.Or(settings.Port, c.Node.WireguardPort)
	c.Socket = cmp.Or(settings.Socket, c.Socket)
	c.Node.Tags, c.AdminAddr = append(c.Node.Tags, settings.Tags...), cmp.Or(settings.AdminAddr, c.AdminAddr)
	for _, variable := range []string{"TS_CLIENT_SECRET", "TS_ID_TOKEN"} {
		if environment().Setting(variable) != "" && len(c.Node.Tags) == 0 {
			return usagef("%s: an OAuth client can only add tagged nodes; add --advertise-tags=tag:NAME to TS_EXTRA_ARGS", variable)
		}
	}

	// The Secret wins over the directory, and with neither the node is ephemeral.
	secret, isSet := os.LookupEnv("TS_KUBE_SECRET")
	if !isSet && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		secret = "tailscale"
	}
	c.Cluster.StateSecret = cmp.Or(c.Cluster.StateSecret, secret)
	if c.Cluster.StateSecret != "" {
		c.Node.StateDir = ""
	} else if c.Node.StateDir == "" {
		c.Node.Ephemeral = true
	}
	if settings.StateInMemory && (c.Cluster.StateSecret != "" || c.Node.StateDir != "") {
		return usagef("--state=mem: the node's keys would be stored all the same; unset TS_STATE_DIR and set TS_KUBE_SECRET empty, or remove the flag")
	}

	spec, err := settings.Spec(podAddr(settings.Kernel))
	if err != nil {
		return usageError{err}
	}
	// Traffic for the pod itself needs no engine with a TUN, and is relayed without one.
	if settings.Kernel && (settings.Destination != "" || len(spec.Routes) > 0) {
		c.Engine = engineFlags{"kernel", cmp.Or(settings.Firewall, c.Engine.Firewall)}
		if _, err := c.Engine.firewall(); err != nil && settings.Firewall != "" {
			return usagef("TS_DEBUG_FIREWALL_MODE: %q is not a firewall; use auto, nftables or iptables", settings.Firewall)
		}
	}
	c.sidecar = appliance.Fixed(spec)
	if settings.ServeConfig != "" && !settings.ShieldsUp {
		c.sidecar, err = follow("TS_SERVE_CONFIG", sidecar.ServeConfig(settings.ServeConfig, os.Stdin, spec))
	}
	return err
}

// podAddr is where the node's other ports lead. With a TUN, stock Tailscale does not reach
// what listens only on loopback, and users count on that.
func podAddr(kernel bool) netip.Addr {
	if !kernel {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	best, _ := netip.ParseAddr(os.Getenv("POD_IP"))
	addrs, _ := net.InterfaceAddrs()
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr().IsGlobalUnicast() && (!best.IsValid() || best.Is6() && prefix.Addr().Is4()) {
			best = prefix.Addr()
		}
	}
	return best
}

// makeTUNDevice does what containerboot does for a container that is not given one. If it
// fails, opening the device says what to mount.
func makeTUNDevice() {
	if _, err := os.Stat("/dev/net/tun"); os.IsNotExist(err) && os.MkdirAll("/dev/net", 0o755) == nil {
		_ = unix.Mknod("/dev/net/tun", unix.S_IFCHR|0o600, int(unix.Mkdev(10, 200)))
	}
}
