package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// UnreadPolicies is a kind of foreign policy that a cluster has, and that cannot be read in a namespace. "" is every namespace.
type UnreadPolicies struct {
	Kind            kube.Kind
	Namespace, Cure string
}

// restriction is one target of a foreign policy that restricts access.
type restriction struct {
	policyTarget
	kind *foreignKind
	// message and cure are for the routes that are refused.
	message, cure string
}

// restrictionIndex holds the restrictions by the namespace of their targets, and by the name if they give one.
// The namespace "" has those that reach across namespaces.
type restrictionIndex map[kube.Ref][]restriction

func (index restrictionIndex) add(r restriction) {
	key := kube.Ref{Namespace: r.Namespace, Name: r.Name}
	index[key] = append(index[key], r)
}

// takeOutPolicies returns the objects that are no foreign policies. Of two policies with one name, both count.
func (t *translator) takeOutPolicies(objects []*Object) (rest []*Object) {
	t.restrictions = restrictionIndex{}
	rest = make([]*Object, 0, len(objects))
	for _, o := range objects {
		if _, isPolicy := o.Value.(*foreignPolicy); !isPolicy {
			rest = append(rest, o)
			continue
		}
		t.foreignPolicies = append(t.foreignPolicies, o)
		if restricts(o) {
			t.indexRestrictions(o)
		}
	}
	for _, unread := range t.Gateways.Unread {
		info := unread.Kind.Info()
		t.restrictions.add(restriction{
			policyTarget: policyTarget{Namespace: unread.Namespace}, kind: foreignKinds[info.Kind], cure: unread.Cure,
			message: fmt.Sprintf("the cluster's %s may restrict access to it, and cannot be read", info.Plural),
		})
	}
	return rest
}

// indexRestrictions takes a policy whose targets cannot be told for one that has all of its namespace.
func (t *translator) indexRestrictions(o *Object) {
	kind, spec := foreignKinds[o.Kind], o.Value.(*foreignPolicy).Spec
	r := restriction{
		kind: kind, message: fmt.Sprintf("%s restricts access to it, and is not enforced", o),
		cure: "keep its login with " + annotationAuthURL + ", auth-type, auth-tls-secret or " + annotationAllow +
			" on the route or its Gateway, then take the route out of that policy's targets",
	}
	for _, r.policyTarget = range targetsOf(o) {
		t.restrictions.add(r)
	}
	if len(o.Invalid) > 0 || spec.isBroken || spec.hasBrokenTargets || len(spec.targets) == 0 && !kind.selectsPods {
		r.policyTarget = policyTarget{Namespace: o.Namespace}
		r.message = fmt.Sprintf("%s may restrict access to it, since the policy's targets cannot be read", o)
		r.cure = "correct the policy's targetRefs or targetSelectors"
		if len(o.Invalid) > 0 {
			r.message, r.cure = fmt.Sprintf("%s may restrict access to it, and cannot be read", o), Describe(o.Invalid[0])
		}
		t.restrictions.add(r)
	}
}

// targetsOf gives each target its namespace, or "" if that may be any.
func targetsOf(o *Object) []policyTarget {
	spec := o.Value.(*foreignPolicy).Spec
	targets := slices.Clone(spec.targets)
	if spec.gatewayPods != "" {
		targets = append(targets, policyTarget{Kind: "Gateway", Name: spec.gatewayPods})
	}
	for i := range targets {
		target := &targets[i]
		target.Name, target.Namespace = strings.TrimSpace(target.Name), cmp.Or(strings.TrimSpace(target.Namespace), o.Namespace)
		from := string(target.Namespaces.From)
		isClass := target.Kind != "" && target.isFor(kube.KindGatewayClass)
		if isClass || from != "" && !strings.EqualFold(from, string(gatewayv1.NamespacesFromSame)) {
			target.Namespace = ""
		}
	}
	return targets
}

// restrictionsOn returns those whose target is ref. The object need not exist.
func (t *translator) restrictionsOn(ref kube.Ref) (found []restriction) {
	if len(t.restrictions) == 0 {
		return nil
	}
	keys := []kube.Ref{{Namespace: ref.Namespace, Name: ref.Name}, {Namespace: ref.Namespace}, {Name: ref.Name}, {}}
	for _, key := range keys {
		for _, r := range t.restrictions[key] {
			if (ref.Kind != kube.KindService || r.kind.onServices) && t.isTarget(r.policyTarget, ref) {
				found = append(found, r)
			}
		}
	}
	return found
}

// isTarget takes a target of targetsOf.
func (t *translator) isTarget(target policyTarget, ref kube.Ref) bool {
	if target.Namespace != "" && target.Namespace != ref.Namespace || target.Name != "" && target.Name != ref.Name || !target.isFor(ref.Kind) {
		return false
	}
	var have labels.Set
	if o := t.byRef[ref]; o != nil {
		have = o.Value.GetLabels()
	}
	return maySelect(&target.LabelSelector, have) && t.maySelectNamespace(target.Namespaces.Selector, ref.Namespace)
}

// maySelect is true of a selector that cannot be read.
func maySelect(written *metav1.LabelSelector, have labels.Set) bool {
	selector, err := metav1.LabelSelectorAsSelector(written)
	return err != nil || selector.Matches(have)
}

// maySelectNamespace is true of a Namespace that cannot be read.
func (t *translator) maySelectNamespace(written *metav1.LabelSelector, name string) bool {
	if written == nil || name == "" {
		return true
	}
	o := t.find(kube.Ref{Kind: kube.KindNamespace, Name: name})
	return o == nil || len(o.Invalid) > 0 || maySelect(written, labels.Merge(o.Value.GetLabels(), labels.Set{corev1.LabelMetadataName: name}))
}

// checkRestrictions refuses a route that a foreign policy restricts: by itself or one of its rules, by a backend, or by its class.
func (a *attachment) checkRestrictions() {
	if len(a.restrictions) == 0 {
		return
	}
	class := kube.Ref{Kind: kube.KindGatewayClass, Name: ClassOf(a.gateway.object.Value)}
	for _, ref := range append([]kube.Ref{a.route.object.Ref, class}, a.services()...) {
		if found := a.restrictionsOn(ref); len(found) > 0 {
			a.refused = cmp.Or(a.refused, a.notEnforced(found[0].message, found[0].cure))
			return
		}
	}
}

// mayBeRefused reports whether the route is refused on any listener, for all that is known before its rules are read.
func (a *attachment) mayBeRefused() bool {
	isRestricted := func(parent gatewayv1.ParentReference) bool {
		ref, _ := parentNamed(parent, a.route.object.Namespace)
		return len(a.restrictionsOn(ref)) > 0
	}
	return !a.refused.holds() || len(a.restrictionsOn(a.gateway.object.Ref)) > 0 || slices.ContainsFunc(a.parents, isRestricted)
}

// refusalOn says why the route is not served on one listener. A policy for a listener that does not exist is for all.
func (a *attachment) refusalOn(l *gatewayListener) verdict {
	if !a.refused.holds() {
		return a.refused
	}
	for _, owner := range []*Object{a.gateway.object, l.owner} {
		for _, r := range a.restrictionsOn(owner.Ref) {
			isNamed := func(other *gatewayListener) bool { return other.owner == owner && string(other.Name) == r.SectionName }
			if isNamed(l) || !slices.ContainsFunc(a.gateway.listeners, isNamed) {
				return a.notEnforced(r.message, r.cure)
			}
		}
	}
	// What passes through is TLS all the way, under the client's own checks.
	if a.wantsBackendTLS != nil && !l.passesThrough() {
		return a.notEnforced(fmt.Sprintf("%s asks for TLS to its backend, which only requests get", a.wantsBackendTLS),
			"use an HTTPRoute, a GRPCRoute or TLS passthrough, or keep that policy off the port")
	}
	return verdict{}
}

// notEnforced reports a Problem of the route, once however many listeners have it.
func (a *attachment) notEnforced(message, cure string) verdict {
	p := exposure.NewProblem(a.route.object.origin(""), exposure.AccessControlNotEnforced, message+", so the route is not served", cure)
	if !slices.Contains(a.reported, p) {
		a.reported = append(a.reported, p)
		a.add(p)
	}
	return verdict{string(exposure.AccessControlNotEnforced), Describe(p)}
}

// reportIdlePolicies warns of the objects in files that attach to something served, and have no effect on it.
func (t *translator) reportIdlePolicies() {
	if t.InCluster || len(t.foreignPolicies) == 0 {
		return
	}
	byName := t.servedByName()
	for _, o := range t.foreignPolicies {
		refuses := func(ref kube.Ref) bool {
			return restricts(o) && (ref.Kind.Info().OfGatewayAPI || ref.Kind == kube.KindService && foreignKinds[o.Kind].onServices)
		}
		for _, target := range targetsOf(o) {
			served := byName[target.Name]
			if i := slices.IndexFunc(served, func(ref kube.Ref) bool { return t.isTarget(target, ref) && !refuses(ref) }); i >= 0 {
				t.warn(o.origin("spec"), exposure.SettingIgnored, fmt.Sprintf("it targets %s, which is served without it", served[i]),
					"if it restricts access, restrict that with "+annotationAllow+" or in the tailnet's policy; then remove it")
				break
			}
		}
	}
}

// servedByName returns the objects that are exposed, their classes and their backends. The name "" has them all.
func (t *translator) servedByName() map[string][]kube.Ref {
	var served []kube.Ref
	for ref, o := range t.byRef {
		if t.isExposed(o) {
			served = append(served, ref)
		}
		if t.isExposed(o) && ref.Kind == kube.KindGateway {
			served = append(served, kube.Ref{Kind: kube.KindGatewayClass, Name: ClassOf(o.Value)})
		}
	}
	for ref := range t.result.Refs {
		if ref.Kind == kube.KindService {
			served = append(served, ref)
		}
	}
	slices.SortFunc(served, func(a, b kube.Ref) int { return strings.Compare(a.String(), b.String()) })
	byName := map[string][]kube.Ref{}
	for _, ref := range served {
		byName[ref.Name] = append(byName[ref.Name], ref)
	}
	byName[""] = served
	return byName
}
