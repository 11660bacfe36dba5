// Package match finds the rule for a request, and the ways in which its path can be read. It is pure.
package match

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"sort"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Rule is what a Router returns: one of those that it was given.
type Rule = exposure.PlannedRule

// Patterns compiles one that a source has checked.
type Patterns func(string) *regexp.Regexp

// Router finds the rule for a request among those of one virtual host. Its cost follows
// the depth of the path, not the number of rules.
type Router struct {
	hosts map[string]*hostRules
	// wildcards is keyed by what follows the star, so a lookup builds no string.
	wildcards map[string]*hostRules
	anyHost   *hostRules
	// manyLabels is set if some rule's wildcard covers names of any depth.
	manyLabels bool
}

// hostRules are those for one host or wildcard. Each list is in order of precedence.
type hostRules struct {
	exact, prefixes map[string][]candidate
	longestPrefix   int
	// scanned are tried one by one, after the exact paths and before the prefixes.
	scanned  []candidate
	fallback *Rule
	owners   exposure.Owners
}

// candidate is a rule that is ready for requests. It has no pattern unless its path is one.
type candidate struct {
	*Rule
	pattern *regexp.Regexp
	when    Conditions
}

// NewRouter takes rules oldest first, and the owners of hosts, including those that have no rule here.
func NewRouter(rules []Rule, owners map[string]exposure.Owners, patterns Patterns) *Router {
	r := &Router{hosts: map[string]*hostRules{}, wildcards: map[string]*hostRules{}}
	for host, objects := range owners {
		r.entry(host).owners = objects
	}
	all := make([]candidate, len(rules))
	for i := range rules {
		all[i] = candidate{Rule: &rules[i], when: NewConditions(rules[i].When, patterns)}
		if rules[i].Match.Kind == exposure.Pattern {
			all[i].pattern = patterns(rules[i].Match.Path)
		}
		r.entry(rules[i].Host).add(all[i : i+1 : i+1])
		r.manyLabels = r.manyLabels || rules[i].ManyLabels && strings.HasPrefix(rules[i].Host, "*")
	}
	for _, table := range []map[string]*hostRules{r.hosts, r.wildcards} {
		for _, h := range table {
			h.followNginx()
			slices.SortStableFunc(h.scanned, compare)
		}
	}
	r.anyHost = r.hosts[""]
	return r
}

func (r *Router) entry(host string) *hostRules {
	table, key := r.hosts, host
	if suffix, ok := strings.CutPrefix(key, "*"); ok {
		table, key = r.wildcards, suffix
	}
	if table[key] == nil {
		table[key] = &hostRules{exact: map[string][]candidate{}, prefixes: map[string][]candidate{}}
	}
	return table[key]
}

// compare puts the longer path first, and then the higher priority. Among an Ingress's, nginx then goes by reverse byte order.
func compare(a, b candidate) int {
	if a.Match.First || b.Match.First {
		return cmp.Or(isFirst(b)-isFirst(a), cmp.Compare(b.Priority, a.Priority))
	}
	first, second := a.written(), b.written()
	order := cmp.Or(cmp.Compare(len(second), len(first)), cmp.Compare(b.Priority, a.Priority))
	if order != 0 || a.ManyLabels || b.ManyLabels {
		return order
	}
	return strings.Compare(second, first)
}

func isFirst(c candidate) int {
	if c.Match.First {
		return 1
	}
	return 0
}

// written returns the path as its author wrote it.
func (c candidate) written() string {
	if c.EndsInSlash {
		return c.Match.Path + "/"
	}
	return strings.TrimPrefix(c.Match.Path, exposure.NginxAnchor)
}

// add takes a list of one, which it keeps as it is for a path that has no other rule.
func (h *hostRules) add(one []candidate) {
	switch m := one[0].Match; {
	case m.First, m.Kind == exposure.Pattern:
		h.scanned = append(h.scanned, one...)
	case m.Kind == exposure.Exact:
		h.exact[m.Path] = byPriority(h.exact[m.Path], one)
	case m.Kind == exposure.Prefix:
		key := strings.TrimSuffix(m.Path, "/")
		h.prefixes[key] = byPriority(h.prefixes[key], one)
		h.longestPrefix = max(h.longestPrefix, len(m.Path))
	default:
		h.fallback = one[0].Rule
	}
}

// byPriority puts one behind those of all whose priority is no lower.
func byPriority(all, one []candidate) []candidate {
	if all == nil {
		return one
	}
	at := sort.Search(len(all), func(i int) bool { return all[i].Priority < one[0].Priority })
	return slices.Insert(all, at, one...)
}

// followNginx scans the prefixes and the restricted exact paths too, longest first, as nginx does on
// a host that has one of its patterns. A prefix that stands in for such a pattern counts as one.
func (h *hostRules) followNginx() {
	isNginx := func(c candidate) bool {
		return c.pattern == nil || strings.HasPrefix(c.Match.Path, exposure.NginxAnchor)
	}
	if !slices.ContainsFunc(h.scanned, isNginx) {
		return
	}
	for _, prefix := range slices.Sorted(maps.Keys(h.prefixes)) {
		h.scanned = append(h.scanned, h.prefixes[prefix]...)
	}
	for _, path := range slices.Sorted(maps.Keys(h.exact)) {
		if c := h.exact[path][0]; c.Policy != nil {
			h.scanned = append(h.scanned, c)
		}
	}
}

// takes reports whether a scanned rule is for a path. It ignores case, as nginx does. There a
// path is also the start of any longer word, so a policy on /admin covers /admin.php.
func (c *candidate) takes(path string) bool {
	if c.pattern != nil {
		return c.pattern.MatchString(path)
	}
	path, prefix := strings.ToLower(path), strings.ToLower(c.Match.Path)
	if c.Policy != nil && !c.Match.First {
		return strings.HasPrefix(path, prefix)
	}
	return exposure.UnderPrefix(path, prefix)
}

// Find prefers the host itself, then the narrowest wildcard, then any host. Within each it prefers
// an exact path, then a pattern, then the longest prefix. Defaults come next. The request may be nil
// if no rule has conditions.
//
// For a host that objects name, only their rules count so far. What they leave goes to
// another object's wildcard, but never to a rule that another wrote with no host.
func (r *Router) Find(host, path string, request *Request) *Rule {
	own := r.hosts[host]
	var domain string
	var wildcard *hostRules
	if len(r.wildcards) > 0 {
		domain = exposure.DomainOf(host)
		wildcard = r.wildcards[domain]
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
	if rule := own.find(path, request, isOwners); rule != nil {
		return rule
	}
	if rule := wildcard.find(path, request, isOwners); rule != nil {
		return rule
	}
	for r.manyLabels && domain != "" {
		domain = exposure.DomainOf(domain)
		if rule := r.wildcards[domain].find(path, request, coversManyLabels); rule != nil {
			return rule
		}
	}
	if rule := r.anyHost.find(path, request, isOwners); rule != nil {
		return rule
	}
	for _, h := range [...]*hostRules{own, wildcard, r.anyHost} {
		if h != nil && h.fallback != nil && isOwners(h.fallback) {
			return h.fallback
		}
	}
	return wildcard.find(path, request, func(rule *Rule) bool { return !rule.Implied })
}

func coversManyLabels(rule *Rule) bool { return rule.ManyLabels }

// find returns the best of the rules that count. A nil h has none.
func (h *hostRules) find(path string, request *Request, counts func(*Rule) bool) *Rule {
	if h == nil {
		return nil
	}
	if rule := first(h.exact[path], request, counts); rule != nil {
		return rule
	}
	for i := range h.scanned {
		if c := &h.scanned[i]; c.takes(path) && counts(c.Rule) && c.when.Hold(request) {
			return c.Rule
		}
	}
	end := len(path)
	if end > h.longestPrefix {
		end = strings.LastIndexByte(path[:h.longestPrefix+1], '/')
	}
	for ; end >= 0; end = strings.LastIndexByte(path[:end], '/') {
		if rule := first(h.prefixes[path[:end]], request, counts); rule != nil {
			return rule
		}
	}
	return nil
}

func first(all []candidate, request *Request, counts func(*Rule) bool) *Rule {
	for i := range all {
		if c := &all[i]; counts(c.Rule) && (c.when == nil || c.when.Hold(request)) {
			return c.Rule
		}
	}
	return nil
}

// HasNothingBelow reports whether no rule that could apply to host is for a longer path under prefix.
func (r *Router) HasNothingBelow(host, prefix string) bool {
	domain := exposure.DomainOf(host)
	tables := []*hostRules{r.hosts[host], r.wildcards[domain], r.anyHost}
	for r.manyLabels && domain != "" {
		domain = exposure.DomainOf(domain)
		tables = append(tables, r.wildcards[domain])
	}
	return !slices.ContainsFunc(tables, func(h *hostRules) bool { return h != nil && h.mayHaveBelow(prefix) })
}

func (h *hostRules) mayHaveBelow(prefix string) bool {
	for _, table := range [...]map[string][]candidate{h.exact, h.prefixes} {
		for _, all := range table {
			if path := all[0].Match.Path; path != prefix && exposure.UnderPrefix(path, prefix) {
				return true
			}
		}
	}
	return h.scanned != nil
}
