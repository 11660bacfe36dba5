package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Settings are what containerboot's variables ask for.
type Settings struct {
	Hostname, ControlURL, Port string
	Tags                       []string
	// AuthKey is one that was given as a flag.
	AuthKey                          string
	Destination                      string
	Kernel, ShieldsUp, Metrics       bool
	Firewall, ServeConfig, AdminAddr string
	// AdminAddrFrom names the variable that gave AdminAddr.
	AdminAddrFrom string
	// Socket is where the tailscale command is served, if anywhere.
	Socket string
	// LeaveFirewall keeps our rules out of the host's own chains.
	LeaveFirewall     bool
	StatefulFiltering bool
	StateInMemory     bool

	env             Environment
	destinationFrom string
	// routes is nil to keep those that the node has.
	routes   []string
	exitNode bool
	outbound exposure.Outbound
	// hasOtherEgress is set if a flag of run listens for callers.
	hasOtherEgress bool
	deniesLAN      bool
	// ignored names each setting that has no effect. It never holds a value.
	ignored []exposure.Problem
}

const keepStock = "keep the stock image if you need it; otherwise remove the setting"

// fatalVariables are those without which the container would have no purpose.
var fatalVariables = map[string]string{
	"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": underOperator, "TS_INGRESS_PROXIES_CONFIG_PATH": underOperator,
	"TS_EGRESS_PROXIES_CONFIG_PATH": underOperator,
}

const underOperator = "running under the operator is not supported"

// unsupported says why a variable or a flag of `tailscale up` has no effect.
var unsupported = map[string]string{
	"TS_BOOT_TIMEOUT": "the login is tried for as long as it takes",
	"--ssh":           "Tailscale SSH is not supported", "--advertise-connector": "app connectors are not supported",
}

// honoured holds the variables that are read here or by run.
var honoured = []string{
	"TS_AUTHKEY", "TS_AUTH_KEY", "TS_CLIENT_ID", "TS_CLIENT_SECRET", "TS_ID_TOKEN", "TS_AUDIENCE", "TS_CONTROL_URL", "TS_AUTH_ONCE",
	"TS_HOSTNAME", "TS_STATE_DIR", "TS_KUBE_SECRET", "TS_ROUTES", "TS_USERSPACE", "TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME", "TS_SERVE_CONFIG",
	"TS_ENABLE_HEALTH_CHECK", "TS_ENABLE_METRICS", "TS_LOCAL_ADDR_PORT", "TS_HEALTHCHECK_ADDR_PORT", "TS_DEBUG_FIREWALL_MODE",
	"TS_EXTRA_ARGS", "TS_TAILSCALED_EXTRA_ARGS", "TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT",
	"TS_SOCKS5_SERVER", "TS_OUTBOUND_HTTP_PROXY_LISTEN", "TS_ACCEPT_DNS", "TS_SOCKET", "TS_PERMIT_CERT_UID",
	"TS_TAILNET_TARGET_IP", "TS_TAILNET_TARGET_FQDN",
}

// tsnetVariables are read by tsnet, in any mode.
var tsnetVariables = []string{
	"TS_NO_LOGS_NO_SUPPORT", "TS_DISABLE_PORTMAPPER", "TS_DEBUG_ACME_DIRECTORY_URL", "TS_LOGS_DIR", "TS_TUN_DISABLE_UDP_GRO", "TS_TUN_DISABLE_TCP_GRO",
}

func isFalse(text string) bool {
	is, err := strconv.ParseBool(strings.ToLower(text))
	return err == nil && !is
}

func (s *Settings) ignore(name, why string) {
	s.warn(name, cmp.Or(why, unsupported[name], "this setting is not supported"), keepStock)
}

func (s *Settings) warn(name, why, cure string) {
	s.ignored = append(s.ignored, exposure.NewProblem(exposure.Origin{Field: name}, exposure.SettingIgnored, why, cure).AsWarning())
}

// boolean takes the default for what it cannot read, as containerboot does, but says so.
func (s *Settings) boolean(name string, otherwise bool) bool {
	is, err := strconv.ParseBool(strings.ToLower(s.env.Setting(name)))
	if err != nil && s.env.Setting(name) != "" {
		s.ignore(name, "it is neither true nor false, so it counts as "+strconv.FormatBool(otherwise))
	}
	return err == nil && is || err != nil && otherwise
}

// Read fails for a variable without which the container would have no purpose.
func Read(env Environment) (*Settings, error) {
	s := &Settings{env: env, ServeConfig: env.Setting("TS_SERVE_CONFIG"), Firewall: strings.ToLower(env.Setting("TS_DEBUG_FIREWALL_MODE"))}
	for _, name := range slices.Sorted(maps.Keys(fatalVariables)) {
		if s.env.Setting(name) != "" {
			return nil, fmt.Errorf("%s: %s; keep the stock image for this container", name, fatalVariables[name])
		}
	}
	for _, name := range env.Unknown() {
		if !isFalse(s.env.Setting(name)) {
			s.ignore(name, "")
		}
	}
	s.Kernel = !s.boolean("TS_USERSPACE", true)
	if !s.boolean("TS_AUTH_ONCE", true) {
		s.ignore("TS_AUTH_ONCE", "the node logs in only when it has to")
	}
	if !s.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", true) {
		s.ignore("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", "every Service that can be served is advertised")
	}
	if _, err := exposure.ParsePort(s.env.Setting("PORT")); err == nil { // tailscaled's own
		s.Port = s.env.Setting("PORT")
	}
	if text, isSet := env["TS_ROUTES"]; isSet {
		s.setRoutes(text)
	}
	switch ip, name := s.env.Setting("TS_DEST_IP"), s.env.Setting("TS_EXPERIMENTAL_DEST_DNS_NAME"); {
	case ip != "" && name != "":
		return nil, errors.New("TS_DEST_IP and TS_EXPERIMENTAL_DEST_DNS_NAME are both set; keep one")
	case name != "":
		s.Destination, s.destinationFrom = name, "TS_EXPERIMENTAL_DEST_DNS_NAME"
	case ip != "":
		s.Destination, s.destinationFrom = ip, "TS_DEST_IP"
	default:
		s.destinationFrom = "the pod"
	}
	s.readProbes()
	return s, cmp.Or(s.readOutbound(), s.readFlags("TS_EXTRA_ARGS"), s.readFlags("TS_TAILSCALED_EXTRA_ARGS"))
}

func (s *Settings) setRoutes(list string) {
	s.routes = append([]string{}, strings.Fields(strings.ReplaceAll(list, ",", " "))...)
}

func (s *Settings) readProbes() {
	name, addr := "TS_LOCAL_ADDR_PORT", cmp.Or(s.env.Setting("TS_LOCAL_ADDR_PORT"), "[::]:9002")
	s.Metrics = s.boolean("TS_ENABLE_METRICS", false)
	if old := s.env.Setting("TS_HEALTHCHECK_ADDR_PORT"); old != "" {
		if s.Metrics && old != addr {
			s.ignore(name, "there is one admin port, so metrics are served on that of TS_HEALTHCHECK_ADDR_PORT")
		}
		name, addr = "TS_HEALTHCHECK_ADDR_PORT", old
	} else if !s.boolean("TS_ENABLE_HEALTH_CHECK", false) && !s.Metrics {
		return
	}
	if i := strings.LastIndexByte(addr, ':'); strings.Count(addr, ":") > 1 && addr[0] != '[' { // as $(POD_IP):9002 becomes
		addr = "[" + addr[:i] + "]" + addr[i:]
	}
	s.AdminAddr, s.AdminAddrFrom = addr, name
}

// flagName matches what is safe to show. Anything else may hold a key.
var flagName = regexp.MustCompile(`^--?[a-z][a-z0-9-]*$`)

var switches = []string{
	"--advertise-exit-node", "--shields-up", "--reset", "--accept-routes", "--accept-dns",
	"--stateful-filtering", "--exit-node-allow-lan-access",
}

// readFlags reads those of `tailscale up` or tailscaled.
func (s *Settings) readFlags(variable string) (err error) {
	for args := strings.Fields(s.env[variable]); len(args) > 0; {
		name, value, hasValue := strings.Cut(args[0], "=")
		if !flagName.MatchString(name) {
			return fmt.Errorf("%s: one of its words is not a flag; write each as --NAME=VALUE, with no spaces", variable)
		}
		args = args[1:]
		if !hasValue && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
			value, args = args[0], args[1:]
		}
		name = "--" + strings.TrimLeft(name, "-")
		if _, err := strconv.ParseBool(strings.ToLower(value)); err != nil && (hasValue || value != "") && slices.Contains(switches, name) {
			return fmt.Errorf("%s: %s has a value that is not a boolean; write true or false", variable, name)
		}
		if name == "--exit-node" && !hasValue && value == "" {
			return fmt.Errorf("%s: --exit-node names no node; write --exit-node=NAME, or to be one, --advertise-exit-node", variable)
		}
		switch name {
		case "--advertise-tags":
			s.Tags, err = exposure.ParseTags(value)
		case "--login-server":
			s.ControlURL = value
		case "--hostname":
			s.Hostname = value
		case "--port":
			s.Port = value
		case "--advertise-routes":
			s.setRoutes(value)
		case "--advertise-exit-node":
			s.exitNode = !isFalse(value)
		case "--shields-up":
			s.ShieldsUp = !isFalse(value)
		case "--auth-key", "--authkey":
			s.AuthKey = value
		case "--reset": // only routes are ever kept
			if s.routes == nil && !isFalse(value) {
				s.setRoutes("")
			}
		case "--no-logs-no-support": // as it always is
		case "--exit-node-allow-lan-access":
			s.deniesLAN = isFalse(value)
		case "--stateful-filtering":
			s.StatefulFiltering = !isFalse(value)
		case "--netfilter-mode":
			err = s.readNetfilterMode(value)
		case "--accept-routes", "--accept-dns", "--exit-node", "--socks5-server", "--outbound-http-proxy-listen", "--socket":
			err = s.readOutboundFlag(name, value)
		case "--snat-subnet-routes":
			if isFalse(value) {
				s.ignore(name, "backends always see the appliance's address")
			}
		default:
			err = s.readOtherFlag(name, value)
		}
		if err != nil {
			return fmt.Errorf("%s: %s: %w", variable, name, err)
		}
	}
	return nil
}

// Format prints nothing of the environment, which may hold a key.
func (*Settings) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[sidecar settings]") }
