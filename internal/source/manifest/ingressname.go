package manifest

import (
	"fmt"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// readHostname names the Ingress's node or Service by its annotation, unless its first TLS host has named that.
// The operator ignores the annotation on an Ingress, so one that was left there must not rename a node.
func (in *ingress) readHostname(ing *networkingv1.Ingress) {
	text, isSet := in.lookup(annotationHostname)
	if !isSet || hasUnreadableFirstHost(ing) {
		return
	}
	origin, service := in.origin(annotationHostname), in.at.Address.Service
	if service == nil && in.at.Name.Label == "" && !in.at.Name.IsUnreadable {
		in.askForName(origin, in.reason, text)
		in.at.Name.Yields = true
	}
	label, namedBy := in.at.Name.Label, in.at.Name.Origin
	if service != nil {
		label, namedBy = service.Name.Label(), in.at.Address.Origin
	}
	switch {
	case namedBy == origin:
		in.name = label
	case label != "" && !strings.EqualFold(label, text):
		in.warn(origin, exposure.AnnotationIgnored, fmt.Sprintf("the first TLS host gives the name %q, so this annotation has no effect", label),
			"remove it, or write the name that you want as spec.tls[0].hosts[0]")
	}
}

// hasUnreadableFirstHost keeps a typo in the host that names a node from handing that node to the annotation.
func hasUnreadableFirstHost(ing *networkingv1.Ingress) bool {
	if len(ing.Spec.TLS) == 0 || len(ing.Spec.TLS[0].Hosts) == 0 {
		return false
	}
	_, err := exposure.ParseRuleHost(ing.Spec.TLS[0].Hosts[0])
	return err != nil
}
