package manifest

import (
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// ourDomains are the API groups, and the prefixes of annotations, of the operator and of this project.
var ourDomains = []string{"tailscale.com", "tsappliance.io"}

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

// meantKind returns the name of the kind that a document is, or is meant to be, or else "".
func meantKind(doc decode.Document) string {
	group := apiGroup(doc.APIVersion)
	if isAnotherProjects(group) {
		return ""
	}
	var names []string
	for _, info := range kube.Kinds() {
		switch {
		case info.IsForeignPolicy || !isRead(info.Kind):
		case !readers[info.Kind].isCommon:
			names = append(names, info.Name)
		case strings.EqualFold(doc.Kind, info.Name) && apiGroup(info.Versions[0]) == group:
			return info.Name
		case info.OfGatewayAPI && apiGroup(info.Versions[0]) == group && files.Nearest(doc.Kind, []string{info.Name}, 1) != "" && !isKindsName(doc.Kind):
			return info.Name
		}
	}
	if name := files.Nearest(doc.Kind, names, 2); name != "" {
		return name
	}
	inSpec := func(field string) bool { return doc.Has("spec", field) }
	inGroup := func(version string) bool { return apiGroup(version) == group }
	for _, info := range kube.Kinds() {
		if slices.ContainsFunc(info.Versions, inGroup) && slices.ContainsFunc(readers[info.Kind].telltales, inSpec) {
			return info.Name
		}
	}
	return ""
}

func isKindsName(name string) bool { return isRead(kube.Kind(strings.ToLower(name))) }

// mentionsUs reports whether a key or a text in v has the name of Tailscale or of this project.
func mentionsUs(v decode.Value) bool { return v.Mentions("tailscale", "tsappliance") }

// otherKind returns an object that holds only a Problem, if a kind that is not read may be meant for us.
func otherKind(file string, doc decode.Document) *Object {
	kind, spec := kube.Kind(strings.ToLower(doc.Kind)), doc.At("spec")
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
		why, cure = "it asks for the tailnet, but its kind is not served", "use a v1 Service, an Ingress of networking.k8s.io/v1, or a Gateway of gateway.networking.k8s.io/v1"
	case kind == kube.KindIngress, kind == kube.KindConnector:
		why, cure, harmless = "it is another project's", "if it is to be served, write its apiVersion as "+kind.Info().Versions[0], true
	case protects(doc):
		why, cure, harmless = "its "+annotationAllow+" has no effect", "put the annotation on the Ingress, the HTTPRoute or the Gateway", true
	default:
		return policyOf(file, doc, "")
	}
	o := &Object{File: file, Ref: writtenRef(doc, kind), Value: new(metav1.PartialObjectMetadata)}
	o.Ref = kube.Ref{Kind: kube.Kind(printable(string(kind))), Namespace: printable(o.Namespace), Name: printable(o.Name)}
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

// protects finds the annotation on an object that cannot have it, or on its pods.
func protects(doc decode.Document) bool {
	return doc.Has("metadata", "annotations", annotationAllow) || doc.Has("spec", "template", "metadata", "annotations", annotationAllow)
}

func printable(text string) string {
	quoted := fmt.Sprintf("%.100q", text)
	return quoted[1 : len(quoted)-1]
}
