package manifest

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/files"
)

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
func meantKind(n *yaml.Node, meta metav1.TypeMeta) string {
	group := apiGroup(meta.APIVersion)
	if isAnotherProjects(group) {
		return ""
	}
	if name := files.Nearest(meta.Kind, kindNames, 2); name != "" {
		return name
	}
	inSpec := func(field string) bool { return child(child(n, "spec"), field).Kind != 0 }
	inGroup := func(version string) bool { return apiGroup(version) == group }
	for _, name := range kindNames {
		if slices.ContainsFunc(kinds[Kind(strings.ToLower(name))].versions, inGroup) && slices.ContainsFunc(telltales[name], inSpec) {
			return name
		}
	}
	return ""
}

// mentionsUs reports whether a key or a value in n has the name of Tailscale or of this project.
func mentionsUs(n *yaml.Node) bool {
	text := strings.ToLower(n.Value)
	return strings.Contains(text, "tailscale") || strings.Contains(text, "tsappliance") || slices.ContainsFunc(n.Content, mentionsUs)
}

// otherKind keeps a Problem for an object of a kind that is not read, if it may be meant for us.
func (d *decoder) otherKind(n *yaml.Node, meta metav1.TypeMeta) {
	kind, spec := Kind(strings.ToLower(meta.Kind)), child(n, "spec")
	var why, cure string
	harmless := false
	switch {
	case kind == "proxyclass":
		why, cure, harmless = "it has no effect here", "put the pod's settings on the appliance's own pod", true
	case kind == "proxygroup" && strings.EqualFold(child(spec, "type").Value, "ingress"):
		why, cure, harmless = "it has no effect here", "run each replica with --proxy-group and the group's name", true
	case files.Nearest(apiGroup(meta.APIVersion), ourDomains, 2) != "":
		why, cure = "it is not supported", "leave it to the operator; of this group, only Connector is served"
	case mentionsUs(child(spec, "gatewayClassName")), mentionsUs(child(spec, "ingressClassName")), asksToBeExposed(n):
		why, cure = "it asks for the tailnet, but its kind is not served", "use a v1 Service, or an Ingress of networking.k8s.io/v1"
	case kind == KindIngress, kind == KindConnector:
		why, cure, harmless = "it is another project's", "if it is to be served, write its apiVersion as "+kinds[kind].versions[0], true
	default:
		return
	}
	o := &Object{File: d.file, Ref: writtenRef(n, kind), Value: new(metav1.PartialObjectMetadata)}
	o.Ref = Ref{Kind(printable(string(kind))), printable(o.Namespace), printable(o.Name)}
	p := exposure.NewProblem(o.origin("kind"), exposure.Skipped,
		fmt.Sprintf("line %d: the kind %.60q of %.60q is skipped: %s", lineOf(n, "kind"), meta.Kind, meta.APIVersion, why), cure)
	p.Warning = harmless
	o.unread = &p
	d.objects = append(d.objects, o)
}

// asksToBeExposed finds the annotation on an object that cannot have it, or on its pods.
func asksToBeExposed(n *yaml.Node) bool {
	return slices.ContainsFunc([]*yaml.Node{n, child(child(n, "spec"), "template")}, func(object *yaml.Node) bool {
		return strings.EqualFold(child(child(child(object, "metadata"), "annotations"), annotationExpose).Value, "true")
	})
}

func printable(text string) string {
	quoted := fmt.Sprintf("%.100q", text)
	return quoted[1 : len(quoted)-1]
}

// isBrokenList reports whether a slip hides the objects of a List.
func isBrokenList(n *yaml.Node, meta metav1.TypeMeta) bool {
	if !strings.EqualFold(meta.Kind, "List") {
		return files.Nearest(meta.Kind, []string{"List"}, 2) != "" && child(n, "items").Kind == yaml.SequenceNode
	}
	items := child(n, "items")
	hasSomeList := slices.ContainsFunc(n.Content, func(value *yaml.Node) bool { return value.Kind == yaml.SequenceNode })
	return items.Kind == yaml.MappingNode || items.Kind == 0 && hasSomeList
}
