package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// addRules adds what --http and --https expose.
func (f *exposeFlags) addRules(spec *exposure.Spec) error {
	caps, err := exposure.ParseAppCaps(strings.Join(f.AcceptAppCaps, ","))
	switch {
	case err != nil:
		return usagef("--accept-app-caps: %w", err)
	case len(caps) > 0 && len(f.HTTP)+len(f.HTTPS) == 0:
		return usagef("--accept-app-caps has no backend to apply to; add --http or --https, or in a manifest use the annotation")
	case f.Funnel && len(f.HTTPS) == 0:
		return usagef("--funnel has nothing to publish; add --https 443=URL, or in a manifest use the annotation")
	}
	for i, text := range slices.Concat(f.HTTP, f.HTTPS) {
		rule := exposure.Rule{TLS: i >= len(f.HTTP), Match: exposure.Prefix, Path: "/", AppCaps: caps}
		flag := "--http"
		if rule.TLS {
			flag = "--https"
		}
		port, rest, err := cutPort(flag, text, "PORT=URL", "80=http://10.0.0.7:8080")
		if err != nil {
			return err
		}
		rule.Port, rule.Origin = port, exposure.Origin{Field: fmt.Sprintf("%s %d", flag, port)}
		if rule.Upstream, err = parseUpstream(rest); err != nil {
			return usagef("%s: %w", rule.Origin, err)
		}
		if rule.TLS {
			spec.Certificates = append(spec.Certificates, exposure.Certificate{Origin: rule.Origin, Host: exposure.NodeHost})
		}
		if rule.TLS && f.Funnel {
			if port != 443 && port != 8443 && port != 10000 {
				return usagef("--funnel: port %d cannot be published; use 443, 8443 or 10000", port)
			}
			rule.Funnel = []string{"/"}
		}
		spec.Rules = append(spec.Rules, rule)
	}
	return nil
}

func parseUpstream(text string) (exposure.Upstream, error) {
	u, err := url.Parse(text)
	if err == nil && u.User != nil {
		return exposure.Upstream{}, errors.New("the URL holds a user name; leave it out")
	} else if err != nil || u.Host == "" {
		return exposure.Upstream{}, fmt.Errorf("%q is not a URL; write one such as http://10.0.0.7:8080", text)
	}
	upstream, port := exposure.Upstream{Scheme: exposure.Scheme(u.Scheme)}, "80"
	switch upstream.Scheme {
	case exposure.HTTP, exposure.H2C:
	case exposure.HTTPS, "https+insecure":
		upstream.Scheme, upstream.ServerName, port = exposure.HTTPS, u.Hostname(), "443"
	default:
		return upstream, fmt.Errorf("%q has an unknown scheme; use http, h2c or https", text)
	}
	if strings.Trim(u.Path, "/")+u.RawQuery+u.Fragment != "" {
		return upstream, fmt.Errorf("%q has a path or query; leave it out, since each request keeps its own", text)
	}
	target, err := exposure.ParseEndpoint(net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)))
	upstream.Backend = exposure.Backend{target}
	return upstream, err
}
