package match

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// GatewayRouter finds the rule for a request among those of one listener of a Gateway.
type GatewayRouter struct {
	// These hold rules in order of precedence. A wildcard host is keyed by what follows its star.
	exact, prefixes map[hostPath][]gatewayRule
	patterns        map[string][]gatewayRule
	longestPrefix   int
}

type hostPath struct{ host, path string }

type gatewayRule struct {
	*Rule
	// path is nil unless that is a pattern.
	path *regexp.Regexp
	when Conditions
}

// NewGatewayRouter takes rules oldest first.
func NewGatewayRouter(rules []Rule, patterns Patterns) *GatewayRouter {
	r := &GatewayRouter{exact: map[hostPath][]gatewayRule{}, prefixes: map[hostPath][]gatewayRule{}, patterns: map[string][]gatewayRule{}}
	all := make([]gatewayRule, len(rules))
	for i := range rules {
		all[i] = gatewayRule{Rule: &rules[i], when: NewConditions(rules[i].When, patterns)}
	}
	slices.SortStableFunc(all, func(a, b gatewayRule) int {
		more := func(part exposure.Part) int { return b.count(part) - a.count(part) }
		return cmp.Or(rank(b.Match)-rank(a.Match), more(exposure.InMethod), more(exposure.InHeader), more(exposure.InQuery))
	})
	for _, rule := range all {
		key := hostPath{strings.TrimPrefix(rule.Host, "*"), rule.Match.Path}
		switch rule.Match.Kind {
		case exposure.Exact:
			r.exact[key] = append(r.exact[key], rule)
		case exposure.Pattern:
			rule.path = patterns(key.path)
			r.patterns[key.host] = append(r.patterns[key.host], rule)
		default:
			key.path = strings.TrimSuffix(key.path, "/")
			r.prefixes[key] = append(r.prefixes[key], rule)
			r.longestPrefix = max(r.longestPrefix, len(key.path))
		}
	}
	return r
}

func (r gatewayRule) count(part exposure.Part) (n int) {
	for _, c := range r.When {
		if c.Part == part {
			n++
		}
	}
	return n
}

// Find prefers the narrowest host. Within that it prefers an exact path, then a pattern, then the longest prefix.
func (r *GatewayRouter) Find(host, path string, request *Request) *Rule {
	for {
		if rule := r.findAt(host, path, request); rule != nil || host == "" {
			return rule
		}
		if dot := strings.IndexByte(host[1:], '.'); dot >= 0 {
			host = host[1+dot:]
		} else {
			host = ""
		}
	}
}

func (r *GatewayRouter) findAt(host, path string, request *Request) *Rule {
	rule := cmp.Or(first(r.exact[hostPath{host, path}], path, request), first(r.patterns[host], path, request))
	end := len(path)
	if end > r.longestPrefix {
		end = strings.LastIndexByte(path[:r.longestPrefix+1], '/')
	}
	for ; rule == nil && end >= 0; end = strings.LastIndexByte(path[:end], '/') {
		rule = first(r.prefixes[hostPath{host, path[:end]}], path, request)
	}
	return rule
}

func first(rules []gatewayRule, path string, request *Request) *Rule {
	for _, rule := range rules {
		if (rule.path == nil || rule.path.MatchString(path)) && rule.when.Hold(request) {
			return rule.Rule
		}
	}
	return nil
}
