package serveconfig

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var errUnixSocket = errors.New("a Unix socket cannot be a backend; have the program listen on a port of 127.0.0.1")

// web adds the handlers of one host and port.
func (s *site) web(base exposure.Rule, entry value) {
	if base.TLS {
		s.certify(base.Host, entry)
		base.Funnel, base.FunnelHosts = s.published(base.Port), s.funnel[base.Port]
	}
	// There the address or the certificate has named the site, and stock ignores the Host.
	if s.service || base.TLS && base.Host == exposure.NodeHost {
		base.Host = ""
	}
	first, mounts := len(s.part.Rules), map[string]bool{}
	for mount, handler := range entry.fields("Handlers")("Handlers").members(func(key string) string { return key }) {
		r := base
		r.Origin, r.Match, r.Mount = handler.origin(), exposure.Prefix, mount
		var err error
		if r.Path, err = exposure.ParseRulePath(strings.ReplaceAll(mount, "%", "%25"), exposure.Prefix); !handler.fail(err) {
			mounts[mount] = true
			s.part.Rules = append(s.part.Rules, withHandler(r, handler))
		}
	}
	for i, r := range s.part.Rules[first:] {
		if mounts[r.Mount+"/"] { // that one takes all that lies below
			s.part.Rules[first+i].Match = exposure.Exact
		}
	}
}

// withHandler leaves a faulty one without a backend, so that it answers 503 and its
// requests do not fall through to a wider one.
func withHandler(r exposure.Rule, entry value) exposure.Rule {
	handler := entry.fields("Proxy", "Path", "Text", "Redirect", "AcceptAppCaps")
	for _, item := range handler("AcceptAppCaps").items() {
		if caps, err := exposure.ParseAppCaps(item.text()); !item.fail(err) {
			r.AppCaps = append(r.AppCaps, caps...)
		}
	}
	word := func(name string) string { return strings.TrimSpace(handler(name).text()) }
	switch text, redirect, file, proxy := handler("Text").text(), word("Redirect"), word("Path"), word("Proxy"); {
	case text != "":
		r.Reply, r.Content = exposure.Text, text
	case redirect != "":
		r.Reply, r.Content, r.Code = exposure.Redirect, redirect, http.StatusFound
		prefix, rest, _ := strings.Cut(redirect, ":")
		if code, err := strconv.Atoi(prefix); err == nil && code/100 == 3 && len(prefix) == 3 {
			r.Content, r.Code = rest, code
		}
		if u, err := url.Parse(r.Content); err == nil && strings.HasPrefix(u.Scheme, "http") && u.Hostname() == "" {
			handler("Redirect").report(exposure.SettingIgnored, eatenMessage+" or ${HOST}", eatenCure)
		}
	case file != "" && !path.IsAbs(file):
		handler("Path").invalid(fmt.Sprintf("%q is not an absolute path", file), "start it with /")
	case file != "":
		r.Reply, r.Content = exposure.Static, file
	case proxy != "":
		if upstream, err := parseProxy(proxy); !handler("Proxy").fail(err) {
			r.Upstream = upstream
		}
	default:
		entry.invalid("the handler has nothing to do", "set Proxy, Path, Text or Redirect")
	}
	return r
}

// parseProxy reads a URL, HOST:PORT, or a port of 127.0.0.1.
func parseProxy(text string) (up exposure.Upstream, err error) {
	full := text
	if strings.HasPrefix(text, "unix:") {
		return up, errUnixSocket
	} else if strings.Trim(text, "0123456789") == "" {
		full = "http://127.0.0.1:" + text
	} else if !strings.Contains(text, "://") {
		full = "http://" + text
	}
	u, err := url.Parse(full)
	if strings.Contains(text, "@") && (err != nil || u.User != nil) {
		return up, errors.New("the URL holds a user name; leave it out")
	} else if err != nil || u.Host == "" {
		return up, fmt.Errorf("%q is not a URL; write one such as http://127.0.0.1:8080", text)
	}
	up, port := exposure.Upstream{Scheme: exposure.HTTP, Path: u.EscapedPath(), Query: u.RawQuery}, "80"
	switch u.Scheme {
	case "http":
	case "https", "https+insecure":
		up.Scheme, up.ServerName, up.Public, port = exposure.HTTPS, u.Hostname(), u.Scheme == "https", "443"
	default:
		return up, fmt.Errorf("%q has an unknown scheme; use http, https or https+insecure", text)
	}
	target, err := parseTarget(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)))
	up.Backend = exposure.Backend{target}
	return up, err
}

// parseTarget takes the unspecified address for this host, as a dial does.
func parseTarget(text string) (exposure.Endpoint, error) {
	if strings.HasPrefix(text, "unix:") {
		return exposure.Endpoint{}, errUnixSocket
	}
	if host, port, err := net.SplitHostPort(text); err == nil && (host == "" || net.ParseIP(host).IsUnspecified()) {
		text = net.JoinHostPort("127.0.0.1", port)
	}
	return exposure.ParseEndpoint(text)
}
