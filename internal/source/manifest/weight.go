package manifest

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// This file says what an object would cost, in rules, without expanding it. A host, a stream, a guard and a certificate
// count as one each. Work that grows with the product of two lists counts one for each pairsPerRule pairs.

const pairsPerRule = 100

// size is what one object asks for.
type size struct{ rules, secrets int }

func (t *translator) sizeOf(o *Object) (s size) {
	a := annotations{translator: t, object: o}
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		s = a.ingressSize(t.withAliases(o))
	case *gatewayv1.Gateway, *gatewayv1.ListenerSet:
		s = listenersSize(listenersOf(o))
	case *corev1.Service:
		s.rules = len(value.Spec.Ports)
	case *Connector:
		s.rules = len(ptr.Deref(value.Spec.SubnetRouter, SubnetRouter{}).AdvertiseRoutes)
	default:
		s.rules = t.routeWeight(routeOf(o))
	}
	if pattern := a.text(annotationClientSubject); pattern != "" {
		s.rules += patternWeight(pattern)
	}
	vips := min(strings.Count(a.text(annotationVIP), ",")+strings.Count(a.text(annotationVIP), "\n")+1, maxVIPs)
	published := strings.Count(a.text(annotationFunnelPaths), "/")
	s.rules = max(s.rules, 1)*vips + published*published/pairsPerRule + len(o.Value.GetAnnotations())/16
	return s
}

func (a annotations) leavesGuards() bool {
	return a.asksForPolicy() || a.text(annotationPerSecond)+a.text(annotationPerMinute)+a.text(annotationInFlight) != ""
}

func (a annotations) mayUsePatterns() bool {
	return a.text(annotationUseRegex) != "" || a.text(annotationRewrite) != ""
}

func (a annotations) ingressSize(ing *networkingv1.Ingress) (s size) {
	secrets, secureHosts := map[string]bool{}, 0
	if a.text(annotationHostname) != "" { // rules with no host are repeated for the name too
		secureHosts++
	}
	for _, entry := range ing.Spec.TLS {
		secrets[entry.SecretName] = true
		secureHosts += max(len(entry.Hosts), a.namesInSecret(entry), 1)
	}
	usesPatterns := a.mayUsePatterns()
	for _, rule := range ing.Spec.Rules {
		copies := 1
		if rule.Host == "" || rule.Host[0] == '*' { // these are repeated for each TLS host
			copies += secureHosts
		}
		for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			weight := 1
			if usesPatterns || a.hostOf(a.object, rule.Host).hasPatterns {
				weight = patternWeight(path.Path)
			}
			s.rules += weight * copies
		}
	}
	hosts := len(ing.Spec.Rules) + secureHosts
	if ing.Spec.DefaultBackend != nil {
		s.rules += 1 + hosts
	}
	s.rules += s.rules * secureHosts / (2 * pairsPerRule)
	each := 2 // on port 80 and on port 443
	if a.leavesGuards() {
		each++
	}
	s.rules = each*s.rules + hosts
	if a.text(annotationWWWRedirect) != "" {
		s.rules += each * hosts
	}
	if pattern := a.text(annotationCanaryPattern); pattern != "" {
		s.rules += patternWeight(pattern)
	}
	delete(secrets, "")
	s.secrets = len(secrets)
	return s
}

// namesInSecret counts the hosts of an entry that leaves them to its certificate.
func (a annotations) namesInSecret(entry networkingv1.IngressTLS) int {
	ref := kube.Ref{Kind: kube.KindSecret, Namespace: a.object.Namespace, Name: entry.SecretName}
	if len(entry.Hosts) > 0 || a.byRef[ref] == nil {
		return 0
	}
	pair := a.pairOf(a.find(ref)) // it stays among the Refs, or the object would be admitted and refused in turns
	if pair.good.Leaf == nil {
		return 0
	}
	return len(pair.good.Leaf.DNSNames)
}

func listenersSize(all []gatewayv1.Listener) (s size) {
	secrets := map[gatewayv1.ObjectName]bool{}
	for _, l := range all {
		for _, named := range ptr.Deref(l.TLS, gatewayv1.ListenerTLSConfig{}).CertificateRefs {
			secrets[named.Name] = true
			s.rules++
		}
	}
	listeners := len(all)
	s.rules += listeners + listeners*listeners/pairsPerRule
	s.secrets = len(secrets)
	return s
}

// routeWeight is that of its matches, for each host on each listener of each Gateway of ours.
func (t *translator) routeWeight(r route) (weight int) {
	once := 1 + len(r.backends)
	if r.object.Kind == kube.KindHTTPRoute || r.object.Kind == kube.KindGRPCRoute {
		once = matchesWeight(httpRules(r.object))
	}
	for _, parent := range r.parents {
		gateway := t.gatewayOf(parent, r.object)
		if gateway == nil {
			continue
		}
		spec, copies := gateway.Value.(*gatewayv1.Gateway).Spec, 0
		named, _ := parentNamed(parent, r.object.Namespace)
		listeners := listenersOf(t.byRef[named])
		for _, l := range listeners[:min(len(listeners), maxListeners)] {
			if ptr.Deref(parent.SectionName, l.Name) == l.Name && ptr.Deref(parent.Port, l.Port) == l.Port {
				copies += countHostsOn(l, r.hostnames)
			}
		}
		guards := 0
		for _, o := range []*Object{r.object, gateway} {
			if (annotations{translator: t, object: o}).leavesGuards() {
				guards = max(len(r.hostnames), 1)
			}
		}
		weight += once * max(copies+guards, len(r.hostnames), 1) * max(min(len(spec.Addresses), maxVIPs), 1)
		if weight > maxObjectRules {
			break
		}
	}
	return weight
}

// gatewayOf returns nil unless the parent is a Gateway that may be ours, or a ListenerSet of one.
func (t *translator) gatewayOf(parent gatewayv1.ParentReference, route *Object) *Object {
	ref, isGateway := t.gatewayNamed(parent, route.Namespace)
	if o := t.byRef[ref]; isGateway && o != nil && (o.Role == Named || t.ownsGateway(o)) {
		return o
	}
	return nil
}

func countHostsOn(l gatewayv1.Listener, hostnames []gatewayv1.Hostname) (count int) {
	if len(hostnames) == 0 {
		return 1
	}
	plain := func(host gatewayv1.Hostname) string { return strings.TrimSuffix(plainKey(string(host)), ".") }
	own := plain(ptr.Deref(l.Hostname, ""))
	for _, written := range hostnames {
		if host := plain(written); exposure.Covers(own, host) || exposure.Covers(host, own) {
			count++
		}
	}
	return count
}

func matchesWeight(rules []gatewayv1.HTTPRouteRule) (weight int) {
	for _, rule := range rules {
		each := 1 + (len(rule.BackendRefs)+len(rule.Filters))/4
		weight += each * max(len(rule.Matches), 1)
		for _, m := range rule.Matches {
			weight += (len(m.Headers) + len(m.QueryParams)) / 4
			if m.Path != nil && ptr.Deref(m.Path.Type, "") == gatewayv1.PathMatchRegularExpression {
				weight += patternWeight(ptr.Deref(m.Path.Value, ""))
			}
			for _, h := range m.Headers {
				if ptr.Deref(h.Type, "") == gatewayv1.HeaderMatchRegularExpression {
					weight += patternWeight(h.Value)
				}
			}
			for _, q := range m.QueryParams {
				if ptr.Deref(q.Type, "") == gatewayv1.QueryParamMatchRegularExpression {
					weight += patternWeight(q.Value)
				}
			}
		}
	}
	return max(weight, 1)
}

var (
	repetition = regexp.MustCompile(`(\)?)\{(\d+),?(\d*)\}`)
	// wideRange matches the end of a range past ASCII. Ignoring case then takes a step for each letter in it.
	wideRange = regexp.MustCompile(`-(\\x\{|[^\x00-\x7f])`)
)

// patternWeight goes by the text alone, since even parsing a pattern can take a good part of a second. It errs on the high side.
func patternWeight(pattern string) int {
	const least, stepsPerRule, perUnicodeClass, perWideRange = 3, 16, 8, 200
	if len(pattern) > maxPattern {
		return least // it is never compiled
	}
	steps := len(pattern)
	for _, found := range repetition.FindAllStringSubmatch(pattern, -1) {
		times, _ := strconv.ParseUint(cmp.Or(found[3], found[2]), 10, 10) // one that is too large counts as the largest
		if found[1] == "" {
			steps += 2 * int(times)
		} else {
			steps = min(steps*max(int(times), 1), stepsPerRule*maxObjectRules)
		}
	}
	classes := strings.Count(pattern, `\p`) + strings.Count(pattern, `\P`)
	return least + steps/stepsPerRule + classes*perUnicodeClass + len(wideRange.FindAllStringIndex(pattern, -1))*perWideRange
}
