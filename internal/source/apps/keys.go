package apps

import (
	"cmp"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/flags"
)

const maxHosts, maxFunnelPaths = 16, 64

var (
	kinds        = []exposure.Kind{exposure.KindHTTPS, exposure.KindHTTP, exposure.KindTCP, exposure.KindUDP}
	defaultPorts = map[exposure.Kind]string{exposure.KindHTTPS: "443", exposure.KindHTTP: "80"}
	keys         = []string{"https", "http", "tcp", "udp", "host", "tags", "allow", "funnel", "local", "identity-headers"}
)

// KindOf returns that of a key such as https or tcp.22. It reports false for a key that is no port's.
func KindOf(key string) (exposure.Kind, bool) {
	kind, _, _ := strings.Cut(key, ".")
	return exposure.Kind(kind), slices.Contains(kinds, exposure.Kind(kind))
}

// Set reads one key. A list's items are separated by commas. Others are the keys that the caller reads itself.
func (a *App) Set(key, value string, others ...string) (err error) {
	if kind, isPort := KindOf(key); isPort {
		return a.setPort(key, kind, value)
	}
	switch key {
	case "host":
		return a.AddHosts(value)
	case "tags":
		a.Tags, err = exposure.ParseTags(value)
	case "allow":
		a.Audience = new(exposure.Audience)
		*a.Audience, err = exposure.ParseAudience(value)
	case "funnel":
		a.Funnel, err = parseFunnel(value)
	case "local":
		a.IsLocal, err = ParseBool(value)
	case "identity-headers":
		return a.SetUserHeaders(value)
	default:
		first, _, _ := strings.Cut(key, ".")
		return exposure.Mistakef("there is no such key").Cure("%s", files.Suggest(first, slices.Concat(keys, others)))
	}
	return err
}

func (a *App) setPort(key string, kind exposure.Kind, value string) error {
	_, ports, _ := strings.Cut(key, ".")
	ports = cmp.Or(ports, defaultPorts[kind])
	if ports == "" {
		return exposure.Mistakef("it names no port").Cure("write %[1]s: {22: 'git:22'} in a file, or %[1]s.22=22 in a label", kind)
	}
	return a.AddPorts(Port{Field: key, Kind: kind}, ports, value)
}

// AddPorts adds one like p for a port, or for each of a range. Target is a URL for HTTP, and otherwise HOST:PORT.
func (a *App) AddPorts(p Port, ports, target string) (err error) {
	if defaultPorts[p.Kind] == "" {
		return a.addStreams(p, ports, target)
	}
	if _, err := exposure.ParseEndpoint(target); err == nil {
		target = "http://" + target
	}
	if p.Number, err = exposure.ParsePort(ports); err != nil {
		return err
	}
	isVerified := p.Backend.TLS.Public
	if p.Backend, p.To, err = flags.ParseBackend(target); err != nil {
		return err
	}
	p.Backend.TLS.Public = isVerified && p.Backend.Scheme == exposure.HTTPS
	return a.AddPort(p)
}

func (a *App) addStreams(p Port, ports, target string) error {
	forwards, err := flags.ParseForwards(ports, target, p.Protocol())
	if err != nil {
		return err
	}
	for _, forward := range forwards {
		p.Number, p.To, p.InRange = forward.Port, forward.To, len(forwards) > 1
		if err := a.AddPort(p); err != nil {
			return err
		}
	}
	return nil
}

func items(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// AddHosts reads a list of names in the user's own domain.
func (a *App) AddHosts(list string) error {
	for _, text := range items(list) {
		host, err := exposure.ParseHost(text)
		name := strings.TrimSuffix(host.Name, ".")
		if _, isTailnet := exposure.TailnetLabel(name); err != nil || name == "" || isTailnet {
			return exposure.Mistakef("%.100q is not a name in your own domain", text).Cure("write one such as git.example.com")
		}
		if !slices.Contains(a.Hosts, name) {
			a.Hosts = append(a.Hosts, name)
		}
		if len(a.Hosts) > maxHosts {
			return exposure.Mistakef("an app may have %d hosts", maxHosts).Cure("name fewer")
		}
	}
	return nil
}

// SetUserHeaders reads whether the app is told the caller's login in Remote-User and its like.
func (a *App) SetUserHeaders(value string) error {
	isSet, err := ParseBool(value)
	a.UserHeaders = exposure.UserHeadersDropped
	if isSet {
		a.UserHeaders = exposure.UserHeadersSet
	}
	return err
}

// ParseBool reads the words of YAML and of Go.
func ParseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on", "1", "t":
		return true, nil
	case "false", "no", "off", "0", "f":
		return false, nil
	}
	return false, exposure.Mistakef("%.100q is neither true nor false", text).Cure("write one of those")
}

func parseFunnel(value string) (prefixes []string, err error) {
	if isOn, err := ParseBool(value); err == nil && isOn {
		return []string{"/"}, nil
	} else if err == nil {
		return nil, nil
	}
	for _, text := range items(value) {
		if text[0] != '/' || strings.ContainsAny(text, "*?#%\\;") || path.Clean(text) != cmp.Or(strings.TrimSuffix(text, "/"), "/") {
			return nil, exposure.Mistakef("%.100q is not a plain path", text).Cure("write true, or prefixes such as /hooks")
		}
		prefixes = append(prefixes, path.Clean(text))
	}
	if len(prefixes) > maxFunnelPaths {
		return nil, exposure.Mistakef("it may have %d paths", maxFunnelPaths).Cure("name fewer")
	}
	return slices.Compact(slices.Sorted(slices.Values(prefixes))), nil
}
