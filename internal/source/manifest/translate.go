package manifest

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

// Options say which objects are ours.
type Options struct {
	Classes []string
	// Placement is the one that will assign the objects. Some ask for other things where they get a node.
	exposure.Placement
	// ProxyGroup is the group whose members become Tailscale Services.
	ProxyGroup string
	// ServicePerObject makes a member of each Ingress and Service of our class that names no group.
	ServicePerObject bool
	// PoolSuffix ends the ID of each Pool, to keep it apart from those of other sources.
	PoolSuffix exposure.PoolID
	// AllNamespaces looks for whole kinds everywhere, or in the namespaces with the labels of NamespaceSelector.
	AllNamespaces     bool
	NamespaceSelector string
	// AnySecret reads Secrets by asking for each again and again, which takes no right to list or watch.
	AnySecret bool
	// DefaultTLSSecret is for the hosts that name no Secret. It has no Name if there is none.
	DefaultTLSSecret kube.Ref
	// HasCertificateFiles says that hosts may get certificates from outside the objects.
	HasCertificateFiles bool
	Egress              EgressOptions
	Gateways            GatewayOptions
	// Settings say what each namespace may do. They may be nil.
	Settings *tenancy.Settings
	// MaxRules bounds all objects together. With 0 it is DefaultMaxRules.
	MaxRules int
	// HeldRules are those that each namespace has had, from the stored Holders. They are nil until those are known.
	HeldRules map[string]int
	// ClusterDomain is cluster.local if it is empty.
	ClusterDomain string
	// InCluster says that the objects come from an API server. One that is missing
	// then does not exist, and a Service's address works.
	InCluster bool
	// Now is the time against which certificates are checked.
	Now time.Time
}

// DefaultClasses returns the classes that are served unless others are named.
func DefaultClasses() []string { return []string{"tailscale", "tsappliance"} }

type translator struct {
	Options
	spec              exposure.Spec
	byRef             map[kube.Ref]*Object
	slices            map[kube.Ref][]*Object // by Service
	result            Result
	subjects          map[*Object]*Subject
	serviceNamespaces map[string]string
	serviceNames      map[string][]string // by namespace
	inDNS             map[string]kube.Ref // the Services that are reached by their bare names
	at                *draft              // of the object in hand
	drafts            []*draft            // those that are finished

	rights   map[string]namespaceRights
	tooLarge map[*Object]*refusal
	demands  []demand
	backends map[string][]namedBackend // by the object that names them
	closed   closedPaths
	// namesCompared counts the work of looking for misspelt Services.
	namesCompared int

	gateways     gatewayIndex
	canaries     map[canaryKey]*canary
	allCanaries  []*canary
	ingressHosts map[hostInNamespace]*ingressHost

	foreignPolicies []*Object
	restrictions    restrictionIndex
	// looseKeys holds the keys of annotations and labels that have been parsed. Objects share most of them.
	looseKeys map[string]looseKey

	pairs       map[kube.Ref]*secretPair
	defaultPair files.KeyPair
}

func newTranslator(opts Options) *translator {
	t := &translator{
		Options: opts, subjects: map[*Object]*Subject{}, serviceNamespaces: map[string]string{}, inDNS: map[string]kube.Ref{},
		byRef: map[kube.Ref]*Object{}, slices: map[kube.Ref][]*Object{}, pairs: map[kube.Ref]*secretPair{}, canaries: map[canaryKey]*canary{},
		rights: map[string]namespaceRights{}, tooLarge: map[*Object]*refusal{}, backends: map[string][]namedBackend{}, closed: closedPaths{},
		ingressHosts: map[hostInNamespace]*ingressHost{}, serviceNames: map[string][]string{},
	}
	t.result = Result{Refs: map[kube.Ref]bool{}, followed: map[exposure.PoolID]*followedPool{}, neighbours: newNeighbours()}
	t.spec.DefaultHostname, t.spec.GivesServices = opts.ProxyGroup, opts.ProxyGroup != ""
	t.spec.DefaultTags = []string{exposure.DefaultTag}
	return t
}

// Translate makes the Spec for a set of objects. It lists the oldest first, and those with no age in their own order.
func Translate(all []*Object, opts Options) (exposure.Spec, Result) {
	t := newTranslator(opts)
	objects := slices.DeleteFunc(t.takeOutPolicies(all), func(o *Object) bool { return !t.index(o) })
	slices.SortStableFunc(objects, compareAge)
	t.readDefaultSecret()
	t.indexGatewayAPI(objects)
	ours := slices.DeleteFunc(slices.Clone(objects), func(o *Object) bool { return !t.carries(o) && !t.exposes(o) && !t.joinsOurGateway(o) })
	t.noteHosts(ours)
	t.admit(ours)
	for _, o := range ours {
		if isCanary(o) {
			t.noteCanary(o)
		}
	}
	var carried []*Object
	for _, o := range ours {
		switch {
		case isCanary(o), !CanBeExposed(o.Kind):
		case t.carries(o):
			carried = append(carried, o)
		default:
			t.expose(o)
		}
	}
	t.carryAll(carried)
	t.judgeDefaultNames()
	t.reportLoneCanaries()
	t.keepClosed()
	for _, d := range t.drafts {
		t.spec.Objects = append(t.spec.Objects, d.Object)
	}
	t.reportLoneRoutes(objects)
	t.reportIdlePolicies()
	t.takeInventory(all)
	t.noteStalled(objects)
	t.noteRules()
	t.listSubjects(all)
	return t.spec, t.result
}

func (t *translator) expose(o *Object) {
	t.begin(o, string(o.Kind))
	if o.Kind == kube.KindGateway {
		t.at.Address = t.gatewayAddress(o)
	} else {
		t.at.Address = t.addressOf(o)
	}
	t.at.lost = t.at.Address.Unusable
	if t.tooLarge[o] != nil {
		t.sketch(o)
	} else {
		readers[o.Kind].translate(t, o)
	}
	t.finish()
}

func (t *translator) joinsOurGateway(o *Object) bool {
	if ref, isSet := parentOfSet(o); isSet {
		return !o.Unselected && t.byRef[ref] != nil && (t.byRef[ref].Role == Named || t.ownsGateway(t.byRef[ref]))
	}
	return !o.Unselected && slices.ContainsFunc(routeOf(o).parents, func(parent gatewayv1.ParentReference) bool { return t.gatewayOf(parent, o) != nil })
}

// exposes reports whether o is ours to expose.
func (t *translator) exposes(o *Object) bool {
	isOurs := readers[o.Kind].isOurs
	ours := isOurs != nil && (o.Role == Named || isOurs(t, o))
	if group := groupOf(o); o.Role == Member || group != "" && t.InCluster && o.Role != Named && (o.Kind != kube.KindGateway || group != t.ProxyGroup) {
		ours = false // another appliance serves it, unless it is a member
	}
	// A file that was saved from a cluster is not the operator's, whatever it says.
	isOperators := t.InCluster && HeldByOperator(o)
	if isOperators && t.NodePerObject && isOurs != nil { // whatever its class, the operator may be using a device that is stored here too
		t.spec.Objects = append(t.spec.Objects, exposure.Object{Origin: o.origin(""), IsElsewhere: true})
	}
	if o.Role == Dependency || o.Unselected || o.Value.GetDeletionTimestamp() != nil {
		return false
	}
	if !ours && !t.isMember(o) {
		if o.misspelt {
			t.add(o.Invalid...)
		} else {
			t.explainSkip(o)
		}
		return false
	}
	if isOperators {
		t.report(o.origin("metadata.finalizers"), exposure.ManagedByOperator, "the Tailscale operator holds this object, so it is left alone",
			"stop the operator, then run `tsappliance migrate` or remove the finalizer")
		return false
	}
	return true
}

// HeldByOperator reports whether o carries a finalizer of the Tailscale operator.
func HeldByOperator(o *Object) bool {
	return slices.ContainsFunc(o.Value.GetFinalizers(), func(name string) bool { return strings.HasPrefix(name, "tailscale.com/") })
}

// find returns an object that another one names, or nil.
func (t *translator) find(ref kube.Ref) *Object {
	t.result.Refs[ref] = true
	return t.byRef[ref]
}

func compareAge(a, b *Object) int {
	x, y := a.Value.GetCreationTimestamp().Time, b.Value.GetCreationTimestamp().Time
	if x.IsZero() || y.IsZero() {
		return y.Compare(x) // one that has yet to be created is the youngest
	}
	return x.Compare(y)
}

func (t *translator) index(o *Object) bool {
	if o.unread != nil {
		t.add(*o.unread)
		return false
	}
	if first := t.byRef[o.Ref]; first != nil && readers[o.Kind].isCommon && !t.mayMatter(o) {
		return false
	} else if first != nil {
		t.report(o.origin(""), exposure.InvalidManifest, "it is defined in "+first.File+" already", "remove or rename one of the two")
		return false
	}
	t.byRef[o.Ref] = o
	if o.Kind == kube.KindService {
		t.serviceNamespaces[o.Name] = o.Namespace
		t.serviceNames[o.Namespace] = append(t.serviceNames[o.Namespace], o.Name)
		t.result.neighbours.services[o.Ref] = o.Value.(*corev1.Service)
	}
	if o.Kind == kube.KindEndpointSlice {
		service := serviceOf(o.Value)
		service.Namespace = o.Namespace // a file may leave it out
		t.slices[service] = append(t.slices[service], o)
		t.result.neighbours.slices = append(t.result.neighbours.slices, o.Value)
	}
	return true
}

// ClassOf returns the class of an Ingress, a Service or a Gateway, or "".
func ClassOf(object metav1.Object) string {
	switch value := object.(type) {
	case *networkingv1.Ingress:
		legacy, _ := annotation(value, "kubernetes.io/ingress.class")
		return ptr.Deref(value.Spec.IngressClassName, legacy)
	case *corev1.Service:
		return ptr.Deref(value.Spec.LoadBalancerClass, "")
	case *gatewayv1.Gateway:
		return string(value.Spec.GatewayClassName)
	}
	return ""
}

func (t *translator) ownsIngress(o *Object) bool {
	class := ClassOf(o.Value)
	return class == "" && !t.InCluster || slices.Contains(t.Classes, decode.Spelt(class, t.Classes))
}

func (t *translator) ownsService(o *Object) bool {
	expose, annotated := annotation(o.Value, annotationExpose)
	return slices.Contains(t.Classes, decode.Spelt(ClassOf(o.Value), t.Classes)) || annotated && !strings.EqualFold(expose, "false")
}

func (t *translator) report(origin exposure.Origin, reason exposure.Reason, message, cure string) {
	t.add(exposure.NewProblem(origin, reason, message, cure))
}

func (t *translator) warn(origin exposure.Origin, reason exposure.Reason, message, cure string) {
	t.add(exposure.NewProblem(origin, reason, message, cure).AsWarning())
}

func (t *translator) add(problems ...exposure.Problem) {
	t.spec.Problems = append(t.spec.Problems, problems...)
}

// firstFaultSince describes the first Problem that is no warning, of those that were added since there were so many.
func (t *translator) firstFaultSince(count int) string {
	added := t.spec.Problems[count:]
	return Describe(added[slices.IndexFunc(added, func(p exposure.Problem) bool { return !p.Warning })])
}

// sound reports whether o was read whole, and its Problems if not. Those of an
// object that nothing uses are never reported.
func (t *translator) sound(o *Object) bool {
	t.add(o.Invalid...)
	return len(o.Invalid) == 0
}
