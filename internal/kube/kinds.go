package kube

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Kind is a kind of object, in lower case.
type Kind string

// The kinds that the code names.
const (
	KindIngress       Kind = "ingress"
	KindService       Kind = "service"
	KindEndpointSlice Kind = "endpointslice"
	KindSecret        Kind = "secret"
	KindConfigMap     Kind = "configmap"
	KindNamespace     Kind = "namespace"
	KindConnector     Kind = "connector"
	// KindOperatorConnector is the operator's, read from an API server. It has no namespace.
	KindOperatorConnector Kind = "connector.tailscale.com"

	KindGatewayClass     Kind = "gatewayclass"
	KindGateway          Kind = "gateway"
	KindListenerSet      Kind = "listenerset"
	KindHTTPRoute        Kind = "httproute"
	KindGRPCRoute        Kind = "grpcroute"
	KindTLSRoute         Kind = "tlsroute"
	KindTCPRoute         Kind = "tcproute"
	KindUDPRoute         Kind = "udproute"
	KindReferenceGrant   Kind = "referencegrant"
	KindBackendTLSPolicy Kind = "backendtlspolicy"

	KindEvent       Kind = "event"
	KindLease       Kind = "lease"
	KindDeployment  Kind = "deployment"
	KindStatefulSet Kind = "statefulset"
	KindPod         Kind = "pod"
	KindRole        Kind = "role"
	KindRoleBinding Kind = "rolebinding"
)

// KindInfo is how an API server knows a kind.
type KindInfo struct {
	Kind Kind
	// Name and Plural are as Kubernetes spells them.
	Name, Plural string
	// Versions are the values of apiVersion that are read. An API server is asked for the first.
	Versions      []string
	ClusterScoped bool
	OfGatewayAPI  bool
	// IsForeignPolicy marks another project's policy, which is read only to refuse the routes that
	// it restricts. A cluster may lack such a kind, or have it at any version.
	IsForeignPolicy bool
}

var kinds = []KindInfo{
	plainKind("Ingress", "ingresses", "networking.k8s.io/v1"),
	plainKind("Service", "services", "v1"),
	plainKind("EndpointSlice", "endpointslices", "discovery.k8s.io/v1"),
	plainKind("Secret", "secrets", "v1"),
	plainKind("ConfigMap", "configmaps", "v1"),
	plainKind("Namespace", "namespaces", "v1").clusterScoped(),
	plainKind("Connector", "connectors", "tsappliance.io/v1alpha1", "tailscale.com/v1alpha1"),
	{Kind: KindOperatorConnector, Name: "Connector", Plural: "connectors", Versions: []string{"tailscale.com/v1alpha1"}, ClusterScoped: true},

	gatewayKind("GatewayClass", "gatewayclasses", "v1beta1").clusterScoped(),
	gatewayKind("Gateway", "gateways", "v1beta1"),
	gatewayKind("ListenerSet", "listenersets"),
	gatewayKind("HTTPRoute", "httproutes", "v1beta1"),
	gatewayKind("GRPCRoute", "grpcroutes", "v1alpha2"),
	gatewayKind("TLSRoute", "tlsroutes", "v1alpha3", "v1alpha2"),
	gatewayKind("TCPRoute", "tcproutes", "v1alpha2"),
	gatewayKind("UDPRoute", "udproutes", "v1alpha2"),
	gatewayKind("ReferenceGrant", "referencegrants", "v1beta1"),
	gatewayKind("BackendTLSPolicy", "backendtlspolicies", "v1alpha3"),

	// The chart's _gateway.tpl has the right to read each of these.
	foreignPolicy("SecurityPolicy", "securitypolicies", "gateway.envoyproxy.io/v1alpha1"),
	foreignPolicy("ClientTrafficPolicy", "clienttrafficpolicies", "gateway.envoyproxy.io/v1alpha1"),
	foreignPolicy("EnvoyExtensionPolicy", "envoyextensionpolicies", "gateway.envoyproxy.io/v1alpha1"),
	foreignPolicy("AuthorizationPolicy", "authorizationpolicies", "security.istio.io/v1"),
	foreignPolicy("RequestAuthentication", "requestauthentications", "security.istio.io/v1"),
	foreignPolicy("WasmPlugin", "wasmplugins", "extensions.istio.io/v1alpha1"),
	foreignPolicy("AuthPolicy", "authpolicies", "kuadrant.io/v1"),
	foreignPolicy("OIDCPolicy", "oidcpolicies", "extensions.kuadrant.io/v1alpha1"),
	foreignPolicy("TrafficPolicy", "trafficpolicies", "gateway.kgateway.dev/v1alpha1"),
	foreignPolicy("AgentgatewayPolicy", "agentgatewaypolicies", "agentgateway.dev/v1alpha1"),
	foreignPolicy("GCPBackendPolicy", "gcpbackendpolicies", "networking.gke.io/v1"),
	foreignPolicy("GCPAuthzPolicy", "gcpauthzpolicies", "networking.gke.io/v1"),
	foreignPolicy("IAMAuthPolicy", "iamauthpolicies", "application-networking.k8s.aws/v1alpha1"),
	foreignPolicy("AccessControlPolicy", "accesscontrolpolicies", "microgateway.airlock.com/v1alpha1"),
	foreignPolicy("GatewayPolicy", "gatewaypolicies", "consul.hashicorp.com/v1alpha1"),

	plainKind("Event", "events", "v1"),
	plainKind("Lease", "leases", "coordination.k8s.io/v1"),
	plainKind("Deployment", "deployments", "apps/v1"),
	plainKind("StatefulSet", "statefulsets", "apps/v1"),
	plainKind("Pod", "pods", "v1"),
	plainKind("Role", "roles", "rbac.authorization.k8s.io/v1"),
	plainKind("RoleBinding", "rolebindings", "rbac.authorization.k8s.io/v1"),
}

func plainKind(name, plural string, versions ...string) KindInfo {
	return KindInfo{Kind: Kind(strings.ToLower(name)), Name: name, Plural: plural, Versions: versions}
}

func gatewayKind(name, plural string, olderVersions ...string) KindInfo {
	info := plainKind(name, plural)
	info.OfGatewayAPI = true
	for _, version := range slices.Concat([]string{"v1"}, olderVersions) {
		info.Versions = append(info.Versions, "gateway.networking.k8s.io/"+version)
	}
	return info
}

func foreignPolicy(name, plural, version string) KindInfo {
	info := plainKind(name, plural, version)
	info.IsForeignPolicy = true
	return info
}

func (info KindInfo) clusterScoped() KindInfo {
	info.ClusterScoped = true
	return info
}

// Kinds returns all that are known. The caller must not change them.
func Kinds() []KindInfo { return kinds }

var unknownKind KindInfo

// Info is empty for a kind that is not known.
func (k Kind) Info() *KindInfo {
	for i := range kinds {
		if kinds[i].Kind == k {
			return &kinds[i]
		}
	}
	return &unknownKind
}

func resourceOf(kind Kind) schema.GroupVersionResource {
	info := kind.Info()
	return schema.FromAPIVersionAndKind(info.Versions[0], info.Name).GroupVersion().WithResource(info.Plural)
}

// TypeMeta returns the API version and the kind as the API server spells them.
func TypeMeta(kind Kind) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: kind.Info().Versions[0], Kind: kind.Info().Name}
}

// Ref names an object.
type Ref struct {
	Kind            Kind
	Namespace, Name string
}

func (r Ref) String() string {
	if r.Namespace == "" {
		return string(r.Kind) + "/" + r.Name
	}
	return strings.Join([]string{string(r.Kind), r.Namespace, r.Name}, "/")
}

// RefOf names an object from an API server.
func RefOf(kind Kind, value metav1.Object) Ref {
	return Ref{kind, value.GetNamespace(), value.GetName()}
}

// New returns an empty object of the type T.
func New[T any, P interface {
	*T
	metav1.Object
}]() metav1.Object {
	return P(new(T))
}
