package docker

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/moby/api/types/container"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apps"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

const (
	ourPrefix, tsdproxyPrefix = "tsappliance", "tsdproxy"
	// itself stands for the container's address while a label is read.
	itself = "container"
)

// labels are a container's, by their keys in lower case and without the prefix.
type labels map[string]string

// plainKey reports false for a label that is not under prefix.
func plainKey(prefix, label string) (string, bool) {
	return strings.CutPrefix(strings.ToLower(strings.TrimSpace(label)), prefix+".")
}

// plainValue drops the quotes that stay on when Compose's labels are written as a list.
func plainValue(value string) string { return strings.Trim(value, " \t\r\n\"'") }

func labelsUnder(prefix string, c container.Summary) labels {
	found := labels{}
	for _, label := range slices.Sorted(maps.Keys(c.Labels)) {
		if key, isUnder := plainKey(prefix, label); isUnder {
			found[key] = plainValue(c.Labels[label])
		}
	}
	return found
}

// contradictedLabel returns one that another spelling gives another value. An image's must not win over the admin's.
func contradictedLabel(c container.Summary) string {
	for _, prefix := range []string{ourPrefix, tsdproxyPrefix} {
		read := labelsUnder(prefix, c)
		for _, label := range slices.Sorted(maps.Keys(c.Labels)) {
			if key, isUnder := plainKey(prefix, label); isUnder && read[key] != plainValue(c.Labels[label]) {
				return label
			}
		}
	}
	return ""
}

// isWanted reports whether a container asks to be exposed, or may be meant to.
func isWanted(c container.Summary) bool {
	ours := labelsUnder(ourPrefix, c)
	if isOn, err := apps.ParseBool(ours["enable"]); err == nil && !isOn || strings.EqualFold(c.Labels["com.docker.compose.oneoff"], "true") {
		return false
	}
	return len(ours) > 0 || usesTsdproxy(c) || misspeltLabel(c) != ""
}

// misspeltLabel returns one that was meant for us. It may have been a protection.
func misspeltLabel(c container.Summary) string {
	for _, name := range slices.Sorted(maps.Keys(c.Labels)) {
		prefix, _, _ := strings.Cut(strings.NewReplacer("/", ".", "_", ".").Replace(name), ".")
		isOurs := strings.HasPrefix(strings.ToLower(strings.TrimSpace(name)), ourPrefix+".")
		if !isOurs && files.Nearest(prefix, []string{ourPrefix}, 2) != "" {
			return name
		}
	}
	return ""
}

func nameOf(c container.Summary) string {
	if len(c.Names) == 0 {
		return c.ID
	}
	return strings.TrimPrefix(slices.MinFunc(c.Names, func(a, b string) int { return strings.Count(a, "/") - strings.Count(b, "/") }), "/")
}

// serviceOf gives a container that is not Compose's its own name for both. An image that Compose has built carries them too, but no number.
func serviceOf(c container.Summary) (project, service string) {
	project, service = c.Labels["com.docker.compose.project"], c.Labels["com.docker.compose.service"]
	if project == "" || service == "" || c.Labels["com.docker.compose.container-number"] == "" {
		return nameOf(c), nameOf(c)
	}
	plain := strings.NewReplacer("/", "-").Replace
	return fmt.Sprintf("%.63s", plain(project)), fmt.Sprintf("%.100s", plain(service))
}

// objectOf is the same for the containers of one service. Its project stands for a namespace.
func objectOf(c container.Summary) string {
	project, service := serviceOf(c)
	return "container/" + project + "/" + service
}

// labelled is an App while it is read from a container.
type labelled struct {
	apps.App
	container container.Summary
}

// readLabels reads tsdproxy's, and then ours.
func readLabels(c container.Summary) (apps.App, *exposure.Problem) {
	a := &labelled{apps.App{Origin: exposure.Origin{Object: objectOf(c)}}, c}
	_, service := serviceOf(c)
	a.Name = dnsname.SanitizeLabel(service)
	if label := contradictedLabel(c); label != "" {
		return a.App, a.fault(label, exposure.Mistakef("it is there in another spelling too, with another value").Cure("keep one; the image may bring the other"))
	}
	if name := misspeltLabel(c); name != "" {
		return a.App, a.fault(name, exposure.Mistakef("this label seems to be misspelt").Cure("begin it with %s and a dot", ourPrefix))
	}
	if usesTsdproxy(c) {
		if fault := a.readTsdproxy(labelsUnder(tsdproxyPrefix, c)); fault != nil {
			return a.App, fault
		}
	}
	ours := labelsUnder(ourPrefix, c)
	for _, key := range slices.Sorted(maps.Keys(ours)) {
		if err := a.set(key, ours[key]); err != nil {
			return a.App, a.fault(ourPrefix+"."+key, err)
		}
	}
	if len(a.Ports) == 0 && ours["enable"] != "" {
		return a.App, a.fault(ourPrefix+".enable", a.set("https", "true"))
	}
	return a.App, nil
}

// fault returns nil for no error.
func (a *labelled) fault(label string, err error) *exposure.Problem {
	if err == nil {
		return nil
	}
	return new(exposure.ProblemFrom(a.Origin.At(fmt.Sprintf("%.100s", label)), exposure.InvalidLabel, err))
}

func (a *labelled) set(key, value string) (err error) {
	kind, isPort := apps.KindOf(key)
	switch {
	case key == "enable":
		_, err = apps.ParseBool(value)
		return err
	case key == "name":
		a.Name, err = exposure.ParseHostname(value)
		return err
	case isPort:
		if value, err = a.target(key, kind, value); err != nil {
			return err
		}
	}
	return a.Set(key, value, "name", "enable")
}

// target spells out PORT or SCHEME://:PORT. With no port, a stream keeps its own, and HTTP takes the container's only one.
func (a *labelled) target(key string, kind exposure.Kind, value string) (string, error) {
	scheme, port, hasScheme := strings.Cut(value, "://:")
	if !hasScheme {
		scheme, port = "http", value
	}
	isStream := kind == exposure.KindTCP || kind == exposure.KindUDP
	if isUnnamed := port == "" || strings.EqualFold(port, "true"); isUnnamed && isStream {
		_, port, _ = strings.Cut(key, ".")
	} else if isUnnamed {
		exposed := exposedPorts(a.container, exposure.TCP)
		if len(exposed) != 1 {
			return "", exposure.Mistakef("it names no port, and the container exposes %s", describePorts(exposed)).
				Cure("name the one that the app listens on, as in %s.%s=8080", ourPrefix, key)
		}
		port = strconv.Itoa(int(exposed[0]))
	}
	if strings.Trim(port, "0123456789-") != "" || hasScheme && isStream {
		return "", exposure.Mistakef("%.100q is not a port of the container", value).Cure("write one such as 8096, or https://:8443 if the app speaks TLS")
	}
	if isStream {
		return itself + ":" + port, nil
	}
	return scheme + "://" + itself + ":" + port, nil
}

// exposedPorts returns them sorted.
func exposedPorts(c container.Summary, proto exposure.Protocol) (ports []uint16) {
	for _, p := range c.Ports {
		if p.Type == string(proto) {
			ports = append(ports, p.PrivatePort)
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

func describePorts(ports []uint16) string {
	const most = 8
	if len(ports) == 0 {
		return "none"
	}
	return strings.Trim(fmt.Sprint(ports[:min(len(ports), most)]), "[]")
}
