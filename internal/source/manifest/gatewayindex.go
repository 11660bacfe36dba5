package manifest

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// GatewayController is the controllerName of our GatewayClasses.
const GatewayController = "tsappliance.io/gateway"

// GatewayOptions say how much of a cluster is seen.
type GatewayOptions struct {
	// ClassesUnread makes Classes stand in for the GatewayClasses of a cluster.
	ClassesUnread bool
	// Namespaces are those of which every Gateway is seen. "" stands for all.
	Namespaces []string
	// Unread keeps the routes that those policies could restrict from being served.
	Unread []UnreadPolicies
	// MakesServices gives a Service to each Gateway whose infrastructure has labels or annotations.
	MakesServices bool
}

// gatewayIndex finds what concerns a Gateway. Each list is oldest first.
type gatewayIndex struct {
	routes, sets map[kube.Ref][]*Object // by Gateway
	grants       map[string][]*Object   // by namespace
	policies     map[kube.Ref][]*Object // by Service; one with no Name has those whose targets cannot be read
}

func (t *translator) indexGatewayAPI(objects []*Object) {
	index := gatewayIndex{routes: map[kube.Ref][]*Object{}, sets: map[kube.Ref][]*Object{}, grants: map[string][]*Object{}, policies: map[kube.Ref][]*Object{}}
	add := func(to map[kube.Ref][]*Object, key kube.Ref, o *Object) {
		if list := to[key]; len(list) == 0 || list[len(list)-1] != o {
			to[key] = append(list, o)
		}
	}
	for _, o := range objects {
		if !o.Kind.Info().OfGatewayAPI || o.Unselected && o.Kind != kube.KindGatewayClass {
			continue
		}
		t.subject(o).verdicts = &verdicts{seen: t.Gateways.Namespaces, hasServices: t.Gateways.MakesServices}
		if gateway, isSet := parentOfSet(o); isSet {
			add(index.sets, gateway, o)
		}
		switch value := o.Value.(type) {
		case *gatewayv1.ReferenceGrant:
			index.grants[o.Namespace] = append(index.grants[o.Namespace], o)
		case *gatewayv1.BackendTLSPolicy:
			for _, target := range value.Spec.TargetRefs {
				if (policyTarget{Group: string(target.Group), Kind: string(target.Kind)}).isFor(kube.KindService) {
					add(index.policies, kube.Ref{Kind: kube.KindService, Namespace: o.Namespace, Name: string(target.Name)}, o)
				}
			}
			if len(value.Spec.TargetRefs) == 0 {
				add(index.policies, kube.Ref{Kind: kube.KindService, Namespace: o.Namespace}, o)
			}
		}
		for _, parent := range routeOf(o).parents {
			if gateway, ok := t.gatewayNamed(parent, o.Namespace); ok {
				add(index.routes, gateway, o)
			}
		}
	}
	t.gateways = index
}

// parentNamed reports false unless the parent is a Gateway or a ListenerSet.
func parentNamed(parent gatewayv1.ParentReference, namespace string) (kube.Ref, bool) {
	kind := ptr.Deref(parent.Kind, "Gateway")
	ref := kube.Ref{Kind: kube.KindGateway, Namespace: string(ptr.Deref(parent.Namespace, gatewayv1.Namespace(namespace))), Name: string(parent.Name)}
	if kind == "ListenerSet" {
		ref.Kind = kube.KindListenerSet
	}
	return ref, ptr.Deref(parent.Group, gatewayv1.GroupName) == gatewayv1.GroupName && string(kind) == ref.Kind.Info().Name
}

// gatewayNamed follows a ListenerSet to its Gateway.
func (t *translator) gatewayNamed(parent gatewayv1.ParentReference, namespace string) (kube.Ref, bool) {
	ref, ok := parentNamed(parent, namespace)
	if !ok || ref.Kind == kube.KindGateway {
		return ref, ok
	}
	if set := t.byRef[ref]; set != nil {
		return parentOfSet(set)
	}
	return ref, false
}

func (t *translator) ownsGateway(o *Object) bool {
	name := ClassOf(o.Value)
	class := t.byRef[kube.Ref{Kind: kube.KindGatewayClass, Name: name}]
	if class != nil && class.Value.(*gatewayv1.GatewayClass).Spec.ControllerName == GatewayController {
		return class.Value.(*gatewayv1.GatewayClass).Spec.ParametersRef == nil
	}
	return (!t.InCluster || t.Gateways.ClassesUnread) && slices.Contains(t.Classes, decode.Spelt(name, t.Classes))
}

// mayMatter reports whether an object of a common kind could be served, if it were not the second of its name.
func (t *translator) mayMatter(o *Object) bool {
	return o.Kind == kube.KindGateway && t.ownsGateway(o) || t.joinsOurGateway(o)
}

// reportLoneRoutes names, in files that have a Gateway of ours, the routes whose own is missing or cannot be read.
func (t *translator) reportLoneRoutes(objects []*Object) {
	if t.InCluster || !slices.ContainsFunc(t.spec.Resources, func(r exposure.Resource) bool { return r.Kind == string(kube.KindGateway) }) {
		return
	}
	for _, o := range objects {
		r := routeOf(o)
		if r.object == nil || len(t.subject(o).verdicts.parents) > 0 {
			continue
		}
		if len(r.parents) == 0 && t.sound(o) {
			t.warn(o.origin("spec.parentRefs"), exposure.Skipped, "the route names no Gateway", "name one")
		}
		for i, parent := range r.parents {
			if ref, ok := parentNamed(parent, o.Namespace); ok && t.byRef[ref] == nil {
				t.warn(o.origin(fmt.Sprintf("spec.parentRefs[%d]", i)), exposure.Skipped, fmt.Sprintf("no file has %.200q", ref), "add it, or correct its name and namespace")
			}
		}
	}
}

// permits reports whether from may name to: within its namespace, or by a ReferenceGrant.
func (t *translator) permits(from *Object, to kube.Ref) bool {
	return from.Namespace == to.Namespace ||
		slices.ContainsFunc(t.gateways.grants[to.Namespace], func(o *Object) bool { return t.sound(o) && grants(o, from.Ref, to) })
}

// grants reports whether a ReferenceGrant of to's namespace lets from name it.
func grants(grant *Object, from, to kube.Ref) bool {
	group := schema.FromAPIVersionAndKind(from.Kind.Info().Versions[0], "").Group
	isFrom := func(f gatewayv1.ReferenceGrantFrom) bool {
		return string(f.Group) == group && string(f.Kind) == from.Kind.Info().Name && string(f.Namespace) == from.Namespace
	}
	isTo := func(g gatewayv1.ReferenceGrantTo) bool {
		return g.Group == "" && string(g.Kind) == to.Kind.Info().Name && (g.Name == nil || string(*g.Name) == to.Name)
	}
	spec := grant.Value.(*gatewayv1.ReferenceGrant).Spec
	return slices.ContainsFunc(spec.From, isFrom) && slices.ContainsFunc(spec.To, isTo)
}

func notPermitted(from *Object, to kube.Ref) error {
	return exposure.Mistakef("no ReferenceGrant lets it name %.200q", to).
		Cure("add one to the namespace %.63q, from the kind %s of %s", to.Namespace, from.Kind.Info().Name, from.Namespace)
}

func refTo(kind kube.Kind, from *Object, namespace *gatewayv1.Namespace, name gatewayv1.ObjectName) kube.Ref {
	return kube.Ref{Kind: kind, Namespace: string(ptr.Deref(namespace, gatewayv1.Namespace(from.Namespace))), Name: string(name)}
}
