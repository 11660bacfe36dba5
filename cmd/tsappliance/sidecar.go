package main

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/sys/unix"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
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
	s, stopLimit, err := readSidecar(parser)
	if err != nil {
		return err
	}
	opts, err := s.options()
	if err != nil {
		return err
	}
	outbound, err := s.Egress.Outbound()
	if err := cmp.Or(err, s.sidecar.Confirm(outbound)); err != nil {
		return usageError{err}
	}
	pod, err := openPodNetwork(s.sidecar)
	if err != nil {
		return err
	} else if pod != nil {
		defer pod.Close() // the appliance has closed it, if it ever ran
	}
	spec, err := s.sidecar.Spec(podAddr(s.sidecar.Kernel))
	if err != nil {
		return usageError{err}
	}
	// Traffic for the pod itself needs no engine with a TUN, and is relayed without one.
	if s.sidecar.Kernel && (s.sidecar.Destination != "" || len(spec.Routes) > 0) {
		s.Engine = engineFlags{"kernel", cmp.Or(s.sidecar.Firewall, s.Engine.Firewall)}
	}
	if !isFirewall(s.Engine.Firewall) {
		return usagef("TS_DEBUG_FIREWALL_MODE: %q is not a firewall; use auto, nftables or iptables", s.Engine.Firewall)
	}
	cfg, err := s.config(opts, spec)
	if err != nil {
		return err
	}
	cfg.AdminSocket, cfg.HideMetrics = sidecarSocket(), !s.sidecar.Metrics
	cfg.Node.HasServeConfig, cfg.PodNetwork = s.sidecar.ServeConfig != "", pod
	if s.sidecar.AdminAddr == "" && s.AdminAddr == defaultAdminAddr {
		cfg.AdminAddr = ""
	}
	serveTailscaleCommand(&cfg)
	return s.serve(cfg, stopLimit)
}

// serveTailscaleCommand adds the sockets that the compat image has unasked, and lets `serve status` see the Plan.
func serveTailscaleCommand(cfg *appliance.Config) {
	api := &cfg.LocalAPI
	if own := containerSocket(); own != "" && environment().IsCompatImage() {
		if api.Path == "" {
			api.Path, api.OptionalPath = own, sidecar.StockSocket
		} else {
			api.OptionalPath = own
		}
	}
	if api.Path != "" {
		api.Served = new(localapi.Served)
		cfg.Recorders = append(cfg.Recorders, api.Served)
	}
}

// readSidecar returns the flags of TSAPPLIANCE_ARGS with the variables over them, and the bound on the time of a stop.
func readSidecar(parser *kong.Kong) (s *settings, stopLimit time.Duration, err error) {
	variables, err := sidecar.Read(environment())
	if err != nil {
		return nil, 0, usageError{err}
	}
	if variables.AdminAddr != "" {
		if err := checkListenAddr(variables.AdminAddrFrom, variables.AdminAddr); err != nil {
			return nil, 0, err
		}
	}
	args := append([]string{"run"}, strings.Fields(os.Getenv("TSAPPLIANCE_ARGS"))...)
	parsed, err := parser.Parse(args)
	if err != nil {
		return nil, 0, usagef("TSAPPLIANCE_ARGS: %w", explain(args, err))
	}
	s = parsed.Selected().Target.Addr().Interface().(*settings)
	s.takeCredentials()
	s.takeVariables(variables)
	return s, s.Limits.fitToDocker(func(flag string) bool { return isGiven(parsed, flag) }), nil
}

func (s *settings) takeVariables(v *sidecar.Settings) {
	s.sidecar = v
	s.credentials.AuthKey, s.credentials.StockKeys = cmp.Or(node.Secret(v.AuthKey), s.credentials.AuthKey), true
	own, _ := os.Hostname() // without one, the usual default will do
	s.Node.Hostname = dnsname.SanitizeHostname(cmp.Or(v.Hostname, strings.TrimSpace(s.Node.Hostname), own))
	s.Node.ControlURL, s.Node.WireguardPort = cmp.Or(v.ControlURL, s.Node.ControlURL), cmp.Or(v.Port, s.Node.WireguardPort)
	s.Node.Tags = append(s.Node.Tags, v.Tags...)
	s.Socket, s.AdminAddr = cmp.Or(v.Socket, s.Socket), cmp.Or(v.AdminAddr, s.AdminAddr)

	// The Secret wins over the directory, and with neither the node is ephemeral.
	secret, isSet := os.LookupEnv("TS_KUBE_SECRET")
	if !isSet && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		secret = "tailscale"
	}
	s.Cluster.StateSecret = cmp.Or(s.Cluster.StateSecret, secret)
	if s.Cluster.StateSecret != "" {
		s.Node.StateDir = ""
	} else if s.Node.StateDir == "" {
		s.Node.Ephemeral = true
	}
}

// openPodNetwork returns nil unless a TUN is asked for, and can be had.
func openPodNetwork(variables *sidecar.Settings) (*podnet.Network, error) {
	if !variables.Kernel {
		return nil, nil
	}
	makeTUNDevice()
	apiServer, _ := netip.ParseAddr(os.Getenv("KUBERNETES_SERVICE_HOST")) // there may be none
	pod, err := podnet.Open(podnet.Config{
		ResolvConf: resolvConf, APIServer: apiServer, UsesExitNode: variables.UsesExitNode(),
		StatefulFiltering: variables.StatefulFiltering, LeaveFirewall: variables.LeaveFirewall,
	})
	if err != nil {
		return nil, variables.DoWithoutDevice(err)
	}
	variables.UseDevice()
	upstream.MarkSockets()
	return pod, nil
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
