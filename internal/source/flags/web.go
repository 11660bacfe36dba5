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
		backend, err := parseBackend(rest, pools)
		if err != nil {
			return fmt.Errorf("%s: %w", origin, err)
		}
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

func parseBackend(text string, pools *exposure.Pools) (exposure.Backend, error) {
	if exposure.IsSocket(text) {
		endpoint, err := exposure.ParseSocket(text)
		return exposure.Backend{Pool: pools.Add(endpoint), Scheme: exposure.HTTP}, err
	}
	u, err := exposure.ParseBackendURL(text, "http", "h2c", "https")
	if err != nil {
		return exposure.Backend{}, err
	}
	if strings.Trim(u.URL.Path, "/")+u.URL.RawQuery+u.URL.Fragment != "" {
		return exposure.Backend{}, fmt.Errorf("%q has a path or query; leave it out, since each request keeps its own", text)
	}
	endpoint, err := exposure.ParseEndpoint(u.HostPort)
	return u.Backend(pools.Add(endpoint)), err
}
