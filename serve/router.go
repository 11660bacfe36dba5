package serve

import (
	"net/netip"
	"slices"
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
	owners          exposure.Owners
}

// newRouter takes the owners of all the site's hosts, including those with no rule on this port.
func newRouter(routes []*route, owners map[string]exposure.Owners) *router {
	r := &router{hosts: map[string]*hostRoutes{}, wildcards: map[string]*hostRoutes{}}
	for host, objects := range owners {
		r.entry(host).owners = objects
	}
	for _, rt := range routes {
		h := r.entry(rt.Host)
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

func (r *router) entry(host string) *hostRoutes {
	table, key := r.hosts, host
	if suffix, ok := strings.CutPrefix(key, "*"); ok {
		table, key = r.wildcards, suffix
	}
	if table[key] == nil {
		table[key] = &hostRoutes{exact: map[string]*route{}, prefixes: map[string]*route{}}
	}
	return table[key]
}

// find prefers the host itself to a wildcard, and that to any host. Within each
// it prefers an exact path, then the longest prefix. Defaults come next.
//
// For a host that objects name, only their rules count so far. What they leave goes to
// another object's wildcard, but never to a rule that another wrote with no host.
func (r *router) find(host, path string) *route {
	own := r.hosts[host]
	var wildcard *hostRoutes
	if dot := strings.IndexByte(host, '.'); dot > 0 {
		wildcard = r.wildcards[host[dot:]]
	}
	var owners exposure.Owners
	if own != nil && own.owners != nil {
		owners = own.owners
	} else if wildcard != nil {
		owners = wildcard.owners
	}
	isOwners := func(rt *route) bool {
		if rt.Host == "" {
			return owners.AdmitHostless(rt.Origin.Object)
		}
		return owners == nil || rt.Host == host || slices.Contains(owners, rt.Origin.Object)
	}
	var fallback *route
	for _, h := range [...]*hostRoutes{own, wildcard, r.anyHost} {
		if h == nil {
			continue
		}
		if rt := h.find(path, isOwners); rt != nil {
			return rt
		}
		if fallback == nil && h.fallback != nil && isOwners(h.fallback) {
			fallback = h.fallback
		}
	}
	if fallback != nil || wildcard == nil {
		return fallback
	}
	return wildcard.find(path, func(rt *route) bool { return !rt.Implied })
}

func (h *hostRoutes) find(path string, counts func(*route) bool) *route {
	if rt := h.exact[path]; rt != nil && counts(rt) {
		return rt
	}
	end := len(path)
	if end > h.longestPrefix {
		end = strings.LastIndexByte(path[:h.longestPrefix+1], '/')
	}
	for ; end >= 0; end = strings.LastIndexByte(path[:end], '/') {
		if rt := h.prefixes[path[:end]]; rt != nil && counts(rt) {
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
