package manifest

import (
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/files"
	"github.com/tsappliance/tsappliance/internal/manifest/decode"
)

// foreignKind is another project's policy that can restrict who is served by a Gateway or a route. None is enforced.
type foreignKind struct {
	apiVersion, name, plural string
	// A kind that is made for access control restricts unless its spec has only harmless fields.
	harmless []string
	// Any other kind restricts only by a field with one of these words in its path.
	words []string
	// onServices is set if the gateway enforces a policy that targets a Service, and not a mesh behind the gateway.
	onServices bool
	// selectsPods is set if a policy without a target is for pods, which enforce it themselves.
	selectsPods bool
}

// foreignKinds has one row for each kind. The chart's _gateway.tpl has the right to read each.
var foreignKinds = []foreignKind{
	{apiVersion: "gateway.envoyproxy.io/v1alpha1", name: "SecurityPolicy", plural: "securitypolicies", harmless: []string{"cors", "mergetype"}},
	{apiVersion: "gateway.envoyproxy.io/v1alpha1", name: "ClientTrafficPolicy", plural: "clienttrafficpolicies", words: []string{"tls.clientvalidation"}},
	{apiVersion: "gateway.envoyproxy.io/v1alpha1", name: "EnvoyExtensionPolicy", plural: "envoyextensionpolicies", harmless: []string{"mergetype"}},
	{apiVersion: "security.istio.io/v1", name: "AuthorizationPolicy", plural: "authorizationpolicies", selectsPods: true},
	{apiVersion: "security.istio.io/v1", name: "RequestAuthentication", plural: "requestauthentications", selectsPods: true},
	{apiVersion: "extensions.istio.io/v1alpha1", name: "WasmPlugin", plural: "wasmplugins", selectsPods: true},
	{apiVersion: "kuadrant.io/v1", name: "AuthPolicy", plural: "authpolicies"},
	{apiVersion: "extensions.kuadrant.io/v1alpha1", name: "OIDCPolicy", plural: "oidcpolicies"},
	{apiVersion: "gateway.kgateway.dev/v1alpha1", name: "TrafficPolicy", plural: "trafficpolicies",
		words: []string{"extauth", "basicauth", "apikey", "oauth", "jwt", "rbac", "acl", "extproc", "csrf"}},
	{apiVersion: "agentgateway.dev/v1alpha1", name: "AgentgatewayPolicy", plural: "agentgatewaypolicies", onServices: true,
		words: []string{"authentication", "authorization", "extauth", "extproc", "csrf"}},
	{apiVersion: "networking.gke.io/v1", name: "GCPBackendPolicy", plural: "gcpbackendpolicies", onServices: true,
		words: []string{"iap.enabled", "securitypolicy"}},
	{apiVersion: "networking.gke.io/v1", name: "GCPAuthzPolicy", plural: "gcpauthzpolicies"},
	{apiVersion: "application-networking.k8s.aws/v1alpha1", name: "IAMAuthPolicy", plural: "iamauthpolicies"},
	{apiVersion: "microgateway.airlock.com/v1alpha1", name: "AccessControlPolicy", plural: "accesscontrolpolicies"},
	{apiVersion: "consul.hashicorp.com/v1alpha1", name: "GatewayPolicy", plural: "gatewaypolicies"},
}

func foreignKindInfos() (infos []KindInfo) {
	for i, kind := range foreignKinds {
		infos = append(infos, KindInfo{
			Kind: Kind(strings.ToLower(kind.name)), Name: kind.name, Plural: kind.plural, Versions: []string{kind.apiVersion},
			create: newValue[foreignPolicy], isCommon: true, foreign: &foreignKinds[i],
		})
	}
	return infos
}

// IsForeignPolicy reports whether the kind is another project's policy, which is read only to refuse the routes
// that it restricts. A cluster may lack the kind, or have it at any version.
func (k Kind) IsForeignPolicy() bool { return k.Info().foreign != nil }

// meantForeignKind returns the kind of policy that a document is, or is meant to be, or else "".
func meantForeignKind(doc decode.Document) Kind {
	group := apiGroup(doc.APIVersion)
	for _, kind := range foreignKinds {
		groups := []string{apiGroup(kind.apiVersion)}
		inGroup := !strings.Contains(group, ".") || files.Nearest(group, groups, 3) != ""
		if inGroup && files.Nearest(doc.Kind, []string{kind.name, kind.plural}, 2) != "" {
			return Kind(strings.ToLower(kind.name))
		}
	}
	return ""
}

// restricts reports whether a policy with these fields may turn a caller away.
func (k *foreignKind) restricts(fields []string) bool {
	if k.words != nil {
		return slices.ContainsFunc(fields, func(path string) bool {
			return slices.ContainsFunc(k.words, func(word string) bool { return strings.Contains(path, word) })
		})
	}
	return k.harmless == nil || slices.ContainsFunc(fields, func(path string) bool {
		first, _, _ := strings.Cut(path, ".")
		return !slices.Contains(k.harmless, first)
	})
}
