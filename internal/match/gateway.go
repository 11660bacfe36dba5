package match

import (
	"cmp"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Request is what a Condition looks at.
type Request struct {
	Method string
	Header http.Header
	Query  url.Values
}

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
	// path is nil unless that is a pattern, and so is each of values.
	path   *regexp.Regexp
	values []*regexp.Regexp
}

// NewGatewayRouter takes rules oldest first.
func NewGatewayRouter(rules []Rule, patterns Patterns) *GatewayRouter {
	r := &GatewayRouter{exact: map[hostPath][]gatewayRule{}, prefixes: map[hostPath][]gatewayRule{}, patterns: map[string][]gatewayRule{}}
	all := make([]gatewayRule, len(rules))
	for i := range rules {
		all[i] = gatewayRule{Rule: &rules[i], values: make([]*regexp.Regexp, len(rules[i].When))}
		for j, c := range rules[i].When {
			if c.IsPattern {
				all[i].values[j] = patterns(c.Value)
			}
		}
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
		if (rule.path == nil || rule.path.MatchString(path)) && rule.holds(request) {
			return rule.Rule
		}
	}
	return nil
}

func (r gatewayRule) holds(request *Request) bool {
	for i, c := range r.When {
		value, has := request.Method, true
		switch c.Part {
		case exposure.InHeader:
			value, has = strings.Join(request.Header[c.Name], ","), len(request.Header[c.Name]) > 0
		case exposure.InQuery:
			value, has = request.Query.Get(c.Name), request.Query.Has(c.Name)
		case exposure.InMethod:
		}
		if !has || c.IsPattern && !r.values[i].MatchString(value) || !c.IsPattern && value != c.Value {
			return false
		}
	}
	return true
}
