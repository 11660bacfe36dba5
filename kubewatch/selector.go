package kubewatch

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/manifest"
)

// Selector names one object to expose, or all of a kind that are of our class.
type Selector struct {
	kind manifest.Kind
	name string
	// members narrows it to the objects of the proxy group.
	members bool
}

// Members selects the objects that are annotated for the proxy group.
func Members() []Selector {
	return []Selector{{kind: manifest.KindIngress, members: true}, {kind: manifest.KindService, members: true}}
}

// ParseSelector reads KIND or KIND/NAME.
func ParseSelector(text string) (Selector, error) {
	kindText, name, named := strings.Cut(strings.TrimSpace(text), "/")
	s := Selector{name: name}
	switch strings.ToLower(kindText) {
	case "ingress", "ingresses", "ing":
		s.kind = manifest.KindIngress
	case "service", "services", "svc":
		s.kind = manifest.KindService
	case "connector", "connectors", "connector.tsappliance.io", "connectors.tsappliance.io":
		s.kind = manifest.KindConnector
	case "connector.tailscale.com", "connectors.tailscale.com":
		if s.kind = manifest.KindOperatorConnector; !named {
			return s, fmt.Errorf("%q would take the Connectors of the whole cluster; name one, as in %s/NAME", text, s.kind)
		}
	default:
		return s, fmt.Errorf("%q is not a kind that can be exposed; use ingress, service, connector or connector.tailscale.com", kindText)
	}
	if named && validation.IsDNS1123Subdomain(name) != nil {
		return s, fmt.Errorf("%q is not the name of an object; write KIND/NAME, and give the namespace with --namespace", name)
	}
	return s, nil
}
