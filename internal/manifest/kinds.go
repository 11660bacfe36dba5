package manifest

import (
	"reflect"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/manifest/decode"
)

// KindInfo is all that is known of a kind. Adding a kind is adding one to the table below.
type KindInfo struct {
	Kind Kind
	// Name and Plural are as Kubernetes spells them.
	Name, Plural string
	// Versions are read from files, and the first from an API server. Any other is refused
	// by name, unless it is another project's.
	Versions      []string
	ClusterScoped bool
	// CommandNames stand for the kind in --watch.
	CommandNames []string

	create func() metav1.Object
	// telltales are fields of a spec that give the kind away, whatever a file calls it.
	telltales []string
	// The rest is nil for a kind that exposes nothing by itself.
	isOurs    func(*translator, *Object) bool
	translate func(*translator, *Object)
	observe   func(*Object) *Status
	render    func(*Object, Standing) *Status
}

var kinds []KindInfo

// The translators look kinds up, so the table cannot be a plain initial value.
func init() {
	connector := KindInfo{
		Kind: KindConnector, Name: "Connector", Plural: "connectors",
		Versions:     []string{"tsappliance.io/v1alpha1", "tailscale.com/v1alpha1"},
		CommandNames: []string{"connector", "connectors", "connector.tsappliance.io", "connectors.tsappliance.io"},
		create:       newValue[Connector], telltales: []string{"dnat", "subnetRouter", "exitNode"},
		isOurs:    func(*translator, *Object) bool { return true },
		translate: (*translator).connector, observe: observeConnector, render: renderConnector,
	}
	operators := connector
	operators.Kind, operators.Versions, operators.ClusterScoped = KindOperatorConnector, connector.Versions[1:], true
	operators.CommandNames = []string{"connector.tailscale.com", "connectors.tailscale.com"}
	kinds = []KindInfo{{
		Kind: KindIngress, Name: "Ingress", Plural: "ingresses", Versions: []string{"networking.k8s.io/v1"},
		CommandNames: []string{"ingress", "ingresses", "ing"},
		create:       newValue[networkingv1.Ingress], telltales: []string{"ingressClassName", "defaultBackend", "rules"},
		isOurs: (*translator).ownsIngress, translate: (*translator).ingress, observe: observeIngress, render: renderIngress,
	}, {
		Kind: KindService, Name: "Service", Plural: "services", Versions: []string{"v1"},
		CommandNames: []string{"service", "services", "svc"},
		create:       newValue[corev1.Service], telltales: []string{"ports", "externalName"},
		isOurs: (*translator).ownsService, translate: (*translator).service, observe: observeService, render: renderService,
	}, {
		Kind: KindEndpointSlice, Name: "EndpointSlice", Plural: "endpointslices", Versions: []string{"discovery.k8s.io/v1"},
		create: newValue[discoveryv1.EndpointSlice],
	}, {
		Kind: KindSecret, Name: "Secret", Plural: "secrets", Versions: []string{"v1"}, create: newValue[corev1.Secret],
	}, connector, operators}
}

func newValue[T any, P interface {
	*T
	metav1.Object
}]() metav1.Object {
	return P(new(T))
}

// Kinds returns those that are read. The caller must not change them.
func Kinds() []KindInfo { return kinds }

var unknownKind KindInfo

// Info is empty for a kind that is not read.
func (k Kind) Info() *KindInfo {
	for i := range kinds {
		if kinds[i].Kind == k {
			return &kinds[i]
		}
	}
	return &unknownKind
}

// New returns an empty value of a kind.
func New(kind Kind) metav1.Object { return kind.Info().create() }

var choices = decode.Choices{
	reflect.TypeFor[corev1.Protocol]():        {"TCP", "UDP", "SCTP"},
	reflect.TypeFor[corev1.ServiceType]():     {"ClusterIP", "NodePort", "LoadBalancer", "ExternalName"},
	reflect.TypeFor[corev1.ServiceAffinity](): {"None", "ClientIP"},
	reflect.TypeFor[networkingv1.PathType]():  {"Exact", "Prefix", "ImplementationSpecific"},
}
