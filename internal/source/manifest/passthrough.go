package manifest

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// mayPassThrough reports a policy that needs to see requests.
func (in *ingress) mayPassThrough() bool {
	if _, isEnforced := in.sourcesOfStream(in.policy); !isEnforced {
		in.report(in.origin(annotationPassthrough), exposure.AccessControlNotEnforced,
			"of a policy, only a list of allowed sources can be enforced on TLS that passes through, so the object is not served", "keep one or the other")
		return false
	}
	if in.edits.Limits != (exposure.Limits{}) {
		in.warn(in.origin(annotationPassthrough), exposure.AnnotationIgnored, "TLS that passes through is held to no size or time-out", "set those in the backend")
	}
	return true
}

// sourcesOfStream returns the sources that a policy admits, or nil for all. It reports false for one that needs to see requests.
func (a annotations) sourcesOfStream(policy *exposure.Policy) (allowed []netip.Prefix, isEnforced bool) {
	for p := range policy.Chain {
		switch {
		case p.Audiences != nil || p.Basic != nil || p.Forward != nil || p.Deny != nil || p.Certificate != nil:
			return nil, false
		case p.Rate != nil:
			a.warn(a.object.origin(""), exposure.AnnotationIgnored, "a rate limit counts only requests, and not these connections", "limit them in the backend")
		}
		if allowed == nil {
			allowed = p.Allow
		} else if p.Allow != nil {
			allowed = commonRanges(allowed, p.Allow)
		}
	}
	return allowed, true
}

// commonRanges is never nil.
func commonRanges(first, second []netip.Prefix) []netip.Prefix {
	var common, others netipx.IPSetBuilder
	for _, prefix := range first {
		common.AddPrefix(prefix)
	}
	for _, prefix := range second {
		others.AddPrefix(prefix)
	}
	set, _ := others.IPSet() // it fails only for a prefix that is not valid
	common.Intersect(set)
	set, _ = common.IPSet()
	return append([]netip.Prefix{}, set.Prefixes()...)
}

// passThrough leaves each host's TLS to the backend of its root path, as nginx does.
func (in *ingress) passThrough(ing *networkingv1.Ingress) {
	policy := ptr.Deref(in.policy, exposure.Policy{})
	for i, rule := range ing.Spec.Rules {
		origin := in.object.origin(ruleField(in.object, i))
		paths := ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths
		root := slices.IndexFunc(paths, func(p networkingv1.HTTPIngressPath) bool { return p.Path == "" || p.Path == "/" })
		host, err := exposure.ParseRuleHost(rule.Host)
		if err != nil || root < 0 {
			in.report(origin, in.reason, "TLS passes through only for a rule with a host and the path /", "give it both")
			in.closePaths(origin.Field, host, rule)
			continue
		}
		backend, err := in.resolve(origin, paths[root].Backend, "/")
		if err != nil {
			in.add(exposure.ProblemFrom(origin, exposure.InvalidIngressBackend, err))
		}
		stream := exposure.Stream{Origin: origin, Host: host, Allow: policy.Allow, Backends: []exposure.Backend{{Pool: backend.Pool}}}
		toTLS := exposure.Rule{Origin: origin, Host: host, Match: exposure.Match{Kind: exposure.Prefix, Path: "/"}, Action: exposure.ToHTTPS{KeepMethod: true}}
		toTLS.Policy = in.policy // this leaves a guard on the host
		in.at.part.Listeners = append(in.at.part.Listeners,
			exposure.Listener{Port: httpsPort, Kind: exposure.KindTLS, Streams: []exposure.Stream{stream}},
			exposure.Listener{Port: httpPort, Kind: exposure.KindHTTP, Rules: []exposure.Rule{toTLS}, Implied: true})
	}
}
