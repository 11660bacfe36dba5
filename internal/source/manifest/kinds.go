package manifest

import (
	"reflect"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// reader says how the objects of one kind are read.
type reader struct {
	create func() metav1.Object
	// isCommon marks a kind that files hold for all sorts of reasons. A typo in its name, or a second copy, is none of our business.
	isCommon bool
	// telltales are fields of a spec that give the kind away, whatever a file calls it.
	telltales []string
	// These two are nil for a kind that exposes nothing by itself.
	isOurs    func(*translator, *Object) bool
	translate func(*translator, *Object)
	// observe returns our fields as the object has them, or nil if it gets none. Both are nil for a kind without a status.
	observe func(*Subject) *Status
	// render gets no Standing if it is to take our entries out of a status that others write too.
	render func(*Subject, *Standing) *Status
}

// readers has a row for each kind that is read.
var readers map[kube.Kind]reader

// The translators look kinds up, so the table cannot be a plain initial value.
func init() {
	connector := reader{
		create: kube.New[Connector], telltales: []string{"dnat", "subnetRouter", "exitNode"},
		isOurs:    func(*translator, *Object) bool { return true },
		translate: (*translator).connector, observe: observeConnector, render: renderConnector,
	}
	readers = map[kube.Kind]reader{
		kube.KindIngress: {
			create: kube.New[networkingv1.Ingress], telltales: []string{"ingressClassName", "defaultBackend", "rules"},
			isOurs: (*translator).ownsIngress, translate: (*translator).ingress, observe: observeIngress, render: renderIngress,
		},
		kube.KindService: {
			create: kube.New[corev1.Service], telltales: []string{"ports", "externalName"},
			isOurs: (*translator).ownsService, translate: (*translator).service, observe: observeService, render: renderService,
		},
		kube.KindConnector:         connector,
		kube.KindOperatorConnector: connector,
		kube.KindGateway: {
			create: kube.New[gatewayv1.Gateway], isCommon: true,
			isOurs: (*translator).ownsGateway, translate: (*translator).gateway, observe: observeGateway, render: renderGateway,
		},

		kube.KindEndpointSlice:    {create: kube.New[discoveryv1.EndpointSlice]},
		kube.KindSecret:           {create: kube.New[corev1.Secret]},
		kube.KindConfigMap:        {create: kube.New[corev1.ConfigMap], isCommon: true},
		kube.KindNamespace:        {create: kube.New[corev1.Namespace], isCommon: true},
		kube.KindGatewayClass:     {create: kube.New[gatewayv1.GatewayClass], isCommon: true, observe: observeClass, render: renderClass},
		kube.KindListenerSet:      {create: kube.New[gatewayv1.ListenerSet], isCommon: true, observe: observeSet, render: renderSet},
		kube.KindHTTPRoute:        {create: kube.New[gatewayv1.HTTPRoute], isCommon: true, observe: observeRoute, render: renderRoute},
		kube.KindGRPCRoute:        {create: kube.New[gatewayv1.GRPCRoute], isCommon: true, observe: observeRoute, render: renderRoute},
		kube.KindTLSRoute:         {create: kube.New[gatewayv1.TLSRoute], isCommon: true, observe: observeRoute, render: renderRoute},
		kube.KindTCPRoute:         {create: kube.New[gatewayv1.TCPRoute], isCommon: true, observe: observeRoute, render: renderRoute},
		kube.KindUDPRoute:         {create: kube.New[gatewayv1.UDPRoute], isCommon: true, observe: observeRoute, render: renderRoute},
		kube.KindReferenceGrant:   {create: kube.New[gatewayv1.ReferenceGrant], isCommon: true},
		kube.KindBackendTLSPolicy: {create: kube.New[gatewayv1.BackendTLSPolicy], isCommon: true, observe: observeBackendPolicy, render: renderBackendPolicy},
	}
	for kind := range foreignKinds {
		readers[kind] = reader{create: kube.New[foreignPolicy], isCommon: true}
	}
}

func isRead(kind kube.Kind) bool { return readers[kind].create != nil }

// CanBeExposed reports whether an object of the kind can have a node or a Service.
func CanBeExposed(kind kube.Kind) bool { return readers[kind].isOurs != nil }

// Constructor returns the function that makes an empty value of a kind.
func Constructor(kind kube.Kind) func() metav1.Object { return readers[kind].create }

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
