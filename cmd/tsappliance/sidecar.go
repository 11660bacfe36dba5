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
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/files"
	"github.com/tsappliance/tsappliance/internal/serveconfig"
)

// This file stands in for containerboot, the entry point of the tailscale/tailscale image.

// sidecarSocket is where status finds a sidecar, which takes no port that it is not given.
// Like loopback, an abstract socket belongs to the network namespace.
func sidecarSocket() string {
	if runtime.GOOS != "linux" {
		return ""
	}
	return "@tsappliance"
}

func runSidecar(parser *kong.Kong) error {
	env, err := readSidecarEnv()
	if err != nil {
		return err
	}
	args := append([]string{"run"}, strings.Fields(os.Getenv("TSAPPLIANCE_ARGS"))...)
	parsed, err := parser.Parse(args)
	if err != nil {
		return usagef("TSAPPLIANCE_ARGS: %w", explain(args, err))
	}
	run := parsed.Selected().Target.Addr().Interface().(*runCommand)
	if err := env.configure(run); err != nil {
		return err
	}
	run.stopLimit = run.Limits.fitToDocker(func(flag string) bool {
		return slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag })
	})
	cfg, err := run.config()
	if err != nil {
		return err
	}
	cfg.AdminSocket, cfg.HideMetrics, cfg.Node.Credentials.StockKeys = sidecarSocket(), !env.metrics, true
	cfg.Node.HasServeConfig = env.serveConfig != ""
	if env.adminAddr == "" && run.AdminAddr == defaultAdminAddr {
		cfg.AdminAddr = ""
	}
	return run.serve(cfg)
}

func (e *sidecarEnv) configure(run *runCommand) error {
	own, _ := os.Hostname() // without one, the usual default will do
	run.Node.Hostname = dnsname.SanitizeHostname(cmp.Or(e.hostname, strings.TrimSpace(run.Node.Hostname), own))
	run.Node.ControlURL, run.Node.WireguardPort = cmp.Or(e.controlURL, run.Node.ControlURL), cmp.Or(e.port, run.Node.WireguardPort)
	run.Node.Tags, run.AdminAddr = append(run.Node.Tags, e.tags...), cmp.Or(e.adminAddr, run.AdminAddr)
	if setting("TS_CLIENT_SECRET") != "" && len(run.Node.Tags) == 0 {
		return usagef("TS_CLIENT_SECRET: an OAuth client can only add tagged nodes; add --advertise-tags=tag:NAME to TS_EXTRA_ARGS")
	}

	// The Secret wins over the directory, and with neither the node is ephemeral.
	secret, isSet := os.LookupEnv("TS_KUBE_SECRET")
	if !isSet && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		secret = "tailscale"
	}
	if run.Cluster.StateSecret = cmp.Or(run.Cluster.StateSecret, secret); run.Cluster.StateSecret != "" {
		run.Node.StateDir = ""
	} else if run.Node.StateDir == "" {
		run.Node.Ephemeral = true
	}

	spec, err := e.spec()
	if err != nil {
		return err
	}
	// Traffic for the pod itself is relayed in either engine, and needs no privilege.
	if e.kernel && (e.destination != "" || len(spec.Routes) > 0) {
		run.Engine = engineFlags{"kernel", cmp.Or(e.firewall, run.Engine.Firewall)}
		if _, err := run.Engine.firewall(); err != nil && e.firewall != "" {
			return usagef("TS_DEBUG_FIREWALL_MODE: %q is not a firewall; use auto, nftables or iptables", e.firewall)
		}
		makeTUNDevice()
	}
	if run.sidecar = appliance.Fixed(spec); e.serveConfig != "" && !e.shieldsUp {
		run.sidecar, err = follow("TS_SERVE_CONFIG", serveConfig(e.serveConfig, spec))
	}
	return err
}

// spec is all that is exposed but the serve config, whose ports win over it.
func (e *sidecarEnv) spec() (spec exposure.Spec, err error) {
	if e.shieldsUp {
		e.warn("--shields-up", "no port, destination, route or serve config is served, and stored routes are withdrawn", "remove the flag to serve them")
	}
	if spec.Problems = e.ignored; e.shieldsUp {
		return spec, nil
	}
	origin, target := exposure.Origin{Field: e.destinationFrom}, exposure.Host{Addr: podAddr(e.kernel)}
	if e.destination == "" && !target.Addr.IsValid() {
		return spec, usagef("TS_USERSPACE=false: the pod has no address for the tailnet to reach; set POD_IP, or remove the variable")
	} else if e.destination != "" {
		if target, err = exposure.ParseHost(e.destination); err != nil {
			return spec, usagef("%s: %w", origin, err)
		}
	}
	for _, proto := range []exposure.Protocol{exposure.TCP, exposure.UDP} {
		spec.Forwards = append(spec.Forwards, exposure.Forward{Origin: origin, Protocol: proto, Backend: exposure.Backend{{Host: target}}})
	}
	origin = exposure.Origin{Field: "TS_ROUTES"}
	if spec.KeepRoutes = e.routes == nil; e.exitNode {
		spec.Routes = exposure.ExitRoutes(exposure.Origin{Field: "--advertise-exit-node"})
	}
	for _, text := range e.routes {
		if prefix, err := netip.ParsePrefix(text); err == nil && prefix.Bits() == 0 {
			spec.Routes = append(spec.Routes, exposure.ExitRoutes(origin)...)
		} else if prefix, err = exposure.ParseRoute(text); err != nil {
			return spec, usagef("%s: %w", origin, err)
		} else {
			spec.Routes = append(spec.Routes, exposure.Route{Origin: origin, Prefix: prefix})
		}
	}
	return spec, nil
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
// fails, the engine says what to mount.
func makeTUNDevice() {
	if _, err := os.Stat("/dev/net/tun"); os.IsNotExist(err) && os.MkdirAll("/dev/net", 0o755) == nil {
		_ = unix.Mknod("/dev/net/tun", unix.S_IFCHR|0o600, int(unix.Mkdev(10, 200)))
	}
}

// serveConfig adds base to what the file says.
func serveConfig(path string, base exposure.Spec) files.Source {
	return files.Source{Paths: []string{path}, Stdin: os.Stdin, MayBeMissing: true, Translate: func(all []files.File) (exposure.Spec, *exposure.Problem) {
		if len(all) != 1 || all[0].Path != path {
			return base, new(exposure.NewProblem(exposure.Origin{File: path}, exposure.InvalidManifest, "it is a directory", "name the file in it"))
		}
		spec, err := serveconfig.Translate(path, all[0].Data)
		if err != nil {
			return spec, new(files.Broken(path, err))
		}
		spec.Forwards, spec.Problems = append(spec.Forwards, base.Forwards...), append(spec.Problems, base.Problems...)
		spec.Routes, spec.KeepRoutes = base.Routes, base.KeepRoutes
		return spec, nil
	}}
}
