package manifest

import (
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// gateway is the translation of one Gateway.
type gateway struct {
	annotations
	// annotations are those of a ListenerSet while that is read. own is the Gateway then too.
	own       *Object
	spec      *gatewayv1.GatewaySpec
	listeners []*gatewayListener
	// These are for each of its routes.
	policy     *exposure.Policy
	settings   httpSettings
	funnel     funnelTerms
	clientPair exposure.KeyPair
}

// gatewayListener is one listener, what is said of it, and what it serves.
type gatewayListener struct {
	gatewayv1.Listener
	// owner is the Gateway, or one of its ListenerSets.
	owner *Object
	field string
	// routeKinds has the kind of the routes that each namespace has for a host.
	routeKinds map[hostInNamespace]kube.Kind
	kinds      []kube.Kind
	// attached counts the routes.
	attached                       int32
	accepted, resolved, conflicted verdict
	// isClosed is set if it keeps its hosts from other listeners, and serves nobody.
	isClosed bool
	served   exposure.Listener
}

var listenerKinds = map[gatewayv1.ProtocolType]struct {
	speaks exposure.Kind
	routes []kube.Kind
}{
	gatewayv1.HTTPProtocolType:  {exposure.KindHTTP, []kube.Kind{kube.KindHTTPRoute, kube.KindGRPCRoute}},
	gatewayv1.HTTPSProtocolType: {exposure.KindHTTPS, []kube.Kind{kube.KindHTTPRoute, kube.KindGRPCRoute}},
	gatewayv1.TLSProtocolType:   {exposure.KindTLS, []kube.Kind{kube.KindTLSRoute}},
	gatewayv1.TCPProtocolType:   {exposure.KindTCP, []kube.Kind{kube.KindTCPRoute}},
	gatewayv1.UDPProtocolType:   {exposure.KindUDP, []kube.Kind{kube.KindUDPRoute}},
}

func (t *translator) gateway(o *Object) {
	g := &gateway{annotations: annotations{t, o, exposure.InvalidGateway}, own: o, spec: &o.Value.(*gatewayv1.Gateway).Spec}
	v := t.subject(o).verdicts
	if v.accepted.holds() {
		v.accepted = g.vetSpec()
	}
	hasAddress := !t.at.lost
	t.at.lost = t.at.lost || !v.accepted.holds()
	if name, ok := g.lookup(annotationHostname); ok && t.at.Address.Service == nil {
		t.askForName(g.origin(annotationHostname), g.reason, name)
	}
	t.suggestName(o.Namespace, o.Name, "gateway")
	g.funnel, v.resolved = g.readFunnel(), g.readClientCertificate()
	for i, spec := range g.spec.Listeners {
		g.listeners = append(g.listeners, g.readListener(fmt.Sprintf("spec.listeners[%d]", i), spec))
	}
	v.listeners = slices.Clip(g.listeners)
	for _, set := range t.gateways.sets[o.Ref] {
		g.addSet(set)
	}
	g.readInfrastructure()
	g.findConflicts()
	for _, r := range t.gateways.routes[o.Ref] {
		g.attach(routeOf(r))
	}
	for _, l := range g.listeners {
		if hasAddress && (t.at.lost || l.isClosed || !l.conflicted.holds()) {
			t.keepGuards(l.served.Guards())
		}
		if l.isClosed {
			l.served.Rules, l.served.Streams, l.served.VirtualHost = nil, nil, &exposure.VirtualHost{Origin: l.served.VirtualHost.Origin, Host: l.served.VirtualHost.Host}
		}
		if l.conflicted.holds() && l.served.Kind != "" {
			t.at.part.Listeners = append(t.at.part.Listeners, l.served)
		}
	}
}

func (g *gateway) vetSpec() verdict {
	before := len(g.translator.spec.Problems)
	isSound := g.sound(g.object) && g.vet()
	if isSound {
		g.policy, isSound = g.readPolicy()
		g.settings = g.readHTTPSettings()
		if !isSound { // its routes' guards must not hold to only a part of it
			g.policy = &exposure.Policy{Allow: []netip.Prefix{}}
		}
	}
	switch {
	case !isSound || !g.askForTags(g.origin(annotationTags), g.reason, g.text(annotationTags)):
		return verdict{string(gatewayv1.GatewayReasonInvalid), g.firstFaultSince(before)}
	case g.spec.Infrastructure != nil && g.spec.Infrastructure.ParametersRef != nil:
		return g.reject("spec.infrastructure.parametersRef", string(gatewayv1.GatewayReasonInvalidParameters),
			exposure.Mistakef("it names the %.60s %.100q, which is for another controller", g.spec.Infrastructure.ParametersRef.Kind, g.spec.Infrastructure.ParametersRef.Name).
				Cure("remove the line parametersRef under spec.infrastructure, with its group, kind and name"))
	case len(g.spec.Listeners) == 0 || len(g.spec.Listeners) > maxListeners:
		return g.reject("spec.listeners", string(gatewayv1.GatewayReasonListenersNotValid),
			exposure.Mistakef("there are %d listeners", len(g.spec.Listeners)).Cure("give from 1 to %d", maxListeners))
	}
	return verdict{}
}

func (g *gateway) readListener(field string, spec gatewayv1.Listener) *gatewayListener {
	l := &gatewayListener{Listener: spec, owner: g.object, field: field}
	protocol, known := listenerKinds[spec.Protocol]
	host, err := parseGatewayHost(string(ptr.Deref(spec.Hostname, "")))
	switch {
	case !known:
		l.accepted = g.reject(field+".protocol", string(gatewayv1.ListenerReasonUnsupportedProtocol),
			exposure.Mistakef("%.60q is not a protocol", spec.Protocol).Cure("use HTTP, HTTPS, TLS, TCP or UDP"))
	case !validPort(spec.Port):
		l.accepted = g.reject(field+".port", string(gatewayv1.ListenerReasonPortUnavailable),
			exposure.Mistakef("%d is not a port", spec.Port).Cure("use a number from 1 to %d", maxPort))
	case err != nil:
		l.accepted = g.reject(field+".hostname", string(gatewayv1.ListenerReasonUnsupportedValue), err)
	}
	if !l.accepted.holds() {
		return l
	}
	l.served = exposure.Listener{Port: uint16(spec.Port), Kind: protocol.speaks, VirtualHost: &exposure.VirtualHost{Origin: g.object.origin(field), Host: host}}
	g.readKinds(l, protocol.routes)
	if protocol.speaks == exposure.KindHTTPS || protocol.speaks == exposure.KindTLS {
		g.readTLS(l)
	}
	return l
}

func parseGatewayHost(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	return exposure.ParseRuleHost(text)
}

func (g *gateway) readKinds(l *gatewayListener, possible []kube.Kind) {
	if l.AllowedRoutes == nil || len(l.AllowedRoutes.Kinds) == 0 {
		l.kinds = possible
		return
	}
	for _, asked := range l.AllowedRoutes.Kinds {
		i := slices.IndexFunc(possible, func(kind kube.Kind) bool { return kind.Info().Name == string(asked.Kind) })
		if i < 0 || ptr.Deref(asked.Group, gatewayv1.GroupName) != gatewayv1.GroupName {
			l.resolved = g.reject(l.field+".allowedRoutes.kinds", string(gatewayv1.ListenerReasonInvalidRouteKinds),
				exposure.Mistakef("a listener for %s takes no %.60q", l.Protocol, asked.Kind).Cure("use %s", possible[0].Info().Name))
		} else if !slices.Contains(l.kinds, possible[i]) {
			l.kinds = append(l.kinds, possible[i])
		}
	}
}

// findConflicts is for two listeners of which a client could mean either. An earlier object's wins. Of those that
// are then left within one object, neither does.
func (g *gateway) findConflicts() {
	var kept []*gatewayListener
	hasConflict := func(l *gatewayListener) bool { return !l.conflicted.holds() }
	for rest := g.listeners; len(rest) > 0; {
		owner := rest[0].owner
		own := slices.DeleteFunc(slices.Clone(rest), func(l *gatewayListener) bool { return l.owner != owner })
		rest = rest[len(own):]
		g.rejectClashes(own, kept)
		own = slices.DeleteFunc(own, hasConflict)
		g.rejectClashes(own, own)
		kept = append(kept, slices.DeleteFunc(own, hasConflict)...)
	}
}

func (g *gateway) rejectClashes(listeners, rivals []*gatewayListener) {
	family := func(l *gatewayListener) exposure.Kind {
		if l.served.Kind == exposure.KindHTTPS {
			return exposure.KindTLS
		}
		return l.served.Kind
	}
	for _, l := range listeners {
		for _, other := range rivals {
			if l == other || l.served.Kind == "" || l.served.Port != other.served.Port || (family(l) == exposure.KindUDP) != (family(other) == exposure.KindUDP) {
				continue
			}
			reason, hasHosts := gatewayv1.ListenerReasonProtocolConflict, family(l) != exposure.KindTCP && family(l) != exposure.KindUDP
			if family(l) == family(other) && hasHosts && l.served.VirtualHost.Host != other.served.VirtualHost.Host {
				continue
			} else if l.Protocol == other.Protocol {
				reason = gatewayv1.ListenerReasonHostnameConflict
			}
			l.conflicted = annotations{g.translator, l.owner, g.reason}.reject(l.field, string(reason),
				exposure.Mistakef("it cannot be told from the listener %.60q on port %d", other.Name, l.Port).Cure("give each its own port, or its own hostname"))
			l.accepted = l.conflicted
		}
	}
}

// allows reports whether a listener takes routes of o's kind and namespace.
func (g *gateway) allows(l *gatewayListener, o *Object) bool {
	namespaces := ptr.Deref(ptr.Deref(l.AllowedRoutes, gatewayv1.AllowedRoutes{}).Namespaces, gatewayv1.RouteNamespaces{})
	if !slices.Contains(l.kinds, o.Kind) {
		return false
	}
	return g.admitsNamespace(ptr.Deref(namespaces.From, gatewayv1.NamespacesFromSame), namespaces.Selector, l.owner.Namespace, o.Namespace)
}

// admitsNamespace reports whether an object of the namespace own lets one of other join it.
func (t *translator) admitsNamespace(from gatewayv1.FromNamespaces, selector *metav1.LabelSelector, own, other string) bool {
	switch from {
	case gatewayv1.NamespacesFromAll:
		return true
	case gatewayv1.NamespacesFromSame:
		return other == own
	case gatewayv1.NamespacesFromSelector:
		return t.selects(selector, other)
	}
	return false
}

// selects reads a Namespace only if more than its name is asked about. One that cannot be read is not selected.
func (t *translator) selects(written *metav1.LabelSelector, namespace string) bool {
	selector, err := metav1.LabelSelectorAsSelector(written)
	if err != nil {
		return false
	}
	have := labels.Set{corev1.LabelMetadataName: namespace}
	requirements, _ := selector.Requirements()
	if !slices.ContainsFunc(requirements, func(r labels.Requirement) bool { return r.Key() != corev1.LabelMetadataName }) {
		return selector.Matches(have)
	}
	o := t.find(kube.Ref{Kind: kube.KindNamespace, Name: namespace})
	return o != nil && t.sound(o) && selector.Matches(labels.Merge(o.Value.GetLabels(), have))
}
