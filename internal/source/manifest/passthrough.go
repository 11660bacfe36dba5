package manifest

import (
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// mayPassThrough reports a policy that needs to see requests.
func (in *ingress) mayPassThrough() bool {
	policy := ptr.Deref(in.policy, exposure.Policy{})
	if policy.Audiences != nil || policy.Basic != nil || policy.Forward != nil || policy.Deny != nil {
		in.report(in.origin(annotationPassthrough), exposure.AccessControlNotEnforced,
			"of a policy, only a list of allowed sources can be enforced on TLS that passes through, so the object is not served", "keep one or the other")
		return false
	}
	return true
}

// passThrough leaves each host's TLS to the backend of its root path, as nginx does.
func (in *ingress) passThrough(ing *networkingv1.Ingress) {
	policy := ptr.Deref(in.policy, exposure.Policy{})
	for i, rule := range ing.Spec.Rules {
		origin := in.object.origin(fmt.Sprintf("spec.rules[%d]", i))
		paths := ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths
		root := slices.IndexFunc(paths, func(p networkingv1.HTTPIngressPath) bool { return p.Path == "" || p.Path == "/" })
		host, err := exposure.ParseRuleHost(rule.Host)
		if err != nil || root < 0 {
			in.report(origin, in.reason, "TLS passes through only for a rule with a host and the path /", "give it both")
			in.closePaths(origin.Field, host, rule)
			continue
		}
		backend, err := in.resolve(origin, paths[root].Backend)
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
