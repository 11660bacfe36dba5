package flags

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// addRules adds what --http and --https expose.
func (f Expose) addRules(site *exposure.Site, pools *exposure.Pools, hasCertificates bool) error {
	caps, err := exposure.ParseAppCaps(strings.Join(f.AcceptAppCaps, ","))
	if err != nil {
		return fmt.Errorf("--accept-app-caps: %w", err)
	}
	for i, text := range slices.Concat(f.HTTP, f.HTTPS) {
		secure, kind := i >= len(f.HTTP), exposure.KindHTTP
		if secure {
			kind = exposure.KindHTTPS
		}
		port, rest, err := cutPort("--"+string(kind), text, "PORT=URL", "80=http://10.0.0.7:8080")
		if err != nil {
			return err
		}
		origin := exposure.Origin{Field: fmt.Sprintf("--%s %d", kind, port)}
		backend, endpoint, err := ParseBackend(rest)
		if err != nil {
			return fmt.Errorf("%s: %w", origin, err)
		}
		backend.Pool = pools.Add(endpoint)
		rule := exposure.Rule{
			Origin: origin, Match: exposure.Match{Kind: exposure.Prefix, Path: "/"},
			Filters: exposure.Filters{AppCaps: caps}, Action: exposure.ProxyTo(backend),
		}
		if secure {
			site.Certificates = append(site.Certificates, exposure.Certificate{Origin: origin, Host: exposure.NodeHost, Implied: hasCertificates && !f.Funnel})
		}
		if secure && f.Funnel {
			if port != 443 && port != 8443 && port != 10000 {
				return fmt.Errorf("--funnel: port %d cannot be published; use 443, 8443 or 10000", port)
			}
			rule.Reach.Funnel = []string{"/"}
		}
		site.Listeners = append(site.Listeners, exposure.Listener{Port: port, Kind: kind, Rules: []exposure.Rule{rule}})
	}
	return nil
}

// ParseBackend reads a URL or unix:PATH. The Backend has no Pool yet.
func ParseBackend(text string) (exposure.Backend, exposure.Endpoint, error) {
	if exposure.IsSocket(text) {
		endpoint, err := exposure.ParseSocket(text)
		return exposure.Backend{Scheme: exposure.HTTP}, endpoint, err
	}
	u, err := exposure.ParseBackendURL(text, "http", "h2c", "https")
	if err != nil {
		return exposure.Backend{}, exposure.Endpoint{}, err
	}
	if strings.Trim(u.URL.Path, "/")+u.URL.RawQuery+u.URL.Fragment != "" {
		return exposure.Backend{}, exposure.Endpoint{}, exposure.Mistakef("%q has a path or query", text).Cure("leave it out, since each request keeps its own")
	}
	endpoint, err := exposure.ParseEndpoint(u.HostPort)
	return u.Backend(""), endpoint, err
}
