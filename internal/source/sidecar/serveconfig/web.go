package serveconfig

import (
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// web adds the handlers of one host and port.
func (s *site) web(host string, port uint16, secure bool, entry value) {
	listener, base := exposure.Listener{Port: port, Kind: exposure.KindHTTP}, exposure.Rule{Host: host}
	if secure {
		s.certify(host, entry)
		listener.Kind, base.Reach = exposure.KindHTTPS, s.reach(port)
	}
	// There the address or the certificate has named the site, and stock ignores the Host.
	if s.service || secure && host == exposure.NodeHost {
		base.Host = ""
	}
	mounts := map[string]bool{}
	for mount, handler := range entry.fields("Handlers")("Handlers").members(func(key string) string { return key }) {
		prefix, err := exposure.ParseRulePath(strings.ReplaceAll(mount, "%", "%25"), exposure.Prefix)
		if handler.fail(err) {
			continue
		}
		r := base
		r.Origin, r.Match, r.Filters.Mount.From = handler.origin(), exposure.Match{Kind: exposure.Prefix, Path: prefix}, mount
		mounts[mount] = true
		listener.Rules = append(listener.Rules, s.withHandler(r, handler))
	}
	for i, r := range listener.Rules {
		if mounts[r.Filters.Mount.From+"/"] { // that one takes all that lies below
			listener.Rules[i].Match.Kind = exposure.Exact
		}
	}
	if len(listener.Rules) > 0 {
		s.part.Listeners = append(s.part.Listeners, listener)
	}
}

// withHandler leaves a faulty one without a backend, so that it answers 503 and its
// requests do not fall through to a wider one.
func (s *site) withHandler(r exposure.Rule, entry value) exposure.Rule {
	r.Action = exposure.Proxy{}
	handler := entry.fields("Proxy", "Path", "Text", "Redirect", "AcceptAppCaps")
	for _, item := range handler("AcceptAppCaps").items() {
		if caps, err := exposure.ParseAppCaps(item.text()); !item.fail(err) {
			r.Filters.AppCaps = append(r.Filters.AppCaps, caps...)
		}
	}
	word := func(name string) string { return strings.TrimSpace(handler(name).text()) }
	switch text, redirect, file, proxy := handler("Text").text(), word("Redirect"), word("Path"), word("Proxy"); {
	case text != "":
		r.Action = exposure.Respond{Text: text}
	case redirect != "":
		action := parseRedirect(redirect)
		r.Action = action
		if u, err := url.Parse(action.Location.Sample()); err == nil && strings.HasPrefix(u.Scheme, "http") && u.Hostname() == "" {
			handler("Redirect").report(exposure.SettingIgnored, eatenMessage+" or ${HOST}", eatenCure)
		}
	case file != "" && !path.IsAbs(file):
		handler("Path").invalid(fmt.Sprintf("%q is not an absolute path", file), "start it with /")
	case file != "":
		r.Action = exposure.Files{Root: file, Mount: r.Filters.Mount.From}
	case proxy != "":
		handler("Proxy").fail(s.proxy(&r, proxy))
	default:
		entry.invalid("the handler has nothing to do", "set Proxy, Path, Text or Redirect")
	}
	return r
}

// parseRedirect reads URL or CODE:URL.
func parseRedirect(text string) exposure.Redirect {
	prefix, rest, _ := strings.Cut(text, ":")
	if code, err := strconv.Atoi(prefix); err == nil && code/100 == 3 && len(prefix) == 3 {
		return exposure.Redirect{Location: withVariables(rest), Code: code}
	}
	return exposure.Redirect{Location: withVariables(text), Code: http.StatusFound}
}

// withVariables reads the two that a serve config has.
func withVariables(text string) exposure.Template {
	host, uri := exposure.VariableHostHeader.Template(), exposure.VariableURI.Template()
	return exposure.Template(strings.NewReplacer("${HOST}", string(host), "${REQUEST_URI}", string(uri)).Replace(text))
}

// proxy leads r to a URL, HOST:PORT, or a port of 127.0.0.1.
func (s *site) proxy(r *exposure.Rule, text string) error {
	if exposure.IsSocket(text) {
		endpoint, err := exposure.ParseSocket(text)
		if err == nil {
			r.Action = exposure.ProxyTo(exposure.Backend{Pool: s.pools.Add(endpoint), Scheme: exposure.HTTP})
		}
		return err
	} else if strings.Trim(text, "0123456789") == "" {
		text = "http://127.0.0.1:" + text
	} else if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := exposure.ParseBackendURL(text, "http", "https", "https+insecure")
	if err != nil {
		return err
	}
	endpoint, err := parseEndpoint(u.HostPort)
	if err != nil {
		return err
	}
	backend := u.Backend(s.pools.Add(endpoint))
	backend.TLS.Public = u.Scheme == exposure.HTTPS && !u.Insecure
	r.Action = exposure.ProxyTo(backend)
	r.Filters.Mount.To, r.Filters.Mount.Query = u.URL.EscapedPath(), u.URL.RawQuery
	return nil
}

// parseEndpoint takes the unspecified address for this host, as a dial does.
func parseEndpoint(text string) (exposure.Endpoint, error) {
	if exposure.IsSocket(text) {
		return exposure.ParseSocket(text)
	}
	if host, port, err := net.SplitHostPort(text); err == nil && (host == "" || net.ParseIP(host).IsUnspecified()) {
		text = net.JoinHostPort("127.0.0.1", port)
	}
	return exposure.ParseEndpoint(text)
}
