package manifest

import (
	"cmp"
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// admit decides, before any object is expanded, which are too large: by themselves, or for their namespace's share of MaxRules.
// It takes the objects oldest first.
func (t *translator) admit(objects []*Object) {
	refuse := func(o *Object, message, cure string) {
		t.tooLarge[o] = &refusal{Problem: exposure.NewProblem(o.origin("spec"), exposure.RuleLimit, message, cure)}
	}
	most := cmp.Or(t.MaxRules, DefaultMaxRules)
	weights, asked, crowds := make([]int, len(objects)), map[string]int{}, map[string]*crowding{}
	for i, o := range objects {
		switch s := t.sizeOf(o); {
		case s.rules > maxObjectRules:
			refuse(o, fmt.Sprintf("its hosts, paths and patterns count as %d rules or more, past the limit of %d", s.rules, maxObjectRules),
				"split the object, or use a wildcard host")
		case s.secrets > maxSecrets:
			refuse(o, fmt.Sprintf("it names %d Secrets, past the limit of %d", s.secrets, maxSecrets), "split the object, or use a wildcard certificate")
		case asked[o.Namespace] > most && o.Kind != kube.KindGateway: // no share is so large, so its paths need not be counted
			weights[i] = most + 1
		default:
			if crowds[o.Namespace] == nil {
				crowds[o.Namespace] = newCrowding()
			}
			weights[i] = s.rules + crowds[o.Namespace].weigh(annotations{translator: t, object: o})
			asked[o.Namespace] += weights[i]
		}
	}
	var all []demand
	for _, gateways := range []bool{true, false} { // a Gateway comes first, since others' routes would go with it
		for i, o := range objects {
			if (o.Kind == kube.KindGateway) == gateways && t.tooLarge[o] == nil {
				all = append(all, demand{object: o, rules: weights[i], looksForbidden: t.looksForbidden(o)})
			}
		}
	}
	t.demands = all
	divideRules(all, t.HeldRules, most)
	for _, d := range all {
		if !d.isAdmitted {
			t.result.isShortOfRules = true
			refuse(d.object, fmt.Sprintf("the objects ask for more than %d rules, and its namespace for more than its share", most),
				"remove some rules of this namespace, or raise --max-rules and the pod's memory")
		}
	}
}

// mayProtect reports whether an object that is not read whole may keep somebody from its paths.
func (a annotations) mayProtect() bool {
	before := len(a.spec.Problems)
	isPlain := len(a.object.Invalid) == 0 && !a.asksForPolicy() && (a.IgnoreTags || a.text(annotationTags) == "") && a.vet()
	a.spec.Problems = a.spec.Problems[:before] // the limit is all that is reported
	return !isPlain
}

// closedPathsOf returns a few guards for each host, whatever the number of paths.
func closedPathsOf(origin exposure.Origin, hosts, paths []string) (guards []exposure.Guard) {
	var onAny []exposure.Guard
	var prefixes []string
	for _, written := range paths {
		onAny = append(onAny, closedPath(origin, "", written))
		prefixes = append(prefixes, onAny[len(onAny)-1].Match.Path)
	}
	if len(paths) > 1 && len(hosts)*len(paths) > maxClosedPaths {
		onAny = []exposure.Guard{closedWhole(onAny[0], commonPrefix(prefixes))}
	}
	for _, host := range hosts {
		for _, g := range onAny {
			g.Host, g.ManyLabels = host, true
			guards = append(guards, g)
		}
	}
	return guards
}

// sketch stands in for the translation of an object that is too large. It finds only the name that the object keeps, and the paths
// that it may protect.
func (t *translator) sketch(o *Object) {
	a := annotations{t, o, exposure.RuleLimit}
	name, _ := a.lookup(annotationHostname)
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		t.suggestName(o.Namespace, o.Name, "ingress")
		name = cmp.Or(t.firstLabel(value), name)
	case *gatewayv1.Gateway:
		t.suggestName(o.Namespace, o.Name, "gateway")
	case *Connector:
		t.suggestName(o.Name, "connector")
		name = value.Spec.Hostname
	default:
		t.suggestName(o.Namespace, o.Name)
	}
	if name != "" && t.at.Address.Service == nil {
		t.askForName(o.origin(""), a.reason, name)
		t.at.Name.Yields = o.Kind == kube.KindIngress && t.firstLabel(o.Value.(*networkingv1.Ingress)) == ""
	}
	if o.Kind == kube.KindIngress && a.mayProtect() {
		t.closeGuards(t.at, ingressPaths(o.origin("spec"), t.withAliases(o)))
	}
}

// firstLabel returns the name that an Ingress's first TLS host asks for, or "".
func (t *translator) firstLabel(ing *networkingv1.Ingress) string {
	if len(ing.Spec.TLS) == 0 || len(ing.Spec.TLS[0].Hosts) == 0 {
		return ""
	}
	label, isTailnet := exposure.TailnetLabel(plainKey(ing.Spec.TLS[0].Hosts[0]))
	if label == "*" || !isTailnet && !t.GivesNode(t.at.Object) {
		return ""
	}
	return label
}

func ingressPaths(origin exposure.Origin, ing *networkingv1.Ingress) (guards []exposure.Guard) {
	for _, rule := range ing.Spec.Rules {
		host, _ := exposure.ParseRuleHost(rule.Host) // one that cannot be read may be any
		var paths []string
		for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			paths = append(paths, path.Path)
		}
		guards = append(guards, closedPathsOf(origin, []string{host}, paths)...)
	}
	if ing.Spec.DefaultBackend != nil {
		guards = append(guards, exposure.Guard{Origin: origin, Match: exposure.Match{Kind: exposure.Default}})
	}
	return guards
}

// closeRoute keeps closed the paths that a route may protect, though nothing of it is served.
func (a *attachment) closeRoute() {
	o := a.route.object
	if o.Kind != kube.KindHTTPRoute && o.Kind != kube.KindGRPCRoute {
		return
	}
	rules := httpRules(o)
	isTarget := func(ref kube.Ref) bool { return len(a.restrictionsOn(ref)) > 0 }
	if !a.mayProtect() && !slices.ContainsFunc(rules, hasUnknownFilter) && !isTarget(o.Ref) && !slices.ContainsFunc(a.services(), isTarget) {
		return
	}
	var hosts, paths []string
	for _, written := range a.hostnames {
		host, _ := exposure.ParseRuleHost(string(written)) // one that cannot be read may be any
		hosts = append(hosts, host)
	}
	for _, l := range a.gateway.listeners {
		if len(a.hostnames) == 0 && l.served.VirtualHost != nil && a.gateway.allows(l, o) {
			hosts = append(hosts, l.served.VirtualHost.Host)
		}
	}
	for _, rule := range rules {
		if len(rule.Matches) == 0 {
			paths = append(paths, "/")
		}
		for _, m := range rule.Matches {
			paths = append(paths, ptr.Deref(ptr.Deref(m.Path, gatewayv1.HTTPPathMatch{}).Value, "/"))
		}
	}
	a.closeGuards(a.at, closedPathsOf(o.origin("spec.rules"), hosts, paths))
}
