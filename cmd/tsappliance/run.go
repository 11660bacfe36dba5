package main

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"net/url"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apiproxy"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

type runCommand struct {
	Expose    exposeFlags    `embed:"" group:"expose"`
	Egress    egressFlags    `embed:"" group:"egress"`
	Node      nodeFlags      `embed:"" group:"node"`
	Endpoints endpointFlags  `embed:"" group:"node"`
	Engine    engineFlags    `embed:"" group:"node"`
	PerObject perObjectFlags `embed:"" group:"node"`
	Cluster   clusterFlags   `embed:"" group:"cluster"`
	Limits    limitFlags     `embed:"" group:"limits"`

	KubeAPIProxy apiproxy.Mode `name:"kube-api-proxy" placeholder:"auth|noauth" group:"expose" help:"Serve the cluster's API on port 443, and nothing else. auth makes each request as its caller on the tailnet; noauth passes on the caller's own credentials."`

	AccessLog bool   `help:"Log each HTTP request."`
	AdminAddr string `default:":9002" env:"TSAPPLIANCE_ADMIN_ADDR" help:"Where to serve probes, metrics, status and the page."`
	Socket    string `placeholder:"PATH" help:"Serve reads to the tailscale command on this Unix socket."`
	LogLevel  string `default:"info" help:"debug, info, warn or error."`

	sidecar appliance.Source // set if the TS_ variables say what to expose
	// stopLimit, if set, bounds the time from the signal to the exit.
	stopLimit time.Duration
}

type nodeFlags struct {
	Hostname      string   `placeholder:"NAME" env:"TS_HOSTNAME" help:"The node's name on the tailnet (default tsappliance)."`
	ControlURL    string   `placeholder:"URL" env:"TS_CONTROL_URL" name:"control-url" help:"The control server, if it is not Tailscale's."`
	StateDir      string   `placeholder:"DIR" env:"TS_STATE_DIR" help:"Where the node's identity is kept (default ~/.local/state/tsappliance)."`
	Ephemeral     bool     `help:"Keep the identity in memory, and leave the tailnet on exit."`
	Tags          []string `placeholder:"TAG" help:"ACL tags to request at login, such as tag:k8s."`
	WireguardPort string   `placeholder:"PORT" help:"The UDP port for WireGuard (default: that of the first --advertise-endpoint, or chosen once and then kept)."`
	UploadLogs    bool     `help:"Send tsnet's logs to Tailscale."`
}

func (*runCommand) Help() string {
	return `Credentials come from TS_AUTHKEY, or with --tags from TS_CLIENT_ID and either TS_CLIENT_SECRET or TS_ID_TOKEN. Each may be file:PATH. ` +
		`They are used only when a login is needed. With none, the login URL is shown.

Examples:

  TS_AUTHKEY=file:/run/secrets/key tsappliance run --hostname db --dnat 10.0.0.7
  tsappliance run --tcp 5432=db:5432 --udp 53=10.0.0.2:53 --proxy-protocol v2
  tsappliance run --watch ingress/web --state-secret web-0
  tsappliance run --watch ingress --watch service --all-namespaces --node-per-object
  tsappliance run --route 10.0.0.0/24 --exit-node
  tsappliance run --egress 5432=db:5432 --socks5 1055
  tsappliance run --vip 100.64.200.1 --tcp 5432=db:5432
  tsappliance run --proxy-group ingress
  tsappliance run --hostname k8s --kube-api-proxy auth`
}

func (c *runCommand) Run() error {
	cfg, err := c.config()
	if err != nil {
		return err
	}
	return c.serve(cfg)
}

func (c *runCommand) serve(cfg appliance.Config) error {
	if !c.Node.UploadLogs {
		node.DisableLogUpload()
	}
	warnOfFileLimit(cfg)
	limit, stopFollowing := followMemoryLimit(cfg.PerObject != nil)
	defer stopFollowing()
	cfg.MemoryLimit = limit
	a, err := appliance.New(cfg)
	if err == nil {
		ctx, stop := untilSignal(a.SkipDrain)
		defer stop()
		err = runWithin(ctx, c.stopLimit, cfg.Logger, a.Run)
	}
	if err != nil {
		cfg.Logger.Error(err.Error())
		return errReported
	}
	cfg.Logger.Info("stopped")
	return nil
}

func (c *runCommand) config() (cfg appliance.Config, err error) {
	cfg = appliance.Config{AdminAddr: c.AdminAddr, AccessLog: c.AccessLog, Version: ownVersion()}
	if err := cmp.Or(c.Node.apply(&cfg), c.Engine.apply(&cfg), c.Limits.apply(&cfg), checkListenAddr("--admin-addr", c.AdminAddr)); err != nil {
		return cfg, err
	}
	if cfg.Source, err = c.localSource(cfg); err != nil {
		return cfg, err
	}
	outbound, err := c.outbound()
	if err != nil {
		return cfg, err
	}
	cfg.LocalAPI = localapi.Config{Path: c.Socket, CertificateUID: os.Getenv("TS_PERMIT_CERT_UID")}
	if cfg.Logger, cfg.LogLevel, err = newLogger(c.LogLevel); err != nil {
		return cfg, err
	}
	_, opts, _ := c.Expose.Files.source() // localSource has checked them
	if watching := len(c.Cluster.Watch) > 0; watching && cfg.Source != nil {
		return cfg, usagef("--watch %s cannot be combined with -f, or with flags that expose something; keep one source", c.Cluster.Watch[0])
	} else if !watching && cfg.Source == nil && opts.ProxyGroup == "" && len(outbound.Egress) == 0 {
		return cfg, usagef("nothing is exposed; add --dnat HOST, --tcp, --udp, --http, --https, --route, --exit-node, --egress, -f, --watch, --proxy-group or --kube-api-proxy")
	}
	// Manifests have default tags.
	if variable := cfg.Node.Credentials.ClientVariable(); variable != "" && len(cfg.Tags)+len(c.Expose.Files.File)+len(c.Cluster.Watch)+len(opts.ProxyGroup) == 0 {
		return cfg, usagef("%s: an OAuth client can only add tagged nodes; set --tags to tags that it owns", variable)
	}
	cfg.PodAddr, _ = netip.ParseAddr(os.Getenv("POD_IP")) // without one, every address
	kube, err := c.Cluster.connect(&cfg.Node, opts, cfg.Source != nil, cfg.Logger)
	if err != nil {
		return cfg, err
	}
	cfg.Group, cfg.ManageServices = kube.group, opts.ProxyGroup != "" && cfg.Node.Credentials.HasOAuth()
	cfg.ForgetAfter = c.PerObject.ForgetAfter
	if kube.secret != nil { // first, so that no status names an address that is not saved
		kube.secret.Unwatched = c.sidecar != nil
		cfg.Recorders = append(cfg.Recorders, kube.secret)
	}
	if err := c.Endpoints.apply(&cfg, &c.Cluster); err != nil {
		return cfg, err
	}
	if kube.watcher != nil {
		cfg.Source, cfg.Recorders = kube.watcher.Watch, append(cfg.Recorders, kube.watcher)
	}
	if opts.NodePerObject {
		cfg.PerObject = &nodeset.Config{StoreOf: storesBeside(kube.secret), ForgetAfter: c.PerObject.ForgetAfter}
		cfg.Node.HasServeConfig = true // an object says all that the operator's said
	}
	cfg.Source, err = c.Expose.Files.Certificates.addTo(withOutbound(cfg.Source, outbound))
	return cfg, err
}

func (c *runCommand) outbound() (exposure.Outbound, error) {
	out, err := c.Egress.outbound()
	switch {
	case err != nil:
	case c.PerObject.NodePerObject && (asksForOutbound(out) || c.Socket != "" || slices.ContainsFunc(c.Cluster.Watch, isEgressKind)):
		err = usagef("egress and --socket need one node, and with --node-per-object each object has its own; run another appliance for them")
	case c.Expose.ExitNode && c.Egress.UseExitNode != "":
		err = usagef("--exit-node makes this node an exit node, so it cannot use %s as one; keep one of the two flags", out.ExitNode)
	}
	return out, err
}

// localSource returns that of the flags, the files or the sidecar's variables, or else nil.
func (c *runCommand) localSource(cfg appliance.Config) (appliance.Source, error) {
	if c.PerObject.NodePerObject {
		if err := c.refuseWhatNeedsOneNode(cfg); err != nil {
			return nil, err
		}
	}
	selection := &c.Expose.Files.Select
	selection.fromCommand.Hostname = c.Node.Hostname
	if err := c.PerObject.applyTo(&selection.fromCommand, cfg.Tags); err != nil {
		return nil, err
	}
	source, err := c.Expose.source()
	switch {
	case err != nil:
		return nil, err
	case c.KubeAPIProxy != "":
		return c.apiProxySource(source)
	case c.sidecar == nil:
		return source, nil
	case source != nil:
		return nil, usagef("TSAPPLIANCE_ARGS exposes something; do that with the TS_ variables, or use `tsappliance run`")
	case selection.HTTPRedirect:
		return redirecting(c.sidecar), nil
	}
	return c.sidecar, nil
}

func (f *nodeFlags) apply(cfg *appliance.Config) (err error) {
	cfg.Node = node.Config{ControlURL: strings.TrimRight(f.ControlURL, "/"), StateDir: f.StateDir, Ephemeral: f.Ephemeral}
	if f.Hostname != "" {
		if cfg.Hostname, err = exposure.ParseHostname(f.Hostname); err != nil {
			return usagef("--hostname: %w", err)
		}
	}
	if cfg.Tags, err = exposure.ParseTags(strings.Join(f.Tags, ",")); err != nil {
		return usagef("--tags: %w", err)
	}
	if u, err := url.Parse(f.ControlURL); f.ControlURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return usagef("--control-url: %q is not an HTTP URL; write one such as https://headscale.example.com", f.ControlURL)
	}
	if f.WireguardPort != "" && f.WireguardPort != "0" {
		if cfg.Node.Port, err = exposure.ParsePort(f.WireguardPort); err != nil {
			return usagef("--wireguard-port: %w", err)
		}
	}
	cfg.Node.Credentials, err = takeCredentials()
	return err
}

func checkListenAddr(flag, addr string) error {
	_, port, err := net.SplitHostPort(addr)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return usagef("%s: %q is not [HOST]:PORT; write one such as :9002 or 127.0.0.1:9002", flag, addr)
	}
	return nil
}

// warnOfFileLimit says so if the per-peer limits cannot do their job.
func warnOfFileLimit(cfg appliance.Config) {
	var files syscall.Rlimit
	onePeer := min(cfg.Limits.FlowsPerPeer, cfg.Limits.Flows) + min(cfg.Limits.UDPSessionsPerPeer, cfg.Limits.UDPSessions)
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err == nil && files.Cur <= uint64(onePeer) {
		cfg.Logger.Warn("one peer could use up this process's file descriptors; raise the nofile limit or lower --max-flows-per-peer",
			zap.Uint64("nofile", files.Cur), zap.Int("onePeer", onePeer))
	}
}

// untilSignal returns a context that the first SIGTERM or SIGINT ends. A second
// one calls again.
func untilSignal(again func()) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	go func() {
		<-signals
		cancel()
		<-signals
		again()
	}()
	return ctx, cancel
}
