// Package serveconfig turns the JSON of `tailscale serve` into a Spec. It is pure.
package serveconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Translate fails if the file is not JSON. Any other fault is a Problem, and costs only
// the port or the handler that has it.
func Translate(file string, data []byte) (spec exposure.Spec, err error) {
	r := &reader{file: file, data: data}
	root, err := r.parse()
	if err != nil {
		return spec, err
	}
	config := root.fields("TCP", "Web", "AllowFunnel", "Services", "Foreground")
	funnel, hosts, listed := map[uint16]value{}, map[uint16][]string{}, map[uint16]bool{}
	for key, allow := range config("AllowFunnel").members(plainHostPort) {
		if host, port, err := parseHostPort(key); !allow.fail(err) {
			listed[port] = true
			if allow.isTrue() {
				funnel[port], hosts[port] = allow, append(hosts[port], host)
			}
		}
	}
	own := site{pools: &spec.Pools, funnel: hosts, switchable: listed}.translate(config)
	spec.Expose(own)
	for _, port := range slices.Sorted(maps.Keys(funnel)) {
		if !slices.ContainsFunc(own.Listeners, func(l exposure.Listener) bool { return l.Port == port && isPublished(l) }) {
			funnel[port].report(exposure.NothingPublished, fmt.Sprintf("port %d has no HTTPS or TCPForward to publish", port), "add one under TCP")
		}
	}
	for key, entry := range config("Services").members(strings.ToLower) {
		name, err := exposure.ParseServiceName(key)
		service := entry.fields("TCP", "Web", "Tun")
		if service("Tun").isTrue() {
			service("Tun").report(exposure.SettingIgnored, "a Service in Tun mode names no backend", "list its ports under TCP, or use `run --service` with --dnat")
		}
		if !entry.fail(err) {
			spec.Expose(site{pools: &spec.Pools, service: true}.translate(service), exposure.VIP{Service: name})
		}
	}
	if foreground := config("Foreground"); !foreground.absent() {
		foreground.report(exposure.SettingIgnored, "this belongs to a `tailscale serve` in a terminal, and is not served", "move its entries to the top level")
	}
	spec.Problems = r.problems
	return spec, nil
}

func isPublished(l exposure.Listener) bool {
	return len(l.Rules) > 0 && l.Rules[0].Reach.Funnel != nil || len(l.Streams) > 0 && l.Streams[0].Reach.Funnel != nil
}

// Recognize reports whether data is a serve config, and not some other JSON or a manifest.
func Recognize(data []byte) bool {
	root, err := (&reader{data: data}).parse()
	if err != nil {
		return false
	}
	has := func(key string) bool { return !root.fields(key)(key).absent() }
	return slices.ContainsFunc([]string{"TCP", "Web", "AllowFunnel", "Services"}, has) && !has("kind")
}

// eatenCure is for a file that Compose or a shell has expanded variables in.
const eatenCure = "in a Compose file write $${TS_CERT_DOMAIN}, and in a shell quote the text, since the file itself must hold " + exposure.NodeName

const eatenMessage = "the host is empty, as when Compose or a shell replaces " + exposure.NodeName

// plainHostPort keeps the placeholder as it is spelt.
func plainHostPort(key string) string {
	return strings.ReplaceAll(strings.ToLower(key), strings.ToLower(exposure.NodeName), exposure.NodeName)
}

func parseHostPort(key string) (host string, port uint16, err error) {
	host, portText, ok := strings.Cut(key, ":")
	if !ok {
		return "", 0, exposure.Mistakef("%q has no port", key).Cure("write one such as %s:443", exposure.NodeName)
	}
	if port, err = exposure.ParsePort(strings.TrimSpace(portText)); err != nil || host == exposure.NodeName {
		return exposure.NodeHost, port, err
	}
	if host == "" {
		return "", 0, exposure.Mistakef(eatenMessage).Cure(eatenCure)
	} else if strings.Contains(strings.ToUpper(host), "TS_CERT_DOMAIN") {
		return "", 0, exposure.Mistakef("%q is not the placeholder for the node's name", host).
			Cure("write exactly %s", exposure.NodeName)
	}
	host, err = exposure.ParseRuleHost(host)
	return host, port, err
}

// site is the node, or one Service.
type site struct {
	service bool
	// funnel holds the names that each port is published for.
	funnel map[uint16][]string
	// switchable holds the ports under AllowFunnel, true or false. They are served in one
	// way either way, so that the switch leaves the tailnet's connections open.
	switchable map[uint16]bool
	pools      *exposure.Pools
	part       exposure.Site
}

func (s site) translate(config func(string) value) exposure.Site {
	web := map[uint16]bool{} // whether each HTTP port has TLS
	var ports []uint16
	entries := map[uint16]value{}
	for key, entry := range config("TCP").members(strings.ToLower) {
		port, err := exposure.ParsePort(key)
		if entry.fail(err) {
			continue
		}
		ports, entries[port] = append(ports, port), entry
		handler := entry.fields("HTTPS", "HTTP", "TCPForward", "TerminateTLS", "ProxyProtocol")
		switch https, http, forward := handler("HTTPS").isTrue(), handler("HTTP").isTrue(), handler("TCPForward").text(); {
		case https || http:
			web[port] = https
		case forward != "":
			s.forward(port, entry, handler)
		default:
			entry.invalid("the port has nothing to do", "set HTTPS, HTTP or TCPForward")
		}
	}
	for key, entry := range config("Web").members(plainHostPort) {
		host, port, err := parseHostPort(key)
		if secure, listed := web[port]; entry.fail(err) {
			continue
		} else if !listed {
			entry.invalid(fmt.Sprintf("port %d does not speak HTTP", port), fmt.Sprintf(`add "%d": {"HTTPS": true} or {"HTTP": true} under TCP`, port))
		} else {
			s.web(host, port, secure, entry)
		}
	}
	// A port that is listed but has nothing to serve must not fall through to the pod.
	used := map[uint16]bool{}
	for _, l := range s.part.Listeners {
		used[l.Port] = true
	}
	for _, port := range ports {
		if !used[port] {
			s.part.Listeners = append(s.part.Listeners, exposure.Forward(entries[port].origin(), exposure.TCP, port, s.pools.Add(), ""))
		}
	}
	return s.part
}

func (s *site) reach(port uint16) exposure.Reach {
	if hosts, ok := s.funnel[port]; ok {
		return exposure.Reach{Funnel: []string{"/"}, FunnelHosts: hosts}
	}
	return exposure.Reach{}
}

func (s *site) certify(host string, at value) {
	if s.service {
		host = exposure.NodeHost
	}
	s.part.Certificates = append(s.part.Certificates, exposure.Certificate{Origin: at.origin(), Host: host, Missing: "it is not this node's name"})
}

func (s *site) forward(port uint16, entry value, handler func(string) value) {
	endpoint, err := parseEndpoint(strings.TrimSpace(handler("TCPForward").text()))
	var proxy exposure.ProxyProtocol
	switch version := handler("ProxyProtocol").number(); version {
	case 0:
	case 1, 2:
		proxy = exposure.ProxyProtocol(fmt.Sprint("v", version))
	default:
		handler("ProxyProtocol").invalid(fmt.Sprintf("%d is not a version", version), "use 1 or 2")
		return
	}
	if handler("TCPForward").fail(err) {
		return
	}
	name := strings.TrimSpace(handler("TerminateTLS").text())
	if name == "" && !handler("TerminateTLS").absent() {
		handler("TerminateTLS").report(exposure.SettingIgnored, "TLS is not ended here, because "+eatenMessage, eatenCure)
	}
	listener := exposure.Forward(entry.origin(), exposure.TCP, port, s.pools.Add(endpoint), proxy)
	stream := &listener.Streams[0]
	stream.Reach, stream.Publishable = s.reach(port), s.switchable[port]
	if name != "" {
		host, _, err := parseHostPort(plainHostPort(name) + ":1")
		if handler("TerminateTLS").fail(err) {
			return
		}
		s.certify(host, entry)
		listener.Kind, stream.TerminateTLS = exposure.KindTLS, true
	}
	s.part.Listeners = append(s.part.Listeners, listener)
}
