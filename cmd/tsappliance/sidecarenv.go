package main

import (
	"cmp"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// sidecarEnv is what containerboot's variables ask for.
type sidecarEnv struct {
	hostname, controlURL, port   string
	tags                         []string
	destination, destinationFrom string
	// routes is nil to keep those that the node has.
	routes                               []string
	kernel, exitNode, shieldsUp, metrics bool
	firewall, serveConfig, adminAddr     string
	// ignored names each setting that has no effect. It never holds a value.
	ignored []exposure.Problem
}

const (
	noEgress  = "connections from the pod into the tailnet are not supported"
	keepStock = "keep the stock image if you need it; otherwise remove the setting"
)

// fatalVariables are those without which the container would have no purpose.
var fatalVariables = map[string]string{
	"TS_TAILNET_TARGET_IP": noEgress, "TS_TAILNET_TARGET_FQDN": noEgress, "TS_EGRESS_PROXIES_CONFIG_PATH": noEgress,
	"TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "running under the operator is not supported",
	"TS_INGRESS_PROXIES_CONFIG_PATH":       "running under the operator is not supported",
}

// unsupported says why a variable or a flag of `tailscale up` has no effect.
var unsupported = map[string]string{
	"TS_SOCKS5_SERVER": "there is no SOCKS5 proxy: " + noEgress, "TS_OUTBOUND_HTTP_PROXY_LISTEN": "there is no HTTP proxy: " + noEgress,
	"TS_ACCEPT_DNS": "the tailnet's DNS settings are not accepted", "--accept-dns": "the tailnet's DNS settings are not accepted",
	"TS_SOCKET": "there is no socket for the tailscale command", "TS_BOOT_TIMEOUT": "the login is tried for as long as it takes",
	"--ssh": "Tailscale SSH is not supported", "--advertise-connector": "app connectors are not supported",
	"--accept-routes": noEgress, "--exit-node": noEgress,
}

// honoured holds the variables that are read here or by run.
var honoured = []string{
	"TS_AUTHKEY", "TS_AUTH_KEY", "TS_CLIENT_ID", "TS_CLIENT_SECRET", "TS_ID_TOKEN", "TS_AUDIENCE", "TS_CONTROL_URL", "TS_AUTH_ONCE",
	"TS_HOSTNAME", "TS_STATE_DIR", "TS_KUBE_SECRET", "TS_ROUTES", "TS_USERSPACE", "TS_DEST_IP", "TS_EXPERIMENTAL_DEST_DNS_NAME", "TS_SERVE_CONFIG",
	"TS_ENABLE_HEALTH_CHECK", "TS_ENABLE_METRICS", "TS_LOCAL_ADDR_PORT", "TS_HEALTHCHECK_ADDR_PORT", "TS_DEBUG_FIREWALL_MODE",
	"TS_EXTRA_ARGS", "TS_TAILSCALED_EXTRA_ARGS", "TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT",
}

// tsnetVariables are read by tsnet, in any mode.
var tsnetVariables = []string{
	"TS_NO_LOGS_NO_SUPPORT", "TS_DISABLE_PORTMAPPER", "TS_DEBUG_ACME_DIRECTORY_URL", "TS_LOGS_DIR", "TS_TUN_DISABLE_UDP_GRO", "TS_TUN_DISABLE_TCP_GRO",
}

func isFalse(text string) bool {
	is, err := strconv.ParseBool(strings.ToLower(text))
	return err == nil && !is
}

func (e *sidecarEnv) ignore(name, why string) {
	e.warn(name, cmp.Or(why, unsupported[name], "this setting is not supported"), keepStock)
}

func (e *sidecarEnv) warn(name, why, cure string) {
	e.ignored = append(e.ignored, exposure.NewProblem(exposure.Origin{Field: name}, exposure.SettingIgnored, why, cure).AsWarning())
}

// boolean takes the default for what it cannot read, as containerboot does, but says so.
func (e *sidecarEnv) boolean(name string, otherwise bool) bool {
	is, err := strconv.ParseBool(strings.ToLower(setting(name)))
	if err != nil && setting(name) != "" {
		e.ignore(name, "it is neither true nor false, so it counts as "+strconv.FormatBool(otherwise))
	}
	return err == nil && is || err != nil && otherwise
}

func readSidecarEnv() (*sidecarEnv, error) {
	e := &sidecarEnv{serveConfig: setting("TS_SERVE_CONFIG"), firewall: strings.ToLower(setting("TS_DEBUG_FIREWALL_MODE"))}
	for _, name := range slices.Sorted(maps.Keys(fatalVariables)) {
		if setting(name) != "" {
			return nil, usagef("%s: %s; keep the stock image for this container", name, fatalVariables[name])
		}
	}
	for _, name := range unknownVariables() {
		if !isFalse(setting(name)) {
			e.ignore(name, "")
		}
	}
	if e.kernel = !e.boolean("TS_USERSPACE", true); e.kernel {
		e.warn("TS_USERSPACE", "only what comes from the tailnet is carried: "+noEgress, "keep the stock image if the pod connects to the tailnet")
	}
	if !e.boolean("TS_AUTH_ONCE", true) {
		e.ignore("TS_AUTH_ONCE", "the node logs in only when it has to")
	}
	if !e.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", true) {
		e.ignore("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", "every Service that can be served is advertised")
	}
	if _, err := exposure.ParsePort(setting("PORT")); err == nil { // tailscaled's own
		e.port = setting("PORT")
	}
	if text, isSet := os.LookupEnv("TS_ROUTES"); isSet {
		e.setRoutes(text)
	}
	switch ip, name := setting("TS_DEST_IP"), setting("TS_EXPERIMENTAL_DEST_DNS_NAME"); {
	case ip != "" && name != "":
		return nil, usagef("TS_DEST_IP and TS_EXPERIMENTAL_DEST_DNS_NAME are both set; keep one")
	case name != "":
		e.destination, e.destinationFrom = name, "TS_EXPERIMENTAL_DEST_DNS_NAME"
	case ip != "":
		e.destination, e.destinationFrom = ip, "TS_DEST_IP"
	default:
		e.destinationFrom = "the pod"
	}
	return e, cmp.Or(e.readProbes(), e.readFlags("TS_EXTRA_ARGS"), e.readFlags("TS_TAILSCALED_EXTRA_ARGS"))
}

func (e *sidecarEnv) setRoutes(list string) {
	e.routes = append([]string{}, strings.Fields(strings.ReplaceAll(list, ",", " "))...)
}

func (e *sidecarEnv) readProbes() error {
	name, addr := "TS_LOCAL_ADDR_PORT", cmp.Or(setting("TS_LOCAL_ADDR_PORT"), "[::]:9002")
	e.metrics = e.boolean("TS_ENABLE_METRICS", false)
	if old := setting("TS_HEALTHCHECK_ADDR_PORT"); old != "" {
		if e.metrics && old != addr {
			e.ignore(name, "there is one admin port, so metrics are served on that of TS_HEALTHCHECK_ADDR_PORT")
		}
		name, addr = "TS_HEALTHCHECK_ADDR_PORT", old
	} else if !e.boolean("TS_ENABLE_HEALTH_CHECK", false) && !e.metrics {
		return nil
	}
	if i := strings.LastIndexByte(addr, ':'); strings.Count(addr, ":") > 1 && addr[0] != '[' { // as $(POD_IP):9002 becomes
		addr = "[" + addr[:i] + "]" + addr[i:]
	}
	e.adminAddr = addr
	return checkListenAddr(name, addr)
}

// flagName matches what is safe to show. Anything else may hold a key.
var flagName = regexp.MustCompile(`^--?[a-z][a-z0-9-]*$`)

var switches = []string{"--advertise-exit-node", "--shields-up", "--reset"}

// readFlags reads those of `tailscale up` or tailscaled.
func (e *sidecarEnv) readFlags(variable string) (err error) {
	for args := strings.Fields(os.Getenv(variable)); len(args) > 0; {
		name, value, hasValue := strings.Cut(args[0], "=")
		if !flagName.MatchString(name) {
			return usagef("%s: one of its words is not a flag; write each as --NAME=VALUE, with no spaces", variable)
		}
		if args = args[1:]; !hasValue && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
			value, args = args[0], args[1:]
		}
		name = "--" + strings.TrimLeft(name, "-")
		if _, err := strconv.ParseBool(strings.ToLower(value)); err != nil && (hasValue || value != "") && slices.Contains(switches, name) {
			return usagef("%s: %s has a value that is not a boolean; write true or false", variable, name)
		}
		switch name {
		case "--advertise-tags":
			if e.tags, err = exposure.ParseTags(value); err != nil {
				return usagef("%s: %s: %w", variable, name, err)
			}
		case "--login-server":
			e.controlURL = value
		case "--hostname":
			e.hostname = value
		case "--port":
			e.port = value
		case "--advertise-routes":
			e.setRoutes(value)
		case "--advertise-exit-node":
			e.exitNode = !isFalse(value)
		case "--shields-up":
			e.shieldsUp = !isFalse(value)
		case "--auth-key", "--authkey":
			_ = os.Setenv("TS_AUTHKEY", value) // a word of the environment is a valid value
		case "--reset": // only routes are ever kept
			if e.routes == nil && !isFalse(value) {
				e.setRoutes("")
			}
		case "--no-logs-no-support": // the default
		case "--snat-subnet-routes":
			if isFalse(value) {
				e.ignore(name, "backends always see the appliance's address")
			}
		default:
			if !isFalse(value) {
				e.ignore(name, "")
			}
		}
	}
	return nil
}
