// Package match finds the rule for a request, and the ways in which its path can be read. It is pure.
package match

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Rule is what a Router returns: one of those that it was given.
type Rule = exposure.PlannedRule

// Router finds the rule for a host and path. Its cost follows the depth of the
// path, not the number of rules.
type Router struct {
	hosts map[string]*hostRules
	// wildcards is keyed by what follows the star, so a lookup builds no string.
	wildcards map[string]*hostRules
	anyHost   *hostRules
}

type hostRules struct {
	exact, prefixes map[string]*Rule
	longestPrefix   int
	// byLength is set only for a host that has patterns. It has those and the prefixes, longest first, as nginx tries them.
	byLength []pathRule
	fallback *Rule
	owners   exposure.Owners
}

// NewRouter takes the owners of all the site's hosts, including those with no rule on this port.
func NewRouter(rules []Rule, owners map[string]exposure.Owners, patterns Patterns) *Router {
	r := &Router{hosts: map[string]*hostRules{}, wildcards: map[string]*hostRules{}}
	for host, objects := range owners {
		r.entry(host).owners = objects
	}
	for i := range rules {
		rule := &rules[i]
		h := r.entry(rule.Host)
		if rule.Match.First {
			h.byLength = append(h.byLength, pathRule{Rule: rule})
			continue
		}
		switch rule.Match.Kind {
		case exposure.Exact:
			h.exact[rule.Match.Path] = rule
		case exposure.Prefix:
			h.prefixes[strings.TrimSuffix(rule.Match.Path, "/")] = rule
			h.longestPrefix = max(h.longestPrefix, len(rule.Match.Path))
		case exposure.Pattern:
			h.byLength = append(h.byLength, pathRule{rule, patterns(rule.Match.Path)})
		case exposure.Default:
			h.fallback = rule
		}
	}
	for _, table := range []map[string]*hostRules{r.hosts, r.wildcards} {
		for _, h := range table {
			h.sortByLength()
		}
	}
	r.anyHost = r.hosts[""]
	return r
}

// Patterns compiles one that a source has checked.
type Patterns func(string) *regexp.Regexp

// pathRule has no pattern if it is a prefix.
type pathRule struct {
	*Rule
	pattern *regexp.Regexp
}

// rank is higher for a rule that is tried earlier.
func rank(m exposure.Match) int {
	if m.First {
		return math.MaxInt32
	}
	return len(strings.TrimPrefix(m.Path, exposure.NginxAnchor))
}

// takes ignores case, as nginx does on such a host. There a path is also the start of any longer
// word, so a policy on /admin covers /admin.php.
func (r pathRule) takes(path string) bool {
	if r.pattern != nil {
		return r.pattern.MatchString(path)
	}
	path, prefix := strings.ToLower(path), strings.ToLower(r.Match.Path)
	if r.Policy != nil && !r.Match.First {
		return strings.HasPrefix(path, prefix)
	}
	return exposure.UnderPrefix(path, prefix)
}

func (h *hostRules) sortByLength() {
	if h.byLength == nil {
		return
	}
	for _, prefix := range slices.Sorted(maps.Keys(h.prefixes)) {
		h.byLength = append(h.byLength, pathRule{Rule: h.prefixes[prefix]})
	}
	for _, path := range slices.Sorted(maps.Keys(h.exact)) {
		if h.exact[path].Policy != nil {
			h.byLength = append(h.byLength, pathRule{Rule: h.exact[path]})
		}
	}
	slices.SortStableFunc(h.byLength, func(a, b pathRule) int { return rank(b.Match) - rank(a.Match) })
}

func (r *Router) entry(host string) *hostRules {
	table, key := r.hosts, host
	if suffix, ok := strings.CutPrefix(key, "*"); ok {
		table, key = r.wildcards, suffix
	}
	if table[key] == nil {
		table[key] = &hostRules{exact: map[string]*Rule{}, prefixes: map[string]*Rule{}}
	}
	return table[key]
}

// Find prefers the host itself to a wildcard, and that to any host. Within each
// it prefers an exact path, then the longest prefix. Defaults come next.
//
// For a host that objects name, only their rules count so far. What they leave goes to
// another object's wildcard, but never to a rule that another wrote with no host.
func (r *Router) Find(host, path string) *Rule {
	own := r.hosts[host]
	var wildcard *hostRules
	if dot := strings.IndexByte(host, '.'); dot > 0 {
		wildcard = r.wildcards[host[dot:]]
	}
	var owners exposure.Owners
	if own != nil && own.owners != nil {
		owners = own.owners
	} else if wildcard != nil {
		owners = wildcard.owners
	}
	isOwners := func(rule *Rule) bool {
		if rule.Host == "" {
			return owners.AdmitHostless(rule.Origin.Object)
		}
		return owners == nil || rule.Host == host || slices.Contains(owners, rule.Origin.Object)
	}
	var fallback *Rule
	for _, h := range [...]*hostRules{own, wildcard, r.anyHost} {
		if h == nil {
			continue
		}
		if rule := h.find(path, isOwners); rule != nil {
			return rule
		}
		if fallback == nil && h.fallback != nil && isOwners(h.fallback) {
			fallback = h.fallback
		}
	}
	if fallback != nil || wildcard == nil {
		return fallback
	}
	return wildcard.find(path, func(rule *Rule) bool { return !rule.Implied })
}

// HasNothingBelow reports whether no rule that could apply to host is for a longer path under prefix.
func (r *Router) HasNothingBelow(host, prefix string) bool {
	for _, h := range [...]*hostRules{r.hosts[host], r.wildcards[strings.TrimPrefix(exposure.Wildcard(host), "*")], r.anyHost} {
		if h == nil {
			continue
		} else if h.byLength != nil {
			return false
		}
		for _, rules := range [...]map[string]*Rule{h.exact, h.prefixes} {
			for _, rule := range rules {
				if rule.Match.Path != prefix && exposure.UnderPrefix(rule.Match.Path, prefix) {
					return false
				}
			}
		}
	}
	return true
}

func (h *hostRules) find(path string, counts func(*Rule) bool) *Rule {
	if rule := h.exact[path]; rule != nil && counts(rule) {
		return rule
	}
	for _, rule := range h.byLength {
		if rule.takes(path) && counts(rule.Rule) {
			return rule.Rule
		}
	}
	end := len(path)
	if end > h.longestPrefix {
		end = strings.LastIndexByte(path[:h.longestPrefix+1], '/')
	}
	for ; end >= 0; end = strings.LastIndexByte(path[:end], '/') {
		if rule := h.prefixes[path[:end]]; rule != nil && counts(rule) {
			return rule
		}
	}
	return nil
}
