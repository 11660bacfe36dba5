package kubewatch

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// Selector names one object to expose, or all of a kind that are of our class.
type Selector struct {
	kind kube.Kind
	name string
	// members narrows it to the objects of the proxy group.
	members bool
	// egress narrows it to those that name a target.
	egress bool
}

// Members selects the objects that are annotated for the proxy group.
func Members() []Selector {
	return []Selector{{kind: kube.KindIngress, members: true}, {kind: kube.KindService, members: true}}
}

// EgressKind selects the Services that lead into the tailnet.
const EgressKind = "egress"

// watchableKinds has the names that stand for each kind in --watch.
var watchableKinds = []struct {
	kind  kube.Kind
	names []string
}{
	{kube.KindIngress, []string{"ingress", "ingresses", "ing"}},
	{kube.KindService, []string{"service", "services", "svc"}},
	{kube.KindConnector, []string{"connector", "connectors", "connector.tsappliance.io", "connectors.tsappliance.io"}},
	{kube.KindOperatorConnector, []string{"connector.tailscale.com", "connectors.tailscale.com"}},
	{kube.KindGateway, []string{"gateway", "gateways", "gtw"}},
}

// ParseSelector reads KIND or KIND/NAME.
func ParseSelector(text string) (Selector, error) {
	if strings.EqualFold(strings.TrimSpace(text), EgressKind) {
		return Selector{kind: kube.KindService, egress: true}, nil
	}
	kindText, name, named := strings.Cut(strings.TrimSpace(text), "/")
	s := Selector{name: name}
	var choices []string
	for _, watchable := range watchableKinds {
		if slices.Contains(watchable.names, strings.ToLower(kindText)) {
			s.kind = watchable.kind
		}
		choices = append(choices, watchable.names[0])
	}
	if s.kind == "" {
		return s, fmt.Errorf("%q is not a kind that can be exposed; use %s or %s", kindText, strings.Join(choices, ", "), EgressKind)
	}
	if s.kind.Info().ClusterScoped && !named {
		return s, fmt.Errorf("%q would take the Connectors of the whole cluster; name one, as in %s/NAME", text, s.kind)
	}
	if named && validation.IsDNS1123Subdomain(name) != nil {
		return s, fmt.Errorf("%q is not the name of an object; write KIND/NAME, and give the namespace with --namespace", name)
	}
	return s, nil
}
