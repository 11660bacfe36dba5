package serve

import (
	"net/netip"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// router finds the rule for a host and path. Its cost follows the depth of the
// path, not the number of rules.
type router struct {
	hosts map[string]*hostRoutes
	// wildcards is keyed by what follows the star, so a lookup builds no string.
	wildcards map[string]*hostRoutes
	anyHost   *hostRoutes
}

type hostRoutes struct {
	exact, prefixes map[string]*route
	longestPrefix   int
	fallback        *route
}

func newRouter(routes []*route) *router {
	r := &router{hosts: map[string]*hostRoutes{}, wildcards: map[string]*hostRoutes{}}
	for _, rt := range routes {
		table, key := r.hosts, rt.Host
		if suffix, ok := strings.CutPrefix(key, "*"); ok {
			table, key = r.wildcards, suffix
		}
		h := table[key]
		if h == nil {
			h = &hostRoutes{exact: map[string]*route{}, prefixes: map[string]*route{}}
			table[key] = h
		}
		switch rt.Match {
		case exposure.Exact:
			h.exact[rt.Path] = rt
		case exposure.Prefix:
			h.prefixes[strings.TrimSuffix(rt.Path, "/")] = rt
			h.longestPrefix = max(h.longestPrefix, len(rt.Path))
		case exposure.Default:
			h.fallback = rt
		}
	}
	r.anyHost = r.hosts[""]
	return r
}

// find prefers the host itself to a wildcard, and that to any host. Within each
// it prefers an exact path, then the longest prefix. Defaults come last.
func (r *router) find(host, path string) *route {
	candidates := [...]*hostRoutes{r.hosts[host], nil, r.anyHost}
	if dot := strings.IndexByte(host, '.'); dot > 0 {
		candidates[1] = r.wildcards[host[dot:]]
	}
	var fallback *route
	for _, h := range candidates {
		if h == nil {
			continue
		}
		if rt := h.find(path); rt != nil {
			return rt
		}
		if fallback == nil {
			fallback = h.fallback
		}
	}
	return fallback
}

func (h *hostRoutes) find(path string) *route {
	if rt := h.exact[path]; rt != nil {
		return rt
	}
	end := len(path)
	if end > h.longestPrefix {
		end = strings.LastIndexByte(path[:h.longestPrefix+1], '/')
	}
	for ; end >= 0; end = strings.LastIndexByte(path[:end], '/') {
		if rt := h.prefixes[path[:end]]; rt != nil {
			return rt
		}
	}
	return nil
}

// hostName reduces a Host header to the name that rules are written for. It
// refuses what is not plainly a name or an address: a backend might read that as
// some other rule's host.
func hostName(header string) (name string, ok bool) {
	name = header
	if colon := strings.LastIndexByte(name, ':'); colon > strings.LastIndexByte(name, ']') {
		if strings.Trim(name[colon+1:], "0123456789") != "" {
			return "", false
		}
		name = name[:colon]
	}
	if strings.HasPrefix(name, "[") {
		addr, err := netip.ParseAddr(strings.TrimSuffix(name[1:], "]"))
		return "[" + addr.String() + "]", err == nil && addr.Is6() && addr.Zone() == "" && strings.HasSuffix(name, "]")
	}
	if name == "" {
		return "", header == ""
	}
	name = strings.TrimSuffix(name, ".")
	last := byte('.')
	for _, c := range []byte(name) {
		if c == '.' && last == '.' || c != '.' && c != '-' && c != '_' && !isAlphanumeric(c) {
			return "", false
		}
		last = c
	}
	return strings.ToLower(name), last != '.'
}

func isAlphanumeric(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
}
