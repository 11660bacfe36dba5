package manifest

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/files"
	"github.com/tsappliance/tsappliance/internal/manifest/decode"
)

type kindInfo struct {
	// versions are read. Any other is refused by name, unless it is another project's.
	versions []string
	create   func() metav1.Object
}

var kinds = map[Kind]kindInfo{
	KindIngress:       {[]string{"networking.k8s.io/v1"}, func() metav1.Object { return new(networkingv1.Ingress) }},
	KindEndpointSlice: {[]string{"discovery.k8s.io/v1"}, func() metav1.Object { return new(discoveryv1.EndpointSlice) }},
	KindService:       {[]string{"v1"}, func() metav1.Object { return new(corev1.Service) }},
	KindSecret:        {[]string{"v1"}, func() metav1.Object { return new(corev1.Secret) }},
	KindConnector:     {[]string{"tsappliance.io/v1alpha1", "tailscale.com/v1alpha1"}, func() metav1.Object { return new(Connector) }},
}

// New returns an empty value of a kind.
func New(kind Kind) metav1.Object {
	if kind == KindOperatorConnector {
		kind = KindConnector
	}
	return kinds[kind].create()
}

var choices = decode.Choices{
	reflect.TypeFor[corev1.Protocol]():       {"TCP", "UDP", "SCTP"},
	reflect.TypeFor[corev1.ServiceType]():    {"ClusterIP", "NodePort", "LoadBalancer", "ExternalName"},
	reflect.TypeFor[networkingv1.PathType](): {"Exact", "Prefix", "ImplementationSpecific"},
}

// ourDomains are the API groups, and the prefixes of annotations, of the operator and of this project.
var ourDomains = []string{"tailscale.com", "tsappliance.io"}

// kindNames are the kinds that are read, as Kubernetes spells them.
var kindNames = []string{"Ingress", "Service", "EndpointSlice", "Secret", "Connector"}

// telltales are fields of a spec that give its kind away, whatever the kind is called.
var telltales = map[string][]string{
	"Ingress":   {"ingressClassName", "defaultBackend", "rules"},
	"Service":   {"ports", "externalName"},
	"Connector": {"dnat", "subnetRouter", "exitNode"},
}

// apiGroup returns "" for the core group.
func apiGroup(apiVersion string) string {
	if group, _, grouped := strings.Cut(apiVersion, "/"); grouped {
		return group
	}
	return ""
}

// isAnotherProjects reports whether a group may have kinds of its own that are named like ours.
func isAnotherProjects(group string) bool {
	near := files.Nearest(group, append([]string{"networking.k8s.io", "discovery.k8s.io"}, ourDomains...), 4)
	return strings.Contains(group, ".") && !strings.HasSuffix(group, ".k8s.io") && near == ""
}

// meantKind returns the one of kindNames that a document is, or is meant to be, or else "".
func meantKind(doc decode.Document) string {
	group := apiGroup(doc.APIVersion)
	if isAnotherProjects(group) {
		return ""
	}
	if name := files.Nearest(doc.Kind, kindNames, 2); name != "" {
		return name
	}
	inSpec := func(field string) bool { return doc.Has("spec", field) }
	inGroup := func(version string) bool { return apiGroup(version) == group }
	for _, name := range kindNames {
		if slices.ContainsFunc(kinds[Kind(strings.ToLower(name))].versions, inGroup) && slices.ContainsFunc(telltales[name], inSpec) {
			return name
		}
	}
	return ""
}

// mentionsUs reports whether a key or a text in v has the name of Tailscale or of this project.
func mentionsUs(v decode.Value) bool { return v.Mentions("tailscale", "tsappliance") }

// otherKind returns an object that holds only a Problem, if a kind that is not read may be meant for us.
func otherKind(file string, doc decode.Document) *Object {
	kind, spec := Kind(strings.ToLower(doc.Kind)), doc.At("spec")
	var why, cure string
	harmless := false
	switch {
	case kind == "proxyclass":
		why, cure, harmless = "it has no effect here", "put the pod's settings on the appliance's own pod", true
	case kind == "proxygroup" && strings.EqualFold(spec.At("type").Text(), "ingress"):
		why, cure, harmless = "it has no effect here", "run each replica with --proxy-group and the group's name", true
	case files.Nearest(apiGroup(doc.APIVersion), ourDomains, 2) != "":
		why, cure = "it is not supported", "leave it to the operator; of this group, only Connector is served"
	case mentionsUs(spec.At("gatewayClassName")), mentionsUs(spec.At("ingressClassName")), asksToBeExposed(doc):
		why, cure = "it asks for the tailnet, but its kind is not served", "use a v1 Service, or an Ingress of networking.k8s.io/v1"
	case kind == KindIngress, kind == KindConnector:
		why, cure, harmless = "it is another project's", "if it is to be served, write its apiVersion as "+kinds[kind].versions[0], true
	default:
		return nil
	}
	o := &Object{File: file, Ref: writtenRef(doc, kind), Value: new(metav1.PartialObjectMetadata)}
	o.Ref = Ref{Kind(printable(string(kind))), printable(o.Namespace), printable(o.Name)}
	p := exposure.NewProblem(o.origin("kind"), exposure.Skipped,
		fmt.Sprintf("line %d: the kind %.60q of %.60q is skipped: %s", doc.Line("kind"), doc.Kind, doc.APIVersion, why), cure)
	p.Warning = harmless
	o.unread = &p
	return o
}

// asksToBeExposed finds the annotation on an object that cannot have it, or on its pods.
func asksToBeExposed(doc decode.Document) bool {
	return slices.ContainsFunc([]decode.Value{doc.Value, doc.At("spec", "template")}, func(object decode.Value) bool {
		return strings.EqualFold(object.At("metadata", "annotations", annotationExpose).Text(), "true")
	})
}

func printable(text string) string {
	quoted := fmt.Sprintf("%.100q", text)
	return quoted[1 : len(quoted)-1]
}
