package manifest

import (
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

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

	// OfGatewayAPI marks the kinds that --watch gateway follows.
	OfGatewayAPI bool

	create func() metav1.Object
	// isCommon marks a kind that files hold for all sorts of reasons. A slip in its name, or a second copy, is none of our business.
	isCommon bool
	// telltales are fields of a spec that give the kind away, whatever a file calls it.
	telltales []string
	// foreign is set for another project's policy.
	foreign *foreignKind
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
	}, connector, operators, {
		Kind: KindConfigMap, Name: "ConfigMap", Plural: "configmaps", Versions: []string{"v1"}, create: newValue[corev1.ConfigMap], isCommon: true,
	}, {
		Kind: KindNamespace, Name: "Namespace", Plural: "namespaces", Versions: []string{"v1"}, ClusterScoped: true,
		create: newValue[corev1.Namespace], isCommon: true,
	}}
	kinds = slices.Concat(kinds, gatewayKinds(), foreignKindInfos())
}

func gatewayKinds() []KindInfo {
	of := func(name, plural string, create func() metav1.Object, older ...string) KindInfo {
		info := KindInfo{Kind: Kind(strings.ToLower(name)), Name: name, Plural: plural, OfGatewayAPI: true, create: create, isCommon: true}
		for _, version := range append([]string{"v1"}, older...) {
			info.Versions = append(info.Versions, gatewayv1.GroupName+"/"+version)
		}
		return info
	}
	class := of("GatewayClass", "gatewayclasses", newValue[gatewayv1.GatewayClass], "v1beta1")
	class.ClusterScoped = true
	gateway := of("Gateway", "gateways", newValue[gatewayv1.Gateway], "v1beta1")
	gateway.CommandNames, gateway.isOurs, gateway.translate = []string{"gateway", "gateways", "gtw"}, (*translator).ownsGateway, (*translator).gateway
	return []KindInfo{
		class, gateway,
		of("HTTPRoute", "httproutes", newValue[gatewayv1.HTTPRoute], "v1beta1"),
		of("GRPCRoute", "grpcroutes", newValue[gatewayv1.GRPCRoute], "v1alpha2"),
		of("TLSRoute", "tlsroutes", newValue[gatewayv1.TLSRoute], "v1alpha3", "v1alpha2"),
		of("TCPRoute", "tcproutes", newValue[gatewayv1.TCPRoute], "v1alpha2"),
		of("UDPRoute", "udproutes", newValue[gatewayv1.UDPRoute], "v1alpha2"),
		of("ReferenceGrant", "referencegrants", newValue[gatewayv1.ReferenceGrant], "v1beta1"),
		of("BackendTLSPolicy", "backendtlspolicies", newValue[gatewayv1.BackendTLSPolicy], "v1alpha3"),
	}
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

	reflect.TypeFor[gatewayv1.PathMatchType]():       {"Exact", "PathPrefix", "RegularExpression"},
	reflect.TypeFor[gatewayv1.HeaderMatchType]():     {"Exact", "RegularExpression"},
	reflect.TypeFor[gatewayv1.QueryParamMatchType](): {"Exact", "RegularExpression"},
	reflect.TypeFor[gatewayv1.GRPCMethodMatchType](): {"Exact", "RegularExpression"},
	reflect.TypeFor[gatewayv1.TLSModeType]():         {"Terminate", "Passthrough"},
	reflect.TypeFor[gatewayv1.FromNamespaces]():      {"All", "Selector", "Same", "None"},
	reflect.TypeFor[gatewayv1.HTTPMethod]():          {"GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"},
}
