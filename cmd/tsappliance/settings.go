package main

import (
	"cmp"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apiproxy"
	"github.com/tsappliance/tsappliance/internal/source/flags"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// settings is all that the flags and the variables say. Its flags are those of run, and each
// other command fills in the ones that it has. conflicts.go says which of them go together.
type settings struct {
	Expose    flags.Expose   `embed:"" group:"expose"`
	Files     fileFlags      `embed:"" group:"expose"`
	Egress    flags.Egress   `embed:"" group:"egress"`
	Node      nodeFlags      `embed:"" group:"node"`
	Endpoints endpointFlags  `embed:"" group:"node"`
	Engine    engineFlags    `embed:"" group:"node"`
	PerObject perObjectFlags `embed:"" group:"node"`
	Domain    domainFlags    `embed:"" group:"node"`
	Host      hostFlags      `embed:"" group:"node"`
	Cluster   clusterFlags   `embed:"" group:"cluster"`
	Limits    limitFlags     `embed:"" group:"limits"`

	KubeAPIProxy apiproxy.Mode `name:"kube-api-proxy" placeholder:"auth|noauth" group:"expose" help:"Serve the cluster's API on port 443, and nothing else. auth makes each request as its caller on the tailnet; noauth passes on the caller's own credentials."`

	AccessLog bool     `help:"Log each HTTP request."`
	FlowLog   bool     `help:"Log each TCP connection and UDP session, with its caller."`
	PageAllow []string `placeholder:"WHO" help:"Show the page, read-only, on port 9004 of the node, to these logins, tag:NAME or cap:NAME."`
	AdminAddr string   `default:":9002" env:"TSAPPLIANCE_ADMIN_ADDR" help:"Where to serve probes, metrics, status and the page."`
	Socket    string   `placeholder:"PATH" help:"Serve reads to the tailscale command on this Unix socket."`
	LogLevel  string   `default:"info" help:"debug, info, warn or error."`

	credentials node.Credentials
	// audience is TS_AUDIENCE, which is read only to be refused.
	audience string
	// sidecar is set if the variables of the stock image say what to expose.
	sidecar *sidecar.Settings
	// serveConfig is the file that check is given.
	serveConfig string
	// surveys is set if check reads a cluster.
	surveys bool
	// onlyCleans is set for cleanup, which may be given less than run was.
	onlyCleans bool
}

type fileFlags struct {
	File         []string         `short:"f" placeholder:"FILE|DIR" sep:"none" help:"Take what to expose from Kubernetes manifests. Repeatable."`
	Apps         appFlags         `embed:""`
	Select       selectFlags      `embed:""`
	Certificates certificateFlags `embed:""`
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

type perObjectFlags struct {
	NodePerObject bool          `help:"Make each Ingress, Service and Connector a node of its own, with the operator's name and tags."`
	MaxNodes      int           `placeholder:"N" default:"200" help:"With --node-per-object, the most nodes (default ${default})."`
	ForgetAfter   time.Duration `default:"24h" help:"How long an object must be gone, in running time, before its node or its Tailscale Service is removed (default 24h, or 720h with --docker)."`
}

// mostNodes keeps the list of nodes well within one Secret.
const mostNodes = 2000

func (f perObjectFlags) check() error {
	if f.MaxNodes > mostNodes {
		return usagef("--max-nodes: %d is too large; use up to %d", f.MaxNodes, mostNodes)
	}
	return cmp.Or(atLeast("--max-nodes", f.MaxNodes, 1), atLeast("--forget-after", f.ForgetAfter, 0))
}

func (s *settings) nodeConfig() (cfg node.Config, err error) {
	f := s.Node
	cfg = node.Config{ControlURL: strings.TrimRight(f.ControlURL, "/"), StateDir: f.StateDir, Ephemeral: f.Ephemeral, Credentials: s.credentials}
	if u, err := url.Parse(f.ControlURL); f.ControlURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return cfg, usagef("--control-url: %q is not an HTTP URL; write one such as https://headscale.example.com", f.ControlURL)
	}
	if f.hasPort() {
		if cfg.Port, err = exposure.ParsePort(f.WireguardPort); err != nil {
			return cfg, usagef("--wireguard-port: %w", err)
		}
	}
	return cfg, nil
}

func (f nodeFlags) hasPort() bool { return f.WireguardPort != "" && f.WireguardPort != "0" }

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
