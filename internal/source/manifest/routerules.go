package manifest

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// httpRules returns those of an HTTPRoute, or those that mean the same as a GRPCRoute's.
func httpRules(o *Object) (rules []gatewayv1.HTTPRouteRule) {
	grpc, isGRPC := o.Value.(*gatewayv1.GRPCRoute)
	if !isGRPC {
		rules = o.Value.(*gatewayv1.HTTPRoute).Spec.Rules
		if rules == nil {
			return make([]gatewayv1.HTTPRouteRule, 1) // as the API server fills it in
		}
		return rules
	}
	for _, written := range grpc.Spec.Rules {
		rule := gatewayv1.HTTPRouteRule{Filters: httpFilters(written.Filters), SessionPersistence: written.SessionPersistence}
		for _, b := range written.BackendRefs {
			rule.BackendRefs = append(rule.BackendRefs, gatewayv1.HTTPBackendRef{BackendRef: b.BackendRef, Filters: httpFilters(b.Filters)})
		}
		for _, m := range written.Matches {
			match := gatewayv1.HTTPRouteMatch{Path: methodPath(ptr.Deref(m.Method, gatewayv1.GRPCMethodMatch{}))}
			for _, h := range m.Headers {
				match.Headers = append(match.Headers, gatewayv1.HTTPHeaderMatch{Type: (*gatewayv1.HeaderMatchType)(h.Type), Name: gatewayv1.HTTPHeaderName(h.Name), Value: h.Value})
			}
			rule.Matches = append(rule.Matches, match)
		}
		rules = append(rules, rule)
	}
	return rules
}

func httpFilters(written []gatewayv1.GRPCRouteFilter) (filters []gatewayv1.HTTPRouteFilter) {
	for _, f := range written {
		filters = append(filters, gatewayv1.HTTPRouteFilter{
			Type:                  gatewayv1.HTTPRouteFilterType(f.Type),
			RequestHeaderModifier: f.RequestHeaderModifier, ResponseHeaderModifier: f.ResponseHeaderModifier, RequestMirror: f.RequestMirror,
		})
	}
	return filters
}

func methodPath(m gatewayv1.GRPCMethodMatch) *gatewayv1.HTTPPathMatch {
	const anyName = "[^/]+"
	service, method := ptr.Deref(m.Service, ""), ptr.Deref(m.Method, "")
	kind, path := gatewayv1.PathMatchRegularExpression, ""
	switch {
	case ptr.Deref(m.Type, "") == gatewayv1.GRPCMethodMatchRegularExpression:
		path = fmt.Sprintf("/(?:%s)/(?:%s)", cmp.Or(service, anyName), cmp.Or(method, anyName))
	case method == "":
		kind, path = gatewayv1.PathMatchPathPrefix, "/"+service
	case service == "":
		path = "/" + anyName + "/" + regexp.QuoteMeta(method)
	default:
		kind, path = gatewayv1.PathMatchExact, "/"+service+"/"+method
	}
	return &gatewayv1.HTTPPathMatch{Type: &kind, Value: &path}
}

// readRules keeps a rule whose filters cannot be honoured, to answer 500: its requests must not go to a wider one.
func (a *attachment) readRules(policy *exposure.Policy) {
	o := a.route.object
	shared := exposure.Rule{ManyLabels: true, Policy: policy}
	shared.Filters = exposure.Filters{AppCaps: a.readAppCaps(), NameServer: true, IsGRPC: o.Kind == kube.KindGRPCRoute}
	shared.Reach.Funnel = a.publishedWithin(a.readFunnel(), a.gateway.funnel)
	for i, written := range httpRules(o) {
		field := fmt.Sprintf("spec.rules[%d]", i)
		rule := &routeRule{attachment: a, Rule: shared, field: field}
		rule.Origin = o.origin(field)
		rule.Unenforced = hasUnknownFilter(written)
		err := rule.read(written)
		matches := written.Matches
		if len(matches) == 0 {
			matches = make([]gatewayv1.HTTPRouteMatch, 1)
		}
		for _, m := range matches {
			r, matchErr := rule.matching(m)
			if err != nil {
				r.Action, r.Filters = exposure.ProxyTo(exposure.Backend{}), exposure.Filters{IsGRPC: shared.Filters.IsGRPC}
			}
			if !a.refused.holds() {
				r.Action = exposure.Deny{}
			}
			guard, leavesOne := r.Guard()
			if matchErr == nil {
				a.rules = append(a.rules, r)
			} else if leavesOne && guard.Restricts() || a.mayBeRefused() {
				a.rules = append(a.rules, closing(rule.Origin, m))
			}
			rule.fault = cmp.Or(rule.fault, err, matchErr)
		}
		a.allRules++
		if rule.fault != nil {
			a.invalidRules++
			a.invalid = cmp.Or(a.invalid, a.reject(field, string(gatewayv1.RouteReasonUnsupportedValue), rule.fault))
		}
	}
}

// closing denies all that a match may have been meant for, so that no open rule gets it.
func closing(origin exposure.Origin, m gatewayv1.HTTPRouteMatch) exposure.Rule {
	prefix := literalPrefix(ptr.Deref(ptr.Deref(m.Path, gatewayv1.HTTPPathMatch{}).Value, "/"))
	below := regexp.QuoteMeta(strings.ToValidUTF8(strings.TrimSuffix(prefix, "/"), "")) + "(/.*)?"
	match := exposure.Match{Kind: exposure.Pattern, Path: whole(below), First: true}
	return exposure.Rule{Origin: origin, ManyLabels: true, Match: match, Action: exposure.Deny{}}
}

// matching returns the rule for one of its matches.
func (r *routeRule) matching(m gatewayv1.HTTPRouteMatch) (rule exposure.Rule, err error) {
	rule = r.Rule
	path := ptr.Deref(m.Path, gatewayv1.HTTPPathMatch{})
	switch text := ptr.Deref(path.Value, "/"); ptr.Deref(path.Type, gatewayv1.PathMatchPathPrefix) {
	case gatewayv1.PathMatchRegularExpression:
		rule.Match, err = exposure.Match{Kind: exposure.Pattern, Path: whole(text)}, checkPattern(text)
	case gatewayv1.PathMatchExact:
		rule.Match.Kind = exposure.Exact
		rule.Match.Path, err = exposure.ParseRulePath(text, exposure.Exact)
	default:
		rule.Match.Kind = exposure.Prefix
		rule.Match.Path, err = exposure.ParseRulePath(text, exposure.Prefix)
	}
	if r.newPrefix != "" && rule.Match.Kind != exposure.Prefix {
		err = exposure.Mistakef("it replaces a prefix, and matches none").Cure("use PathPrefix, or ReplaceFullPath")
	} else if r.newPrefix != "" {
		rule.Filters.Mount = exposure.Mount{From: rule.Match.Path, To: r.newPrefix}
	}
	add := func(c exposure.Condition) {
		if c.IsPattern {
			err, c.Value = cmp.Or(err, checkPattern(c.Value)), whole(c.Value)
		}
		if c.Part == exposure.InHeader && isIdentityHeader(c.Name) {
			err = exposure.Mistakef("any client can claim the header %s in a match", c.Name).Cure("use the annotation %s", annotationAllow)
		}
		if !slices.ContainsFunc(rule.When, func(other exposure.Condition) bool { return other.Part == c.Part && other.Name == c.Name }) {
			rule.When = append(rule.When, c)
		}
	}
	if m.Method != nil {
		add(exposure.Condition{Part: exposure.InMethod, Value: string(*m.Method)})
	}
	for _, h := range m.Headers {
		isPattern := ptr.Deref(h.Type, "") == gatewayv1.HeaderMatchRegularExpression
		add(exposure.Condition{Part: exposure.InHeader, Name: http.CanonicalHeaderKey(string(h.Name)), Value: h.Value, IsPattern: isPattern})
	}
	for _, q := range m.QueryParams {
		isPattern := ptr.Deref(q.Type, "") == gatewayv1.QueryParamMatchRegularExpression
		add(exposure.Condition{Part: exposure.InQuery, Name: string(q.Name), Value: q.Value, IsPattern: isPattern})
	}
	rule.Priority = priority(rule.When)
	return rule, err
}

// priority follows the Gateway API: a method counts most, then the number of headers, then that of query parameters.
func priority(when []exposure.Condition) (sum int64) {
	for _, c := range when {
		switch c.Part {
		case exposure.InMethod:
			sum += 1 << 48
		case exposure.InHeader:
			sum += 1 << 24
		case exposure.InQuery:
			sum++
		}
	}
	return sum
}

// whole anchors a pattern at both ends.
func whole(pattern string) string { return "(?s)^(?:" + pattern + ")$" }
