package manifest

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const defaultBackendField = "spec.defaultBackend"

// ingressRule has no port yet. It is implied if the user did not spell it out.
type ingressRule struct {
	exposure.Rule
	implied bool
	// forName marks the copy of a rule with no host that is bound to the Ingress's name. It is on the same ports as that rule.
	forName bool
	// isOpen marks a redirect to another of its hosts. That is on both ports, and needs no login.
	isOpen bool
}

func (in *ingress) rules(ing *networkingv1.Ingress) (rules []ingressRule) {
	var hosts []string
	for i, rule := range ing.Spec.Rules {
		field, host := ruleField(in.object, i), ""
		if rule.Host != "" {
			var err error
			if host, err = exposure.ParseRuleHost(rule.Host); err != nil {
				in.add(exposure.ProblemFrom(in.object.origin(field+".host"), in.reason, err))
				in.closePaths(field, "", rule)
				continue
			}
			hosts = append(hosts, host)
		}
		for j, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			rules = append(rules, in.bind(in.pathRule(fmt.Sprintf("%s.http.paths[%d]", field, j), host, path), in.secureHosts)...)
		}
	}
	if ing.Spec.DefaultBackend == nil {
		return rules
	}
	origin := in.object.origin(defaultBackendField)
	fallback := exposure.Rule{Origin: origin, Match: exposure.Match{Kind: exposure.Default}, Filters: exposure.Filters{Edits: in.editsFor("/")}}
	fallback.Action = in.action(fallback, defaultBackendField, "/", *ing.Spec.DefaultBackend)
	return append(rules, in.bind(fallback, slices.Concat(hosts, in.secureHosts))...)
}

// bind repeats a rule that has no host under the Ingress's own hosts, where another
// Ingress's rules would otherwise hide it.
func (in *ingress) bind(r exposure.Rule, hosts []string) []ingressRule {
	rules := []ingressRule{{Rule: r}}
	if r.Host != "" {
		return rules
	}
	for _, r.Host = range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		rules = append(rules, ingressRule{Rule: r, implied: true})
	}
	if in.name != "" && !slices.Contains(hosts, in.name) {
		r.Host = in.name
		rules = append(rules, ingressRule{Rule: r, implied: true, forName: true})
	}
	return rules
}

// pathRule always gives a rule, so that the requests that were meant for a bad one
// do not fall through to a wider one.
func (in *ingress) pathRule(field, host string, path networkingv1.HTTPIngressPath) exposure.Rule {
	r := exposure.Rule{Origin: in.object.origin(field), Host: host, Match: exposure.Match{Kind: exposure.Prefix}, Action: exposure.Proxy{}}
	blocker := r
	blocker.Match.Path, blocker.Match.First = literalPrefix(path.Path), in.isRestricted()
	blocker.OpenEnded = true
	switch kind := ptr.Deref(path.PathType, networkingv1.PathTypeImplementationSpecific); kind {
	case networkingv1.PathTypeExact:
		r.Match.Kind = exposure.Exact
	case networkingv1.PathTypeImplementationSpecific:
		r.OpenEnded = !strings.HasSuffix(strings.TrimSuffix(path.Path, "*"), "/")
	case networkingv1.PathTypePrefix:
	default:
		in.report(r.Origin.At(field+".pathType"), in.reason, fmt.Sprintf("%q is not a path type", kind), "use Prefix, Exact or ImplementationSpecific")
		return blocker
	}
	written := cmp.Or(path.Path, "/")
	at := exposure.Rule{Origin: r.Origin.At(field + ".backend"), Host: host}
	r.Filters.Edits = in.editsFor(written)
	if r.Match.Kind == exposure.Prefix && (in.usesPatterns || in.rewrites(written) || in.isPatternForHost(host, written)) {
		pattern := strings.TrimPrefix(written, "^")
		err := checkPattern(pattern)
		if !strings.HasPrefix(pattern, "/") {
			err = exposure.Mistakef("%q does not start with a slash", pattern).Cure("write /%s", pattern)
		}
		if err != nil {
			in.add(exposure.ProblemFrom(r.Origin.At(field+".path"), in.reason, err))
			return blocker
		}
		r.Match = exposure.Match{Kind: exposure.Pattern, Path: exposure.NginxAnchor + pattern}
		r.Action = in.action(at, path.Path, blocker.Match.Path, path.Backend)
		return r
	}
	if r.Match.Kind == exposure.Prefix && strings.HasSuffix(written, "/*") { // as the controllers of clouds write a prefix
		written = strings.TrimSuffix(written, "*")
	}
	var err error
	if r.Match.Path, err = exposure.ParseRulePath(written, r.Match.Kind); err != nil {
		in.add(exposure.ProblemFrom(r.Origin.At(field+".path"), in.reason, err))
		return blocker
	}
	if isPattern := strings.ContainsAny(r.Match.Path, patternMarks); isPattern && in.refused {
		return blocker
	} else if isPattern && in.policy.Restricts() && r.Match.Kind != exposure.Exact {
		// nginx reads it as a pattern if any Ingress of the host has one, so a wider rule could get what the policy is meant to cover.
		in.report(r.Origin.At(field+".path"), exposure.InvalidPolicy, fmt.Sprintf("%q may be meant as a pattern, so nobody is served under %s", path.Path, blocker.Match.Path),
			"write the plain prefix, or add "+annotationUseRegex)
		return blocker
	} else if isPattern {
		in.warn(r.Origin.At(field+".path"), in.reason, fmt.Sprintf("%q is matched as it stands, not as a pattern", path.Path), "write the plain prefix, or add "+annotationUseRegex)
	}
	r.EndsInSlash = r.Match.Kind == exposure.Prefix && len(written) > 1 && strings.HasSuffix(written, "/")
	r.Action = in.action(at, path.Path, r.Match.Path, path.Backend)
	return r
}

// isPatternForHost reports whether another Ingress makes a pattern of a path. Beside a
// policy a plain one stays as it is, since /pub would otherwise open /public too.
func (in *ingress) isPatternForHost(host, path string) bool {
	h := in.hostOf(in.object, host)
	isMeantSo := strings.ContainsAny(path, patternMarks)
	return h.hasPatterns && len(h.ingresses) > 1 && (isMeantSo || !h.isRestricted && path != "/") && checkPattern(path) == nil
}

const patternMarks = `*+([{?|$\`

var innermostGroup = regexp.MustCompile(`\([^()]*\)`)

// hasAlternatives reports whether a pattern has a bar outside its groups.
func hasAlternatives(pattern string) bool {
	const deepest = 16 // a deeper one counts as having one, if it has any
	for range deepest {
		pattern = innermostGroup.ReplaceAllString(pattern, "")
	}
	return strings.Contains(pattern, "|")
}

// literalPrefix returns the longest prefix that holds all that a pattern can match.
func literalPrefix(pattern string) string {
	literal := strings.TrimPrefix(pattern, "^")
	if strings.Contains(literal, "|") && hasAlternatives(literal) {
		return "/"
	}
	if i := strings.IndexAny(literal, patternMarks); i >= 0 && strings.HasPrefix(literal[i:], "(/") {
		literal = literal[:i] // as in /name(/|$)(.*)
	} else if i >= 0 {
		literal = literal[:strings.LastIndexByte(literal[:i], '/')+1]
	}
	return path.Clean("/" + exposure.DecodePath(literal))
}
