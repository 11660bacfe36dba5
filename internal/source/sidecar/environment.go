// Package sidecar stands in for containerboot, the entry point of the tailscale/tailscale
// image. It turns that program's variables and serve config into settings and a Spec.
package sidecar

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Environment holds the process's variables.
type Environment map[string]string

// NewEnvironment takes entries of the form NAME=VALUE.
func NewEnvironment(entries []string) Environment {
	env := Environment{}
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	return env
}

// sidecarSwitch is set by the compat image, which stands in for one that needs no variable.
const sidecarSwitch = "TSAPPLIANCE_SIDECAR"

// StockSocket is where the stock image serves the tailscale command, unless TS_SOCKET says otherwise.
const StockSocket = "/tmp/tailscaled.sock"

// IsCompatImage reports whether the process is to act as that image does.
func (env Environment) IsCompatImage() bool {
	is, _ := strconv.ParseBool(strings.ToLower(env.Setting(sidecarSwitch)))
	return is
}

// AsksForSidecar reports whether the environment asks for sidecar mode. That mode opens every
// port of localhost to the tailnet, so only a variable of the stock image counts, and only
// with a value. Other programs use the prefix TS_ too, and this one sets some for tsnet.
func (env Environment) AsksForSidecar() bool {
	return env.IsCompatImage() || slices.ContainsFunc(env.givenVariables(), func(name string) bool {
		return slices.Contains(honoured, name) || unsupported[name] != "" || fatalVariables[name] != ""
	})
}

// givenVariables returns the sorted names of the variables that have a value.
func (env Environment) givenVariables() (names []string) {
	for name := range env {
		if env.Setting(name) != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// serviceLink matches the variables that Kubernetes gives a pod for a Service whose name is ts or starts with ts-.
var serviceLink = regexp.MustCompile(
	`^TS(_\w+)?_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?=|PORT=(tcp|udp|sctp)://)`)

// Setting returns the value that the user gave a variable.
func (env Environment) Setting(name string) string {
	value := strings.TrimSpace(env[name])
	if serviceLink.MatchString(name + "=" + value) {
		return ""
	}
	return value
}

// Unknown returns those that look like settings of the stock image, and are not read.
func (env Environment) Unknown() []string {
	return slices.DeleteFunc(env.givenVariables(), func(name string) bool {
		looksOurs := strings.HasPrefix(name, "TS_") || strings.HasSuffix(name, "_VIA_INGRESS")
		return !looksOurs || slices.Contains(honoured, name) || slices.Contains(tsnetVariables, name)
	})
}
