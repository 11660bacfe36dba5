package main

import (
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// sidecarSwitch is set by the compat image, which stands in for one that needs no variable.
const sidecarSwitch = "TSAPPLIANCE_SIDECAR"

// isSidecar reports whether the environment asks for sidecar mode. That mode opens every
// port of localhost to the tailnet, so only a variable of the stock image counts, and only
// with a value. Other programs use the prefix TS_ too, and this one sets some for tsnet.
func isSidecar() bool {
	forced, _ := strconv.ParseBool(strings.ToLower(setting(sidecarSwitch)))
	return forced || slices.ContainsFunc(givenVariables(), func(name string) bool {
		return slices.Contains(honoured, name) || unsupported[name] != "" || fatalVariables[name] != ""
	})
}

// givenVariables returns the sorted names of the variables that have a value.
func givenVariables() (names []string) {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if setting(name) != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// serviceLink matches the variables that Kubernetes gives a pod for a Service whose name is ts or starts with ts-.
var serviceLink = regexp.MustCompile(
	`^TS(_\w+)?_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?=|PORT=(tcp|udp|sctp)://)`)

// setting returns the value that the user gave a variable.
func setting(name string) string {
	value := strings.TrimSpace(os.Getenv(name))
	if serviceLink.MatchString(name + "=" + value) {
		return ""
	}
	return value
}

// unknownVariables returns those that look like settings of the stock image, and are not read.
func unknownVariables() []string {
	return slices.DeleteFunc(givenVariables(), func(name string) bool {
		looksOurs := strings.HasPrefix(name, "TS_") || strings.HasSuffix(name, "_VIA_INGRESS")
		return !looksOurs || slices.Contains(honoured, name) || slices.Contains(tsnetVariables, name)
	})
}
